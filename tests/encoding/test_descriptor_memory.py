"""The descriptor memory against a brute-force reference implementation."""

import numpy as np
import pytest

from vwlda.encoding.descriptor_memory import DescriptorMemory
from vwlda.encoding.integer_pca import IntegerPCA

N_IMAGES, N_DESCRIPTORS = 20, 200


def make_descriptors(seed, n_images):
    """Return uint8 descriptors, and their squared distances to a single centroid."""
    vectors = np.random.default_rng(seed).normal(128, np.linspace(30, 2, 16), (n_images * N_DESCRIPTORS, 16))
    vectors = vectors.clip(0, 255).astype(np.uint8)
    return vectors, ((vectors - 128.0) ** 2).sum(axis=1).astype(np.int32)


@pytest.fixture(scope="module")
def memory():
    vectors, squared_distances = make_descriptors(0, N_IMAGES)
    image_indices = np.arange(len(vectors)) // N_DESCRIPTORS
    return DescriptorMemory.fit(vectors, image_indices, squared_distances, IntegerPCA.fit(vectors), n_words=1)


def test_exemplars_are_the_farthest_points_of_the_worst_eighth(memory):
    vectors, squared_distances = make_descriptors(0, N_IMAGES)
    candidates = np.sort(np.argsort(squared_distances)[-len(vectors) // 8 :])
    remaining, selected = squared_distances[candidates].astype(float), []
    for _ in range(256):
        selected.append(candidates[remaining.argmax()])
        remaining = np.minimum(
            remaining, ((vectors[candidates] - vectors[selected[-1]].astype(float)) ** 2).sum(axis=1)
        )
    assert np.array_equal(memory.exemplars, vectors[selected])
    assert np.array_equal(memory.source_images, np.array(selected) // N_DESCRIPTORS)


@pytest.mark.parametrize("is_training", [False, True])
def test_distance_is_to_the_nearest_exemplar_of_another_image(memory, is_training):
    vectors, squared_distances = make_descriptors(0 if is_training else 1, 3)
    expected = squared_distances.copy()
    for row in np.flatnonzero(squared_distances > memory.min_squared_distance):
        exemplars = memory.exemplars[memory.source_images != (row // N_DESCRIPTORS if is_training else -1)]
        expected[row] = min(expected[row], ((exemplars - vectors[row].astype(float)) ** 2).sum(axis=1).min())
    refined = memory.refine_distances(vectors, squared_distances, np.arange(4) * N_DESCRIPTORS)
    assert (expected < squared_distances).sum() > 50
    assert (refined >= expected).all()
    assert (refined != expected).sum() <= 2  # The quantizer is approximate.


def test_there_is_no_memory_if_every_descriptor_is_a_centroid():
    vectors = make_descriptors(0, 1)[0]
    zeros = np.zeros(len(vectors), np.int32)
    assert DescriptorMemory.fit(vectors, zeros, zeros, IntegerPCA.fit(vectors), n_words=len(vectors)) is None


@pytest.mark.parametrize(("n_dimensions", "is_kept"), [(4, True), (128, False)])
def test_memory_of_a_large_collection_is_kept_only_if_it_generalizes(n_dimensions, is_kept):
    vectors = np.full((2000, 128), 128, np.uint8)
    vectors[:, :n_dimensions] = np.random.default_rng(0).integers(0, 256, (2000, n_dimensions))
    squared_distances = ((vectors - 128.0) ** 2).sum(axis=1).astype(np.int32)
    memory = DescriptorMemory.fit(vectors, np.arange(2000) // 5, squared_distances, IntegerPCA.fit(vectors), 1)
    assert (memory is not None) == is_kept
