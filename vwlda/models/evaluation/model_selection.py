"""Selection of the number of parts (LDA topics) and the vocabulary size, for the `tune` command.

A trial is one fit, scored on held-out images. Its gain is log(baseline perplexity / perplexity), in nats per token,
where the baseline is the unigram model. The gain levels off beyond the true number of parts, so the selection takes the
smallest model within a tolerance of the best.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

# One row of the `tune` table. This module reads "words", "parts", "perplexity", "baseline_perplexity", "accuracy" and
# the optional "classifier_accuracy".
TrialResult = dict[str, Any]

TUNING_PART_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256)
# Fewer parts, or fewer words, are sufficient if they lose at most these fractions of the best gain.
GAIN_TOLERANCE = 0.01
VOCABULARY_GAIN_TOLERANCE = 0.05
# With labels, fewer words are sufficient if they lose at most this much accuracy.
ACCURACY_TOLERANCE = 0.01
# One of M equal parts contributes about 1 / 2M of the gain, so the tolerance on parts is at most this value over M.
PER_PART_GAIN_TOLERANCE = 0.15
# Smaller differences in gain, in nats per token, are ignored.
_MIN_LIKELIHOOD_GAIN = 0.001
# The bisection does not split an interval whose width is at most 1, or at most this fraction of its lower end.
_PART_SEARCH_RESOLUTION = 1 / 32


def search_part_counts(run_trial: Callable[[int], TrialResult], n_images: int) -> list[TrialResult]:
    """Search for the best number of parts with `run_trial(n_parts)`, and return all trials in order of that number.

    The number doubles until two doublings in a row gain nothing, or until it would exceed `n_images`. The intervals on
    both sides of the best number are then bisected.
    """
    trials: list[TrialResult] = []
    for n_parts in TUNING_PART_COUNTS:
        trials.append(run_trial(n_parts))
        if select_smallest_sufficient_trial(trials)["parts"] * 4 <= n_parts or 2 * n_parts > n_images:
            break
    while n_parts := _choose_next_part_count(trials):
        trials = sorted([*trials, run_trial(n_parts)], key=lambda trial: trial["parts"])
    return trials


def _choose_next_part_count(trials: list[TrialResult]) -> int:
    """Return the midpoint of the widest interval next to the best or the smallest sufficient trial, or 0 to stop."""
    sufficient, best = select_smallest_sufficient_trial(trials), max(trials, key=compute_likelihood_gain)
    if sufficient is trials[-1] or compute_likelihood_gain(best) < _MIN_LIKELIHOOD_GAIN:
        return 0
    intervals = [
        (high - low, low)
        for low, high in pairwise(trial["parts"] for trial in trials)
        if {low, high} & {sufficient["parts"], best["parts"]} and high - low > max(1, _PART_SEARCH_RESOLUTION * low)
    ]
    width, low = max(intervals, default=(0, 0))
    return low + width // 2


def compute_likelihood_gain(trial: TrialResult) -> float:
    """Return the held-out log-likelihood of `trial` minus that of the baseline, in nats per token."""
    return math.log(trial["baseline_perplexity"] / trial["perplexity"])


def select_smallest_sufficient_trial(trials: list[TrialResult]) -> TrialResult:
    """Return the first trial within tolerance of the best gain. `trials` share a vocabulary and ascend in parts."""
    best_gain = max(map(compute_likelihood_gain, trials))

    def is_sufficient(trial: TrialResult) -> bool:
        tolerance = min(GAIN_TOLERANCE, PER_PART_GAIN_TOLERANCE / trial["parts"])
        return compute_likelihood_gain(trial) >= best_gain - max(tolerance * best_gain, _MIN_LIKELIHOOD_GAIN)

    return next(filter(is_sufficient, trials))


def _select_vocabulary(candidates: list[TrialResult]) -> tuple[TrialResult, str]:
    """Return the first of `candidates` that is close to the best, by accuracy or else by gain, and the reason."""
    if all(trial.get("classifier_accuracy") is not None for trial in candidates):
        scores = [trial["classifier_accuracy"] for trial in candidates]
        tolerance, criterion = ACCURACY_TOLERANCE, "a point of the classifier's best accuracy"
    else:
        scores = list(map(compute_likelihood_gain, candidates))
        tolerance = VOCABULARY_GAIN_TOLERANCE * abs(max(scores))
        criterion = f"{VOCABULARY_GAIN_TOLERANCE:.0%} of the best gain"
    selected = next(trial for trial, score in zip(candidates, scores, strict=True) if score >= max(scores) - tolerance)
    return selected, f"{selected['words']:,} words are the fewest within {criterion}."


def select_recommended_trial(trials_by_vocabulary: list[list[TrialResult]]) -> tuple[TrialResult, str]:
    """Return the recommended trial and the reason to print. `trials_by_vocabulary` ascends in words, then in parts."""
    candidates = list(map(select_smallest_sufficient_trial, trials_by_vocabulary))
    selected, vocabulary_reason = _select_vocabulary(candidates)
    trials = trials_by_vocabulary[candidates.index(selected)]
    if max(map(compute_likelihood_gain, trials)) < _MIN_LIKELIHOOD_GAIN:
        reason = "No number of parts that was tried predicts held-out words better than one part."
    elif len(trials) == 1:
        reason = "Only one number of parts was tried."
    elif selected is not trials[-1]:
        reason = f"Held-out perplexity levels off at {selected['parts']:,} parts."
    elif (peak_trial := max(reversed(trials), key=lambda trial: trial["accuracy"] or 0)) is selected:
        reason = f"Held-out perplexity is still falling at {selected['parts']:,} parts, the most that were tried."
    else:
        selected = peak_trial
        reason = f"Held-out perplexity is still falling, but accuracy peaks at {selected['parts']:,} parts."
    return selected, f"{vocabulary_reason} {reason}" if len(candidates) > 1 else reason
