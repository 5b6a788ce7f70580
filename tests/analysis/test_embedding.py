"""Image embeddings and their correction for edge orientation."""

import numpy as np
import pytest

from tests.analysis.support import make_clustered_embeddings
from vwlda.analysis.embedding import EmbeddingPCA, compute_edge_orientations
from vwlda.core.parallel import SERIAL_EXECUTOR


def compute_cosines(vectors):
    unit_vectors = vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    return unit_vectors @ unit_vectors.T


def quantize_to_uint8(vectors):
    return (255 * vectors.clip(0) / vectors.max()).round().astype(np.uint8)


def fit_and_embed(features, orientations):
    return EmbeddingPCA.fit("words", features, orientations, SERIAL_EXECUTOR).compute_embeddings(features, orientations)


def encode_orientations(angles):
    return np.column_stack([np.cos(4 * angles), np.cos(8 * angles), np.ones(len(angles))])


def test_embeddings_preserve_cosines():
    features = quantize_to_uint8(make_clustered_embeddings(60, 6, n_dimensions=5000)[0])
    embeddings = fit_and_embed(features, np.zeros((60, 3)))
    np.testing.assert_allclose(compute_cosines(embeddings), compute_cosines(features), atol=0.02, rtol=0)


def test_edge_orientation_matches_grating_angle():
    y, x = np.mgrid[:64, :64]
    angles = np.radians([0, 22.5, 45, 90])
    gratings = [128 + 100 * np.sin((x * np.cos(angle) + y * np.sin(angle)) / 2)[..., None] for angle in angles]
    orientations = compute_edge_orientations(np.array(gratings, np.uint8))
    assert orientations == pytest.approx(encode_orientations(angles), abs=0.05)


def test_orientation_component_is_regressed_out():
    vectors, labels = make_clustered_embeddings(200, 2, n_dimensions=300, noise_std=0.3)
    orientations = encode_orientations(np.random.default_rng(1).uniform(0, np.pi / 2, 200))
    vectors[:, 0] += 2 * orientations[:, 0]
    features = quantize_to_uint8(np.hstack([vectors, -vectors]))

    def compute_precision(orientations):
        neighbors = np.argsort(-compute_cosines(fit_and_embed(features, orientations)))[:, :90]
        return np.mean(labels[neighbors] == labels[:, None])

    assert compute_precision(np.zeros_like(orientations)) < 0.8
    assert compute_precision(orientations) > 0.95
