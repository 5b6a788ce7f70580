"""Open-set scores, out-of-fold predictions and class imbalance, for a trained classifier and for Bayes' rule."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import vwlda
from tests.support import read_csv, write_parquet
from vwlda.io.formats.model_file import ModelFile

N_WORDS = 120
CLASS_WORD_FREQUENCIES = np.random.default_rng(0).dirichlet(np.full(N_WORDS, 8.0), 6)
LDA_OPTIONS, BAG_OPTIONS = {"parts": 8}, {"model": "bag"}
parametrize_models = pytest.mark.parametrize("fit_options", [LDA_OPTIONS, BAG_OPTIONS], ids=["lda", "bag"])


def sample_words(labels, seed, n_tokens=300, concentration=400):
    """Return the words of one image per label. Each has its own frequencies, so tokens are overdispersed."""
    rng = np.random.default_rng(seed)
    priors = concentration * CLASS_WORD_FREQUENCIES
    return [rng.choice(N_WORDS, n_tokens, p=rng.dirichlet(priors[label])).tolist() for label in labels]


def fit_and_classify(directory, fit_options, words, labels, n_train, **extra_columns):
    """Fit to the first `n_train` images and classify all.

    Return the columns of the predictions table, the cross-validation results of the best head, and the summary.
    """
    ids, splits = list(map(str, range(len(words)))), ["train"] * n_train + ["test"] * (len(words) - n_train)
    columns = {"image": ids, "word": words, "label": list(map(str, labels)), "split": splits, **extra_columns}
    table = write_parquet(directory / "words.parquet", **columns)
    header = vwlda.fit(table, directory / "model.npz", words=N_WORDS, jobs=1, **fit_options)
    summary = vwlda.classify(directory / "model.npz", table, directory / "predictions.csv", jobs=1)
    rows = read_csv(directory / "predictions.csv")
    predictions = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return predictions, next(iter(header["cross_validation"].values())), summary


@parametrize_models
def test_unknown_classes_are_flagged_with_low_confidence(tmp_path, fit_options):
    labels = np.r_[np.arange(800) % 4, np.arange(100) % 2 + 4]
    # This image has only the ten words that are most indicative of class 0.
    extreme_words = np.argsort(CLASS_WORD_FREQUENCIES[0] / CLASS_WORD_FREQUENCIES[1:4].mean(0))[-10:].repeat(30)
    words = [*sample_words(labels, 1), extreme_words.tolist(), []]
    predictions, _, summary = fit_and_classify(tmp_path, fit_options, words, [*labels, 0, 0], 300)
    assert list(predictions)[-3:] == ["unknown_score", "unknown", "out_of_fold"]
    scores, is_unknown = predictions["unknown_score"].astype(float), predictions["unknown"] == "true"
    assert 0 < is_unknown[:300].mean() <= 0.03
    assert 0.002 < is_unknown[300:800].mean() < 0.05
    assert roc_auc_score(labels[300:] > 3, scores[300:900]) > 0.95
    assert is_unknown[900:].all()
    assert predictions["predicted"][900] == "0"
    assert predictions["confidence"][is_unknown].astype(float).max() < 0.5
    assert summary["n_unknown"] == is_unknown.sum() == (scores > 0).sum()


@parametrize_models
def test_training_rows_get_out_of_fold_predictions(tmp_path, fit_options):
    true_labels = np.r_[np.arange(120) % 3, 3, 0]
    noisy_labels = np.r_[(true_labels[:6] + 1) % 3, true_labels[6:]]
    predictions, cv_results, _ = fit_and_classify(
        tmp_path, fit_options, sample_words(true_labels, 1), noisy_labels, 121
    )
    matches_label = predictions["predicted"] == predictions["label"]
    assert not matches_label[:6].any()
    assert (predictions["predicted"][:6] == true_labels[:6].astype(str)).sum() >= 5
    assert predictions["out_of_fold"].tolist() == ["true"] * 120 + ["false", ""]
    assert cv_results["accuracy"] == matches_label[:120].mean()
    assert [metrics["n_images"] for metrics in cv_results["per_class"].values()] == [40, 40, 40, 0]


@pytest.mark.parametrize(
    ("fit_options", "minority_size"),
    [(LDA_OPTIONS, 2), (LDA_OPTIONS, 5), (BAG_OPTIONS, 1), (BAG_OPTIONS, 2), (BAG_OPTIONS, 5)],
)
def test_class_imbalance_does_not_reduce_mean_class_accuracy(tmp_path, fit_options, minority_size):
    test_labels = np.arange(300) % 3
    test_words = sample_words(test_labels, 0, concentration=100)

    def compute_accuracy(n_extra_images, seed):
        labels = np.r_[np.arange(3 * minority_size) % 3, np.zeros(n_extra_images, int)]
        words = sample_words(labels, seed, concentration=100) + test_words
        _, _, summary = fit_and_classify(tmp_path, fit_options, words, [*labels, *test_labels], len(labels))
        return summary["metrics"]["mean_class_accuracy"]

    balanced = np.mean([compute_accuracy(0, seed) for seed in range(1, 5)])
    imbalanced = np.mean([compute_accuracy(300, seed) for seed in range(1, 5)])
    assert 0.45 < balanced < imbalanced + 0.03  # The margin covers the sampling error of four small training sets.


@parametrize_models
def test_near_duplicates_are_held_out_together_and_counted_across_splits(tmp_path, fit_options):
    # The labels are arbitrary, so only a near-duplicate of an image can reveal its label.
    original_indices = np.r_[np.arange(160) % 40, np.arange(30, 70)]
    originals = sample_words([0] * 70, 1, concentration=30)
    words = [[*originals[original][row:], row % N_WORDS] for row, original in enumerate(original_indices)]
    hashes = {
        "content": [f"{row + 1:016x}" for row in range(200)],
        "copy_of": [f"{original + 1000:016x}" for original in original_indices],
    }
    predictions, cv_results, summary = fit_and_classify(
        tmp_path, fit_options, words, original_indices % 4, 160, **hashes
    )
    assert cv_results["mean_class_accuracy"] < 0.45
    assert predictions["confidence"][:160].astype(float).mean() < 0.5
    metrics = summary["metrics"]
    assert (metrics["n_near_copies"], metrics["without_near_copies"]["n_images"]) == (10, 30)
    assert metrics["without_near_copies"]["accuracy"] < metrics["accuracy"]


def test_classifier_array_with_wrong_shape_is_rejected(tmp_path):
    labels = np.arange(30) % 3
    fit_and_classify(tmp_path, {"parts": 4}, sample_words(labels, 1), labels, 30)
    classifier = ModelFile.from_file(tmp_path / "model.npz").classifier
    classifier.validate_arrays(4, N_WORDS, 0, 3)
    for name, values in classifier.arrays.items():
        with pytest.raises((ValueError, KeyError)):
            type(classifier)(classifier.arrays | {name: values[None]}).validate_arrays(4, N_WORDS, 0, 3)
