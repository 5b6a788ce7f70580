"""Descriptor preprocessing, Fisher vectors, the inverted file index and the allocation of words."""

import numpy as np
import pytest

from tests.encoding.support import compute_squared_distances, make_descriptors, make_isotropic_descriptors
from vwlda.core.parallel import SERIAL_EXECUTOR
from vwlda.encoding.codebook import allocate_vocabulary_sizes
from vwlda.encoding.fisher_vector import MAX_FISHER_COMPONENTS, FisherEncoder, unpack_fisher_vectors
from vwlda.encoding.integer_pca import IntegerPCA
from vwlda.encoding.inverted_file import IVF_MAX_VECTOR_LENGTH, LIST_LENGTH
from vwlda.encoding.vocabulary import DescriptorPreprocessor, Vocabulary
from vwlda.encoding.whitening import PCAWhitening
from vwlda.features import DescriptorSpec, LocalFeatures

pytestmark = pytest.mark.usefixtures("single_thread")


def fit_vocabulary(sample, n_words):
    preprocessor = DescriptorPreprocessor(DescriptorSpec("synthetic", 8, sample.shape[1], None))
    return Vocabulary.fit(preprocessor, sample, n_words, np.random.default_rng(0), SERIAL_EXECUTOR)


def compute_reference_fisher_vector(encoder, coordinates, positions):
    """Return one image's Fisher vector before rounding, computed token by token."""
    counts = np.zeros(len(encoder.centroids))
    first_order, second_order = np.zeros(encoder.means.shape), np.zeros(encoder.means.shape)
    for point, (x, y) in zip(coordinates, positions, strict=False):
        distances = ((encoder.centroids.astype(float) - point) ** 2).sum(axis=1)
        # The kernel ranks the components by an integer score: half of the distance without its constant term.
        nearest = np.argsort((distances - (point**2.0).sum()) // 2, kind="stable")[:4]
        weights = np.exp(-(distances[nearest] - distances.min()) / encoder.temperature)
        vector = np.array([*point[:-2], abs(2 * x - 1), y])
        for component, weight in zip(nearest, weights / weights.sum(), strict=True):
            standardized = (vector - encoder.means[component]) / encoder.stds[component]
            counts[component] += weight
            first_order[component] += weight * standardized
            second_order[component] += weight * (standardized**2 - 1) / np.sqrt(2)
    terms = np.stack([first_order, second_order], axis=-1) / np.sqrt(counts + 2)[:, None, None]
    roots = np.sign(terms) * np.sqrt(abs(terms))
    roots[:, -2:] *= 1.7
    return (2.2 * roots / np.sqrt((roots**2).mean())).clip(-7, 7).ravel()


def test_binary_descriptors_are_clustered_by_hamming_distance():
    rng = np.random.default_rng(0)
    # The bytes 127 and 128 are adjacent as integers, but differ in every bit.
    noise = np.packbits(rng.random((400, 256)) < 0.05, axis=1)
    vectors = np.repeat(np.array([[127], [128]] * 200, np.uint8), 32, axis=1) ^ noise
    spec = DescriptorSpec("orb", 31, 32, None, is_binary=True)
    preprocessor = DescriptorPreprocessor.fit(spec, vectors, [vectors], is_upright=True)
    vocabulary = Vocabulary.fit(preprocessor, preprocessor(vectors), 2, rng, SERIAL_EXECUTOR)
    assert sorted(np.packbits(vocabulary.centroids > 0, axis=1).tolist()) == [[127] * 32, [128] * 32]
    (words,), _, _ = vocabulary.encode_images([LocalFeatures(np.zeros((400, 2), np.float32), vectors)])
    assert words.tolist() in ([0, 1] * 200, [1, 0] * 200)


def test_whitening_matches_reference_and_is_mirror_invariant():
    sample, mirror = make_descriptors(3000, 128), np.arange(128)[::-1].copy()
    whitening = PCAWhitening.fit(sample, mirror)
    mean, scale = whitening.mean_and_scale
    coordinates = (sample - whitening.pca.mean.astype(float)) @ whitening.pca.axes.T / 2**14
    sign_coordinates = coordinates[:, list(whitening.mirror_parity).index(-1)]
    coordinates[sign_coordinates < 0] *= whitening.mirror_parity
    has_clear_sign = np.abs(sign_coordinates) > 1
    expected = (128 + (coordinates - mean) * scale).clip(0, 255)[has_clear_sign]
    for vectors in (sample, sample[:, mirror].copy()):
        np.testing.assert_allclose(whitening(vectors)[has_clear_sign], expected, atol=0.51 + scale.max() / 2)


@pytest.mark.parametrize(("sample_size", "length"), [(9, 32), (90, 32), (3000, 32), (2000, 384)])
def test_fisher_vectors_match_reference(sample_size, length):
    rng, sample = np.random.default_rng(0), make_descriptors(sample_size, length)
    pca = IntegerPCA.fit(sample)
    encoder = FisherEncoder.fit(sample, pca, MAX_FISHER_COMPONENTS, rng, SERIAL_EXECUTOR)
    coordinates, positions = pca(make_descriptors(203, length, seed=1)), rng.random((203, 2), np.float32)
    component_keys = encoder.find_nearest_components(coordinates)
    packed = encoder.compute_fisher_vectors(coordinates, component_keys, positions, np.array([0, 101, 101, 203]))
    first, empty, last = unpack_fisher_vectors(packed)
    for actual, tokens in ((first, slice(0, 101)), (last, slice(101, 203))):
        expected = compute_reference_fisher_vector(encoder, coordinates[tokens], positions[tokens])
        np.testing.assert_allclose(actual, expected, atol=0.6)
    assert not empty.any()


def test_words_are_allocated_by_weight_up_to_capacity():
    weights = np.array([1, 1, 0.5])
    assert allocate_vocabulary_sizes(100, weights, np.array([100, 100, 100])).tolist() == [40, 40, 20]
    assert allocate_vocabulary_sizes(100, weights, np.array([10, 100, 100])).tolist() == [10, 60, 30]


def test_inverted_file_searches_lists_of_two_nearest_components_and_round_trips():
    sample, queries = make_descriptors(20_000, 32), make_descriptors(700, 32, seed=1)
    vocabulary = fit_vocabulary(sample, 256)
    words, distances, coordinates, _ = vocabulary.quantize_descriptors(queries)
    component_distances = compute_squared_distances(coordinates, vocabulary.fisher_encoder.centroids)
    scores = (component_distances - (coordinates**2.0).sum(axis=1)[:, None]) // 2
    candidates = vocabulary.ivf_index.inverted_lists[np.argsort(scores, kind="stable")[:, :2]].reshape(700, -1)
    exact_distances = compute_squared_distances(queries, vocabulary.centroids)
    assert distances.tolist() == exact_distances[np.arange(700), words].tolist()
    assert distances.tolist() == np.take_along_axis(exact_distances, candidates, 1).min(axis=1).tolist()
    assert distances.sum() < 1.01 * exact_distances.min(axis=1).sum()
    assert set(vocabulary.quantize_descriptors(sample).words) == set(range(256))

    arrays = vocabulary.to_arrays()
    loaded = Vocabulary.from_arrays(vocabulary.spec, arrays)
    assert loaded.quantize_descriptors(queries).words.tolist() == words.tolist()
    with pytest.raises(ValueError, match="shortlists has word indices outside the range 0 to 255"):
        Vocabulary.from_arrays(vocabulary.spec, arrays | {"shortlists": arrays["shortlists"] + 1})


def test_stored_inverted_file_is_rejected_above_max_vector_length():
    def load_with_inverted_file(vector_length):
        vocabulary = fit_vocabulary(make_descriptors(200, vector_length), 8)
        inverted_lists = np.zeros((len(vocabulary.fisher_encoder.centroids), LIST_LENGTH), np.int32)
        return Vocabulary.from_arrays(vocabulary.spec, vocabulary.to_arrays() | {"shortlists": inverted_lists})

    assert load_with_inverted_file(IVF_MAX_VECTOR_LENGTH).ivf_index is not None
    with pytest.raises(ValueError, match="synthetic/shortlists needs vector length <= 128, not 144"):
        load_with_inverted_file(IVF_MAX_VECTOR_LENGTH + 16)


def test_inverted_file_is_omitted_if_it_is_too_inexact():
    assert fit_vocabulary(make_descriptors(20_000, 32), 3000).ivf_index is None
    assert fit_vocabulary(make_isotropic_descriptors(32).repeat(2, axis=0), 500).ivf_index is None
