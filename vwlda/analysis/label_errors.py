"""Label error scores, from two predictors that never see an image's own label: the classifier and a neighbor vote.

Their class probabilities are multiplied. The score is the log odds of the most probable other class against the label,
minus log(20), so it is positive only if they contradict the label strongly. Lower odds mostly indicate similar classes.
"""

import numpy as np

from vwlda.analysis.neighbors import build_knn_graph
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor

MAX_VOTING_NEIGHBORS = 30
_LABEL_ERROR_ODDS_THRESHOLD = 20
_NEIGHBOR_VOTE_EXPONENT = 0.8  # below 1, because the vote is correlated with the classifier
_MIN_PROBABILITY = 1e-12


def compute_neighbor_votes(
    vectors: np.ndarray, labels: np.ndarray, group_ids: np.ndarray, n_classes: int, executor: Executor = SERIAL_EXECUTOR
) -> np.ndarray:
    """Return the (n_images, n_classes) smoothed fraction of each image's neighbors in each class, weighted by rank.

    `vectors` are unit rows. Images that share a value in `group_ids`, such as near-duplicates, do not vote for each
    other.
    """
    n_voters = max(1, min(MAX_VOTING_NEIGHBORS, len(labels) // (2 * len(np.unique(labels)))))
    neighbors = build_knn_graph(vectors, 2 * n_voters, executor).indices
    can_vote = group_ids[neighbors] != group_ids[:, None]
    ranks = np.cumsum(can_vote, axis=1)
    weights = can_vote * (ranks <= n_voters) / (ranks + n_voters / 4)
    votes = np.zeros((len(labels), n_classes), np.float32)
    np.add.at(votes, (np.arange(len(labels))[:, None], labels[neighbors]), weights)
    # Every class gets a pseudocount of half a voter.
    return votes / np.maximum(votes.sum(axis=1, keepdims=True), 1e-9) + np.float32(0.5 / n_voters)


def compute_label_error_scores(
    labels: np.ndarray, votes: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's label error score and its most probable class index.

    `votes` and `probabilities` are (n_images, n_classes). A row of ones in `probabilities` ignores the classifier.
    """
    label_entries = np.arange(len(labels)), labels
    log_odds = _NEIGHBOR_VOTE_EXPONENT * np.log(votes) + np.log(probabilities + _MIN_PROBABILITY)
    log_odds -= log_odds[label_entries][:, None]
    log_odds[label_entries] = np.log(_MIN_PROBABILITY)
    max_log_odds = log_odds.max(axis=1)
    best_classes = np.where(max_log_odds > 0, log_odds.argmax(axis=1), labels)
    return max_log_odds - np.log(_LABEL_ERROR_ODDS_THRESHOLD), best_classes
