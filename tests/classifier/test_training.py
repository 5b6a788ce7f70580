"""Features, ridge regression, training and calibration of the classifier, on synthetic data."""

import numpy as np
import pytest
from scipy.special import softmax

from tests.classifier.support import (
    compute_class_recalls,
    fit_classifier_heads,
    make_synthetic_features,
    make_training_set,
    predict_with_best_head,
    select_feature_rows,
)
from vwlda.classifier import feature_space, training_set
from vwlda.classifier.features import compute_part_pyramid_features, compute_word_features
from vwlda.classifier.heads import ClassifierHeads
from vwlda.classifier.metrics import compute_expected_calibration_error
from vwlda.classifier.out_of_fold import OutOfFoldPredictions, TopKPredictions
from vwlda.classifier.ridge import KernelRidgeRegression
from vwlda.core.calibration import fit_calibration
from vwlda.core.corpus import Corpus
from vwlda.core.parallel import SERIAL_EXECUTOR, open_thread_pool


@pytest.fixture(autouse=True)
def single_thread():
    with open_thread_pool(1):
        yield


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduce the block sizes, so that a few hundred images need extra blocks."""
    for name, size in {"MAIN_BLOCK_SIZE": 256, "EXTRA_BLOCK_SIZE": 128, "MAX_GROUP_SIZE": 64}.items():
        monkeypatch.setattr(training_set, name, size)


def compute_test_recalls(train_features, train_labels, test_features, test_labels):
    """Train a classifier, and return the recall of each class on the test set."""
    trained = fit_classifier_heads(train_features, train_labels)
    return compute_class_recalls(predict_with_best_head(trained, test_features), test_labels)


def compute_out_of_fold_accuracy(trained, labels):
    """Return the mean per-class accuracy of the out-of-fold predictions."""
    probabilities = trained.out_of_fold.to_dense_probabilities(labels.max() + 1)
    return compute_class_recalls(probabilities, labels[trained.out_of_fold.image_indices]).mean()


def make_xor_features(n_images, seed):
    """Return features and labels of two classes that are the XOR of two latent factors of the Fisher vectors."""
    rng = np.random.default_rng(seed)
    factors = rng.choice([-1, 1], (n_images, 2))
    loadings = np.random.default_rng(0).normal(0, 1.5, (2, 400))
    values = (factors @ loadings + rng.normal(size=(n_images, 400))).round().clip(-7, 7).astype(np.int8)
    fisher_vectors = (values[:, ::2] << 4 | values[:, 1::2] & 15).view(np.uint8)
    features, _ = make_synthetic_features([n_images], seed)
    return features | {"moments": fisher_vectors}, (factors[:, 0] == factors[:, 1]).astype(int)


def test_spatial_pyramid_features_match_reference():
    rng = np.random.default_rng(0)
    corpus = Corpus(7, np.array([0, 50, 50, 90]), rng.integers(0, 7, 90, np.int32), rng.random((90, 2), np.float32))
    word_given_part, proportions = rng.dirichlet(np.ones(7), 3), rng.dirichlet(np.ones(3), 3)
    word_counts, part_counts = np.zeros((3, 9, 7)), np.zeros((3, 9, 3))
    for image, word, (x, y) in zip(corpus.image_indices, corpus.words, corpus.positions, strict=True):
        joint = proportions[image] * word_given_part[:, word]
        for cell in (0, 1 + 2 * int(2 * y) + int(2 * x), 5 + int(4 * y)):
            word_counts[image, cell, word] += 1
            part_counts[image, cell] += joint / joint.sum()
    part_pyramid = compute_part_pyramid_features(corpus, proportions, word_given_part)["regions"]
    np.testing.assert_allclose(part_pyramid**2, part_counts[:, 1:].reshape(3, -1), rtol=1e-4)
    max_counts = word_counts.max(axis=(1, 2), keepdims=True).clip(1)
    expected_words = 255 * np.sqrt(word_counts / max_counts).reshape(3, -1)
    np.testing.assert_allclose(compute_word_features(corpus, None)["words"], expected_words, atol=0.501)


@pytest.mark.parametrize("groups", [np.arange(24), np.arange(24) % 7])
def test_closed_form_cross_validation_matches_refitting_per_left_out_group(groups):
    features, labels = make_synthetic_features([8, 8, 8], 1)
    unit_rows = features["words"] / np.linalg.norm(features["words"].astype(float), axis=1, keepdims=True)
    design, targets = np.c_[np.sqrt(3) * unit_rows, np.ones(24)], np.eye(3)[labels]
    initial_weights = np.random.default_rng(0).normal(0, 0.1, (60, 3))
    initial_scores = unit_rows @ initial_weights

    def compute_reference_scores(is_train):
        rows, residuals = design[is_train], (targets - initial_scores)[is_train]
        return initial_scores + design @ np.linalg.solve(rows.T @ rows + 0.2 * np.eye(61), rows.T @ residuals)

    block = {"words": feature_space.LinearKernelBlock("words", features["words"], SERIAL_EXECUTOR)}
    regression = KernelRidgeRegression({"words": 3}, 0.2, {"words": initial_weights})
    duals, errors = regression.solve_duals(block, targets - regression.predict_scores(block), groups)
    expected = [compute_reference_scores(groups != groups[image])[image] for image in range(24)]
    np.testing.assert_allclose(targets - errors, expected, atol=1e-3)
    final_scores = regression.apply_dual_update(block, duals).predict_scores(block)
    np.testing.assert_allclose(final_scores, compute_reference_scores(np.ones(24, bool)), atol=1e-3)


@pytest.mark.parametrize("main_block_size", [2048, 256])
def test_heads_are_accurate_and_calibrated_with_one_or_several_blocks(main_block_size, small_blocks, monkeypatch):
    monkeypatch.setattr(training_set, "MAIN_BLOCK_SIZE", main_block_size)
    features, labels = make_synthetic_features([400] * 3, 1)
    test_features, test_labels = make_synthetic_features([1000] * 3, 2)
    trained = fit_classifier_heads(features, labels)
    probabilities_by_head = ClassifierHeads(trained.arrays).predict_probabilities(test_features)
    assert list(probabilities_by_head) == ["parts_and_words", "words", "parts"]
    probabilities = probabilities_by_head["parts_and_words"]
    accuracy = compute_class_recalls(probabilities, test_labels).mean()
    assert accuracy > 0.86 > compute_class_recalls(probabilities_by_head["parts"], test_labels).mean() > 0.5
    assert compute_expected_calibration_error(probabilities.max(1), probabilities.argmax(1) == test_labels) < 0.05
    assert sorted(trained.out_of_fold.image_indices) == list(range(1200))
    assert compute_out_of_fold_accuracy(trained, labels) == pytest.approx(accuracy, abs=0.04)
    with open_thread_pool(3) as executor:
        threaded = fit_classifier_heads(features, labels, executor=executor)
    assert all(np.array_equal(array, threaded.arrays[key]) for key, array in trained.arrays.items())


def test_predictions_are_continuous_at_main_block_size(small_blocks):
    features, labels = make_synthetic_features([30] * 3 + [6] * 28, 1, 400, 10)  # 258 images
    test_features, test_labels = make_synthetic_features([40] * 31, 2, 400, 10)
    one_block, two_blocks = (
        predict_with_best_head(fit_classifier_heads(select_feature_rows(features, rows), labels[rows]), test_features)
        for rows in (slice(2, None), slice(None))
    )
    assert compute_class_recalls(two_blocks, test_labels).min() > 0.75
    assert (one_block.argmax(1) == two_blocks.argmax(1)).mean() > 0.98
    assert one_block.max(1).mean() == pytest.approx(two_blocks.max(1).mean(), abs=0.02)


@pytest.mark.parametrize(("minority_size", "n_classes"), [(5, 2), (1, 2), (2, 6), (5, 6)])
def test_class_imbalance_does_not_reduce_mean_class_accuracy(minority_size, n_classes, small_blocks):
    test_data = make_synthetic_features([200] * n_classes, 0, 500)

    def compute_mean_recalls(first_class_size):
        sizes = [first_class_size] + [minority_size] * (n_classes - 1)
        recalls = [compute_test_recalls(*make_synthetic_features(sizes, seed, 500), *test_data) for seed in (1, 2, 3)]
        return np.mean(recalls, axis=0)

    balanced = compute_mean_recalls(minority_size)
    for majority_size in (200, 900):
        imbalanced = compute_mean_recalls(majority_size)
        assert imbalanced.mean() > balanced.mean() - 0.01, majority_size
        assert imbalanced.min() > balanced.min() - 0.15, majority_size


@pytest.mark.parametrize("n_originals", [48, 160])
def test_grouping_prevents_leakage_between_duplicates(n_originals, small_blocks):
    originals, _ = make_synthetic_features([n_originals], 1, 300)
    groups = np.tile(np.arange(n_originals), 4)
    features, arbitrary_labels = select_feature_rows(originals, groups), groups % 4
    assert fit_classifier_heads(features, arbitrary_labels).cv_results["words"]["accuracy"] > 0.9
    trained = fit_classifier_heads(features, arbitrary_labels, groups)
    assert compute_out_of_fold_accuracy(trained, arbitrary_labels) < 0.4
    assert trained.cv_results["words"]["accuracy"] < 0.4


def test_blocks_preserve_groups_and_main_block_includes_rare_classes(small_blocks):
    labels = np.repeat([0, 1, 2], [1500, 3, 400])
    groups = np.r_[np.zeros(300, int), 1 + np.arange(1200) // 5, 1000 + np.arange(403)]
    main_block, extra_blocks = make_training_set(labels, groups).split_into_blocks(0)
    indices = np.concatenate([main_block, *extra_blocks])
    assert len(set(indices)) == len(indices) == 1903 - 300 + 64  # The group of 300 is subsampled to MAX_GROUP_SIZE.
    assert sum(len(set(groups[block])) for block in [main_block, *extra_blocks]) == len(set(groups))
    assert len(main_block) <= 256 and max(map(len, extra_blocks)) <= 128 + 64
    class_counts = np.bincount(labels[main_block])
    assert class_counts[1] == 3 and class_counts[2] > 90


def test_cv_results_are_per_class_and_skip_singleton_classes():
    cv_results = fit_classifier_heads(*make_synthetic_features([20, 10, 1], 1, 300, 5)).cv_results
    assert cv_results["words"]["per_class"] == {
        "c0": {"n_images": 20, "accuracy": 1},
        "c1": {"n_images": 10, "accuracy": 1},
        "c2": {"n_images": 0, "accuracy": None},
    }
    assert fit_classifier_heads(*make_synthetic_features([1, 1], 1)).cv_results["words"]["mean_class_accuracy"] is None


def test_uninformative_features_cross_validate_at_chance_level():
    labels = np.arange(10) % 2
    accuracies = [
        fit_classifier_heads(make_synthetic_features([10], seed, 2000)[0], labels).cv_results["words"]["accuracy"]
        for seed in range(20)
    ]
    assert 0.35 < np.mean(accuracies) < 0.65


def test_single_group_classes_get_default_confidence():
    features, labels = make_synthetic_features([3] * 50, 1, 1000, 1)
    test_features, _ = make_synthetic_features([1] * 50, 2, 1000, 1)
    trained = fit_classifier_heads(features, labels, groups=labels)
    assert 0.6 < predict_with_best_head(trained, test_features).diagonal().mean() < 0.9
    assert not len(trained.out_of_fold.image_indices)


@pytest.mark.parametrize("n_images", [250, 600])
def test_rbf_kernel_on_fisher_pca_learns_xor(n_images, small_blocks, monkeypatch):
    train_data, test_data = make_xor_features(n_images, 1), make_xor_features(300, 2)
    monkeypatch.setattr(feature_space, "N_FISHER_PCA_AXES", 8)
    monkeypatch.setattr(feature_space, "MIN_IMAGES_FOR_PCA", 100)
    assert compute_test_recalls(*train_data, *test_data).min() > 0.95
    monkeypatch.setattr(feature_space, "MIN_IMAGES_FOR_PCA", 1000)
    assert compute_test_recalls(*train_data, *test_data).mean() < 0.65


def test_training_handles_rank_deficient_gram_matrix():
    features, _ = make_xor_features(3, 1)
    labels = np.arange(600) % 3
    assert compute_test_recalls(select_feature_rows(features, labels), labels, features, np.arange(3)).min() == 1


def test_random_labels_give_low_confidence():
    features, labels = make_synthetic_features([100] * 3, 1)
    trained = fit_classifier_heads(features, np.random.default_rng(0).permutation(labels))
    assert predict_with_best_head(trained, make_synthetic_features([100] * 3, 2)[0]).max(1).mean() < 0.42


def test_calibration_recovers_true_parameters_despite_class_imbalance():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(40_000, 4))
    labels = (3 * scores + rng.gumbel(size=scores.shape)).argmax(1)
    is_sampled = (labels > 0) | (rng.random(len(labels)) < 0.2)
    biased_scores = scores[is_sampled] - [0.5, 0, 0, 0]

    def compute_logits(params):
        return np.exp(params[0]) * (biased_scores + np.array([params[1], 0, 0, 0]))

    (log_scale, offset), _ = fit_calibration(compute_logits, 2, labels[is_sampled])
    np.testing.assert_allclose([np.exp(log_scale), offset], [3, 0.5], rtol=0.05)


@pytest.mark.parametrize("n_classes", [2, 14, 98])
def test_perfect_scores_are_calibrated_to_laplace_estimate(n_classes):
    labels = np.arange(98) % n_classes
    scores = np.eye(n_classes)[labels]

    def compute_logits(params):
        return np.exp(2 + 4 * params[0]) * scores

    params, _ = fit_calibration(compute_logits, 1, labels)
    assert softmax(compute_logits(params), axis=1).max() == pytest.approx((98 + 1) / (98 + 2), abs=1e-3)


def test_out_of_fold_lookup_omits_keys_shared_between_groups():
    probabilities = np.random.default_rng(0).dirichlet(np.full(40, 0.02), 5)
    keys, groups = np.array([9, 2**63 + 1, 5, 5, 9], np.uint64), np.array([0, 1, 2, 3, 0])
    predictions = TopKPredictions.from_probabilities(np.arange(5), probabilities)
    table = OutOfFoldPredictions.from_predictions(predictions, keys, groups, np.arange(5.0))
    matches, unknown_scores = table.find_predictions(np.array([5, 2**63 + 1, 2**63 + 2, 9, 1], np.uint64))
    assert (matches.image_indices.tolist(), unknown_scores.tolist()) == ([1, 3], [1, 0])
    np.testing.assert_allclose(matches.to_dense_probabilities(40), probabilities[[1, 0]], atol=1e-6)
