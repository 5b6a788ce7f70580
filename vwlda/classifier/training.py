"""Training of the classifier heads. Leave-one-group-out log loss selects each head's kernel weights and ridge.

The training set is split into a main block and, if it is large, extra blocks. The extra blocks are fitted first, in
one pass. The main block is fitted last, to the residuals, so its out-of-fold scores are exactly those of the final
regression and can calibrate it. As a result, one more image changes the classifier little at any size, and memory
does not grow with the number of images.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from vwlda.classifier.feature_space import FeatureSpace
from vwlda.classifier.features import RowStore
from vwlda.classifier.logit_adjustment import LogitAdjustment, compute_class_ridge_weights, fit_logit_adjustment
from vwlda.classifier.out_of_fold import TopKPredictions
from vwlda.classifier.ridge import KernelRidgeRegression, TrainingBlock
from vwlda.classifier.training_set import TrainingSet
from vwlda.core.parallel import Executor
from vwlda.core.progress import track_progress

# The (kernel weights, ridge) candidates of each head. The weights apply to kernels that are scaled to unit variance.
# A candidate requires its first feature; the others are optional. The topic model was fitted to the left-out images
# too, which makes cross-validation overrate "parts", so that feature never has the largest weight in a combination.
_DEFAULT_KERNEL_WEIGHTS = {"moments": 1, "axes": 0.7, "words": 0.2, "parts": 0.1}
HYPERPARAMETER_CANDIDATES: dict[str, list[tuple[dict[str, float], float]]] = {
    "all": [
        (_DEFAULT_KERNEL_WEIGHTS, 0.03),
        (_DEFAULT_KERNEL_WEIGHTS, 0.7),
        ({"moments": 1, "axes": 0.5, "words": 0.8, "parts": 0.4}, 0.1),
        ({"moments": 0.1, "words": 1, "parts": 0.1}, 0.2),
    ],
    "parts_and_words": [({"words": 1, "parts": 0.4}, ridge) for ridge in (0.2, 2)],
    "words": [({"words": 1}, 0.3)],
    "parts": [({"parts": 1}, ridge) for ridge in (0.5, 0.08)],
}
# A later candidate must reduce the loss by this fraction, because a smaller difference may be noise.
MIN_RELATIVE_IMPROVEMENT = 0.02
# The ridge multipliers to try for the main block after many extra blocks, when a weaker correction can be better.
RIDGE_FACTORS = (1, 5, 25)
# After this many extra blocks, the weights are a running average, so that the last blocks do not dominate.
MIN_BLOCKS_FOR_AVERAGING = 3
_MIN_FEATURE_VARIANCE = 0.05

# The name of a head, and a regression to evaluate for it.
_Candidate = tuple[str, KernelRidgeRegression]


class TrainedHeads(NamedTuple):
    """The result of `train_heads`."""

    arrays: dict[str, np.ndarray]  # for `ClassifierHeads`
    cv_results: dict[str, Any]  # by head: the selected hyperparameters and the cross-validated accuracy
    out_of_fold: TopKPredictions  # of the preferred head


class _Trial(NamedTuple):
    """The cross-validation result of one candidate on the main block."""

    regression: KernelRidgeRegression  # before `duals` is applied
    duals: np.ndarray
    logit_adjustment: LogitAdjustment
    probabilities: np.ndarray  # out of fold
    loss: float


def train_heads(
    feature_space: FeatureSpace, part_features: RowStore, training_set: TrainingSet, executor: Executor
) -> TrainedHeads:
    """Train every head whose features are available, after adding `part_features` to `feature_space`."""
    feature_space.add_part_features(part_features)
    main_block = feature_space.main_block
    main_indices, extra_blocks = feature_space.main_indices, feature_space.extra_block_indices
    main_set = training_set.select_rows(main_indices)
    full_set = training_set.select_rows(np.concatenate([main_indices, *extra_blocks]))
    predictions = []
    with track_progress("Training the classifier", 1 + len(extra_blocks), "block") as advance:
        trials = _select_best_trials(_build_candidates(main_block), main_block, main_set, main_set, executor)
        advance(1)
        if extra_blocks:
            trainer = _IncrementalTrainer(trials, main_block)
            for indices in extra_blocks:
                block_set = training_set.select_rows(indices)
                probabilities = trainer.fit_block(feature_space.build_extra_block(indices), block_set)
                predictions.append(TopKPredictions.from_probabilities(indices, probabilities))
                advance(1)
            trials = _select_best_trials(trainer.build_candidates(), main_block, main_set, full_set, executor)

        arrays, cv_results = feature_space.to_arrays(), {}
        is_testable = full_set.is_testable[: len(main_indices)]
        for head, trial in trials.items():
            regression, adjustment = trial.regression.apply_dual_update(main_block, trial.duals), trial.logit_adjustment
            # The logit adjustment is affine, so it is merged into the stored weights and intercept.
            scales = adjustment.scales.astype(np.float32)
            arrays |= {f"{head}/{name}": weights * scales for name, weights in regression.weights.items()}
            arrays[f"{head}/constant"] = adjustment.compute_logits(np.asarray(regression.intercept)).astype(np.float32)
            metrics = main_set.select_rows(is_testable).compute_accuracy_metrics(trial.probabilities[is_testable])
            cv_results[head] = {"mixture": regression.kernel_weights, "ridge": regression.ridge, **metrics}
    probabilities = next(iter(trials.values())).probabilities
    predictions.append(TopKPredictions.from_probabilities(main_indices[is_testable], probabilities[is_testable]))
    return TrainedHeads(arrays, cv_results, TopKPredictions.from_chunks(predictions))


def _build_candidates(block: TrainingBlock) -> list[_Candidate]:
    """Return an unfitted regression for each of the HYPERPARAMETER_CANDIDATES that `block` has the features for."""
    variances = {
        name: max(float(kernel.gram.diagonal().mean() - kernel.gram.mean()), _MIN_FEATURE_VARIANCE)
        for name, kernel in block.items()
    }
    candidates = []
    for head, settings in HYPERPARAMETER_CANDIDATES.items():
        for weights, ridge in settings:
            if next(iter(weights)) in block:
                scaled_weights = {name: weight / variances[name] for name, weight in weights.items() if name in block}
                candidates.append((head, KernelRidgeRegression(scaled_weights, ridge)))
    return candidates


def _select_best_trials(
    candidates: Sequence[_Candidate],
    block: TrainingBlock,
    block_set: TrainingSet,
    training_set: TrainingSet,
    executor: Executor,
) -> dict[str, _Trial]:
    """Cross-validate `candidates` on `block`, and return the best trial of each head.

    `block_set` holds the block's images. `training_set` also includes those that the candidates are already fitted to.
    """
    targets = block_set.one_hot_labels
    ridge_weights = compute_class_ridge_weights(training_set)[block_set.labels]

    def run_trial(regression: KernelRidgeRegression, residuals: np.ndarray) -> _Trial:
        duals, errors = regression.solve_duals(block, residuals, block_set.groups, ridge_weights)
        scores = block_set.restore_class_priors(targets - errors)
        adjustment, loss = fit_logit_adjustment(scores, block_set, training_set)
        return _Trial(regression, duals, adjustment, softmax(adjustment.compute_logits(scores), axis=1), loss)

    best_trials: dict[str, _Trial] = {}
    heads, regressions = zip(*candidates, strict=True)
    # `predict_scores` submits tasks to the executor itself, so calling it from within a task could deadlock.
    residuals = (targets - regression.predict_scores(block) for regression in regressions)
    for head, trial in zip(heads, executor.map_tasks(run_trial, regressions, residuals), strict=True):
        if head not in best_trials or trial.loss < (1 - MIN_RELATIVE_IMPROVEMENT) * best_trials[head].loss:
            best_trials[head] = trial
    return best_trials


class _IncrementalTrainer:
    """Fits each head's regression to the extra blocks, one block at a time.

    These regressions start from zero and would predict the first blocks poorly. The out-of-fold predictions therefore
    come from a separate regression, which starts from the preferred head's fit to the main block.
    """

    def __init__(self, trials: dict[str, _Trial], main_block: TrainingBlock) -> None:
        self._latest = {head: trial.regression for head, trial in trials.items()}
        self._averaged = dict(self._latest)
        self._n_blocks = 0
        preferred = next(iter(trials.values()))
        self._out_of_fold_regression = preferred.regression.apply_dual_update(main_block, preferred.duals)
        self._logit_adjustment = preferred.logit_adjustment

    def fit_block(self, block: TrainingBlock, block_set: TrainingSet) -> np.ndarray:
        """Update all regressions with `block`, and return the out-of-fold probabilities of its images."""
        targets = block_set.one_hot_labels

        def update_regression(regression: KernelRidgeRegression) -> tuple[KernelRidgeRegression, np.ndarray]:
            duals, errors = regression.solve_duals(block, targets - regression.predict_scores(block), block_set.groups)
            return regression.apply_dual_update(block, duals), errors

        self._n_blocks += 1
        averaging_rate = min(1, MIN_BLOCKS_FOR_AVERAGING / self._n_blocks)
        for head, regression in self._latest.items():
            self._latest[head], _ = update_regression(regression)
            self._averaged[head] = self._averaged[head].interpolate_weights(self._latest[head], averaging_rate)
        self._out_of_fold_regression, errors = update_regression(self._out_of_fold_regression)
        return softmax(self._logit_adjustment.compute_logits(targets - errors), axis=1)

    def build_candidates(self) -> list[_Candidate]:
        """Return the averaged regressions, with each ridge to try for the final fit to the main block."""
        return [
            (head, replace(regression, ridge=factor * regression.ridge))
            for head, regression in self._averaged.items()
            for factor in (RIDGE_FACTORS if self._n_blocks >= MIN_BLOCKS_FOR_AVERAGING else [1])
        ]
