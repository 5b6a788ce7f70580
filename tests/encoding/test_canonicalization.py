"""Invariance to rotations and reflections, and its automatic selection."""

import cv2
import numpy as np
import pytest
from PIL import Image

import vwlda
from tests.conftest import SAMPLES
from vwlda.encoding.canonicalization import OrientationCanonicalizer
from vwlda.features import build_descriptor_specs, extract_features
from vwlda.features.dense_sift import SIFT_PERMUTATIONS
from vwlda.features.dihedral import DihedralTransform
from vwlda.options.extraction import ExtractSettings

TRANSFORMS = [DihedralTransform(bool(index & 1), bool(index & 2), bool(index & 4)) for index in range(8)]


def make_dihedral_copies(pixels):
    """Return the four rotations of an image, and those of its mirror image."""
    return [np.ascontiguousarray(np.rot90(image, k)) for image in (pixels, pixels[:, ::-1]) for k in range(4)]


def detect_orientation(images, labels=None):
    """Return the value of --orientation that is selected for these training images."""
    return "upright" if vwlda.VisualWords(20).fit(images, labels).codebook_.is_upright else "any"


@pytest.mark.parametrize("transform", TRANSFORMS[1:])
def test_permutations_match_descriptors_of_transformed_image(transform):
    pixels = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    original, transformed = extract_features([pixels, transform.transform_image(pixels)], ExtractSettings())
    for spec in build_descriptor_specs(ExtractSettings()):
        positions = transform.restore_positions(transformed[spec.name].positions).round(4)
        vectors = transform.restore_vectors(transformed[spec.name].vectors, spec.dihedral_permutations)
        # The match is inexact because resizing rounds differently along the two axes.
        errors = vectors[np.lexsort(positions.T)] - original[spec.name].vectors.astype(int)
        assert np.abs(errors).mean() < 2, spec.name


def test_canonicalizer_matches_reference():
    rng = np.random.default_rng(0)
    vectors, positions = rng.integers(0, 256, (60, 128), np.uint8), rng.random((60, 2), np.float32)
    canonicalizer = OrientationCanonicalizer.fit(vectors, SIFT_PERMUTATIONS)
    canonical_vectors, canonical_positions = canonicalizer(vectors, positions)
    for row, (vector, position) in enumerate(zip(vectors, positions, strict=True)):
        best = np.argmax(vector[SIFT_PERMUTATIONS].astype(int) @ canonicalizer.template)
        expected_distances = np.abs(2 * (position[::-1] if TRANSFORMS[best].is_transposed else position) - 1)
        assert canonical_vectors[row].tolist() == vector[SIFT_PERMUTATIONS[best]].tolist()
        x, y = canonical_positions[row]
        assert [2 * x - 1, y] == pytest.approx(expected_distances.tolist(), abs=1e-5)


@pytest.mark.parametrize("descriptors", [None, "orb"])
def test_predictions_are_invariant_to_dihedral_transforms(descriptors, scenes, tmp_path):
    vwlda.extract(scenes, tmp_path / "features", orientation="any", descriptors=descriptors)
    vwlda.fit(tmp_path / "features", tmp_path / "model.npz", words=120, parts=4)
    images = make_dihedral_copies(np.asarray(Image.open(SAMPLES / "highway" / "highway_000.jpg"))[:157, :187])
    probabilities = vwlda.load(tmp_path / "model.npz").predict_proba(images)
    np.testing.assert_allclose(probabilities, np.tile(probabilities[0], (8, 1)), atol=0.005)


def test_orientation_is_detected_from_training_images():
    rng, paths = np.random.default_rng(0), sorted(SAMPLES.glob("*/*_0[01]?.jpg"))
    images = [cv2.resize(np.asarray(Image.open(path).convert("L")), (96, 80)) for path in paths]
    labels = [path.parent.name for path in paths]
    assert detect_orientation(images) == detect_orientation(images, labels) == "upright"
    transformed = [make_dihedral_copies(image)[rng.integers(8)] for image in images]
    assert detect_orientation(transformed) == detect_orientation(transformed, labels) == "any"
    assert detect_orientation(transformed[:3]) == "upright"  # Three images are inconclusive.
    # These images have no common orientation as a whole, but each class has one.
    transformed_by_class = [make_dihedral_copies(image)[index % 8] for index, image in enumerate(images)]
    assert detect_orientation(transformed_by_class, np.arange(len(images)) % 8) == "upright"


def test_thumbnail_distortion_is_not_detected_as_orientation():
    noise = np.random.default_rng(0).random((80, 96, 240), np.float32)
    blurred = [cv2.GaussianBlur(image, (0, 0), 4) for image in noise]
    images = [cv2.normalize(image, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U) for image in blurred]
    assert detect_orientation(images) == "any"
