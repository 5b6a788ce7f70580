"""Integer PCA, the vector quantizer and k-means."""

from functools import cache, partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.conftest import SAMPLES
from tests.encoding.support import compute_squared_distances, make_descriptors, make_isotropic_descriptors
from vwlda.core.parallel import open_thread_pool
from vwlda.encoding.integer_pca import IntegerPCA
from vwlda.encoding.kmeans import TooFewVectorsError, fit_kmeans
from vwlda.encoding.quantizer import VectorQuantizer
from vwlda.features import extract_features
from vwlda.options.extraction import ExtractSettings

pytestmark = pytest.mark.usefixtures("single_thread")


@cache
def fit_pca(length):
    return IntegerPCA.fit(make_descriptors(200, length))


def extract_orb_bits():
    """Return shuffled ORB descriptors of sample images, with each bit as 0 or 255."""
    images = [np.asarray(Image.open(path)) for path in sorted(SAMPLES.glob("*/*_00[0-2].jpg"))]
    image_features = extract_features(images, ExtractSettings(descriptors="orb"))
    vectors = np.concatenate([features["orb"].vectors for features in image_features])
    return np.unpackbits(np.random.default_rng(0).permutation(vectors), axis=1) * np.uint8(255)


@settings(max_examples=20)
@given(st.integers(0, 70), st.sampled_from([16, 32, 128, 384, 1024]))
def test_integer_pca_matches_rounded_matrix_product(n_vectors, length):
    pca, vectors = fit_pca(length), make_descriptors(n_vectors, length, seed=1)
    expected = (vectors - pca.mean.astype(float)) @ pca.axes.T / 2**14 / pca.quantization_step
    np.testing.assert_allclose(pca(vectors)[:n_vectors], expected, atol=0.5)


@pytest.mark.parametrize(("n_words", "length"), [(1, 16), (5, 32), (17, 128), (513, 128), (2000, 128), (100, 384)])
def test_quantizer_distortion_is_within_a_thousandth_of_brute_force_search(n_words, length):
    centroids, vectors = make_descriptors(n_words, length), make_descriptors(601, length, seed=1)
    words, distances = VectorQuantizer(centroids, IntegerPCA.fit(vectors))(vectors)
    exact_distances = compute_squared_distances(vectors, centroids)
    np.testing.assert_array_equal(distances, exact_distances[np.arange(len(words)), words])
    assert distances.sum() <= 1.001 * exact_distances.min(axis=1).sum()


@pytest.mark.parametrize(
    "make_vectors",
    [extract_orb_bits, *(partial(make_isotropic_descriptors, length) for length in (32, 128, 384))],
    ids=["orb", "32", "128", "384"],
)
def test_quantizer_finds_nearest_centroid_without_dominant_axes(make_vectors):
    vectors = make_vectors()
    centroids, queries = vectors[:1200], vectors[1200:1700]
    words, distances = VectorQuantizer(centroids, IntegerPCA.fit(vectors))(queries)
    exact_distances = compute_squared_distances(queries, centroids)
    np.testing.assert_array_equal(distances, exact_distances[np.arange(len(words)), words])
    assert (distances == exact_distances.min(axis=1)).mean() > 0.97


@pytest.mark.parametrize("length", [128, 512, 2048])
def test_quantizer_does_not_overflow_on_extreme_values(length):
    centroids = np.repeat(np.array([[0], [255], [60]], np.uint8), length, axis=1)
    pca = IntegerPCA.fit(centroids[[0] * 50 + [1]])
    assert VectorQuantizer(centroids, pca)(centroids)[0].tolist() == [0, 1, 2]


def test_quantizer_result_is_independent_of_batch():
    vectors = make_descriptors(90, 128, seed=1)
    quantizer = VectorQuantizer(make_descriptors(300, 128), IntegerPCA.fit(vectors))
    assert quantizer(vectors)[0].tolist() == [quantizer(vectors[row : row + 1])[0][0] for row in range(90)]


def test_kmeans_matches_lloyd_distortion_and_is_independent_of_thread_count():
    sample, held_out = make_descriptors(9000, 32), make_descriptors(3000, 32, seed=1)
    lloyd_centroids = sample[:30]
    for _ in range(20):
        labels = compute_squared_distances(sample, lloyd_centroids).argmin(axis=1)
        lloyd_centroids = np.array([sample[labels == label].mean(axis=0) for label in range(30)])
    centroids = fit_kmeans(sample, 30, np.random.default_rng(0))
    lloyd_distortion = compute_squared_distances(held_out, lloyd_centroids).min(axis=1).mean()
    assert compute_squared_distances(held_out, centroids).min(axis=1).mean() < 1.01 * lloyd_distortion
    with open_thread_pool(3) as executor:
        np.testing.assert_array_equal(fit_kmeans(sample, 30, np.random.default_rng(0), executor), centroids)


@given(st.integers(1, 40), st.integers(0, 30), st.sampled_from([32, 128]))
def test_kmeans_leaves_no_cluster_empty_despite_duplicates(n_clusters, n_extra_vectors, length):
    rng = np.random.default_rng(n_extra_vectors)
    distinct = make_descriptors(n_clusters + n_extra_vectors, length)[1:]
    sample = rng.permutation(np.vstack([distinct, np.zeros((400, length), np.uint8)]))
    pca = IntegerPCA.fit(sample)
    labels, _ = VectorQuantizer(fit_kmeans(sample, n_clusters, rng, pca=pca), pca)(sample)
    assert set(labels) == set(range(n_clusters))


def test_kmeans_rejects_more_clusters_than_distinct_vectors():
    with pytest.raises(TooFewVectorsError, match=r"12 words .* give 7\. Lower --words"):
        fit_kmeans(np.tile(make_descriptors(7, 32), (9, 1)), 12, np.random.default_rng(0))
