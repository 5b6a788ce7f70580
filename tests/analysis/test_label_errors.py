"""Label error scores."""

import numpy as np

from tests.analysis.support import make_clustered_embeddings
from vwlda.analysis.label_errors import compute_label_error_scores, compute_neighbor_votes


def test_mislabelled_duplicates_do_not_vote_for_one_another():
    embeddings, labels = make_clustered_embeddings(100, 2)
    group_ids = np.arange(100)
    duplicates = slice(0, 40, 2)  # 20 images of class 0
    embeddings[duplicates] = embeddings[0]
    group_ids[duplicates] = 0
    labels[duplicates] = 1
    votes = compute_neighbor_votes(embeddings, labels, group_ids, 2)
    scores, best_classes = compute_label_error_scores(labels, votes, np.ones_like(votes))
    assert scores[0] > scores[40:].max()
    assert best_classes[0] == 0
