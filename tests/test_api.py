"""Tests of `vwlda.load`, the scikit-learn estimators and the errors for missing optional dependencies."""

import pickle
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import vwlda
from tests.support import read_numeric_columns


@pytest.fixture(scope="module")
def model(finished_run):
    return vwlda.load(finished_run / "model.npz")


@pytest.fixture(scope="module")
def image_paths(scenes):
    return sorted(scenes.glob("*/*"))


def test_loaded_model_matches_the_predictions_of_run(model, image_paths, finished_run):
    assert model.classes == ["coast", "forest", "street"]
    assert model.predict(image_paths).tolist() == [path.parent.name for path in image_paths]
    expected = read_numeric_columns(finished_run / "predictions.csv", "p_")
    np.testing.assert_allclose(model.predict_proba(image_paths), expected, atol=1e-4)


def test_loaded_model_accepts_paths_arrays_and_pillow_images(model, image_paths, finished_run):
    path = image_paths[0]
    pixels = np.asarray(Image.open(path))
    expected = read_numeric_columns(finished_run / "parts.csv", "part_")[:1]
    for images in (path, str(path), pixels, pixels / 255, pixels[None], Image.open(path), iter([pixels])):
        np.testing.assert_allclose(model.transform(images), expected, atol=1e-4)


def test_loaded_model_predicts_none_for_an_image_without_words(model, image_paths):
    grayscale = np.asarray(Image.open(image_paths[0]))[..., 0]
    labels = model.predict([grayscale, np.zeros((50, 50))])
    assert labels[0] in model.classes
    assert labels[1] is None


@pytest.mark.parametrize(
    ("images", "message"), [("missing.jpg", "missing.jpg"), ([], "No images"), ([3], "image 0"), (np.ones(4), "shape")]
)
def test_loaded_model_rejects_invalid_images(images, message, model):
    with pytest.raises(vwlda.VwldaError, match=message):
        model.predict(images)


@parametrize_with_checks([vwlda.LDA(n_components=3)])
def test_lda_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def counts():
    """Word counts of 150 documents of 80 tokens, sampled from LDA with 4 parts and 40 words."""
    rng = np.random.default_rng(0)
    return rng.multinomial(80, rng.dirichlet(np.full(4, 0.2), 150) @ rng.dirichlet(np.full(40, 0.1), 4))


def test_lda_gives_equal_results_for_dense_and_sparse_counts(counts):
    expected = vwlda.LDA(4).fit_transform(counts)
    np.testing.assert_allclose(vwlda.LDA(4).fit_transform(csr_matrix(counts)), expected, atol=1e-6)


def test_lda_score_selects_the_true_part_count(counts):
    search = GridSearchCV(vwlda.LDA(), {"n_components": [1, 2, 4]}, cv=2).fit(counts)
    assert search.best_params_ == {"n_components": 4}


def test_estimators_support_grid_search_and_pickling(image_paths):
    labels = [path.parent.name for path in image_paths]
    pipeline = make_pipeline(vwlda.VisualWords(60), vwlda.LDA(), LogisticRegression(C=100))
    search = GridSearchCV(pipeline, {"lda__n_components": [1, 6]}, cv=2, error_score="raise").fit(image_paths, labels)
    assert search.best_params_ == {"lda__n_components": 6}
    assert search.best_score_ > 0.85

    visual_words = search.best_estimator_[0]
    unpickled = pickle.loads(pickle.dumps(visual_words))
    np.testing.assert_array_equal(unpickled.transform(image_paths[:2]), visual_words.transform(image_paths)[:2])
    assert visual_words.transform(image_paths[0]).shape == (1, len(visual_words.get_feature_names_out())) == (1, 60)


@pytest.mark.parametrize(
    ("module_name", "options", "install_command"),
    [
        ("torch", {"descriptors": "dinov2"}, "make deep"),
        ("distributed", {"scheduler": "x"}, r"pip install '\.\[cluster\]'"),
    ],
)
def test_missing_extra_reports_install_command(module_name, options, install_command, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(vwlda.VwldaError, match=install_command):
        vwlda.extract(scenes, tmp_path, **options)


def test_visual_words_error_names_the_index_of_the_unreadable_image():
    images = [np.random.default_rng(index).integers(256, size=(100, 100), dtype=np.uint8) for index in range(8)]
    images[5] = b"not an image"
    with pytest.raises(vwlda.VwldaError, match="Cannot use image 5:"):
        vwlda.VisualWords(10).fit(images)
