"""The built-in descriptors, checked against reference implementations and invariants."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sample_images.render import render
from vwlda.features import build_descriptor_specs, color, dense_sift, extract_features, lbp, multiband
from vwlda.features.dense_grid import LOW_GRADIENT_THRESHOLD
from vwlda.images.decode import decode_image
from vwlda.images.preprocessing import PreprocessedImage
from vwlda.options.extraction import ExtractSettings

ALL_DESCRIPTORS = ExtractSettings(descriptors=("dense-sift", "texture", "colour", "sift", "orb"))


def make_noise(height, width, seed=0, band_shape=()):
    return np.random.default_rng(seed).integers(0, 256, (height, width, *band_shape), np.uint8)


def compute_gradients(gray):
    padded = np.pad(gray.astype(float), 1, "edge")
    return padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]


def compute_reference_sift(gray, top, left):
    """Describe one 16 x 16 patch pixel by pixel, splitting each gradient by its angle and the law of sines."""
    gx, gy = compute_gradients(gray)
    histograms = np.zeros((4, 4, 8))
    bin_width = np.pi / 4
    cell_centers = 2 + 4 * np.arange(4)
    y_weights = np.clip(1 - abs(np.arange(len(gray) // 4 * 4)[:, None] + 0.5 - (top + cell_centers)) / 4, 0, 1)
    x_weights = np.clip(1 - abs(np.arange(gray.shape[1] // 4 * 4)[:, None] + 0.5 - (left + cell_centers)) / 4, 0, 1)
    for y in np.flatnonzero(y_weights.any(axis=1)):
        for x in np.flatnonzero(x_weights.any(axis=1)):
            orientation, remainder = divmod(np.arctan2(gy[y, x], gx[y, x]) % (2 * np.pi), bin_width)
            weights = np.outer(y_weights[y], x_weights[x]) * np.hypot(gx[y, x], gy[y, x]) / np.sin(bin_width)
            histograms[..., int(orientation) % 8] += weights * np.sin(bin_width - remainder)
            histograms[..., int(orientation + 1) % 8] += weights * np.sin(remainder)
    total = histograms.sum()
    return np.minimum(512 * np.sqrt(histograms.clip(0) / total) * min(1, total / 256), 255).ravel()


def compute_reference_lbp(gray, top, left):
    """Describe one 16 x 16 patch pixel by pixel."""
    padded = np.pad(gray.astype(int), 1, "edge")
    offsets = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)]
    n_transitions = [sum(code >> bit & 1 != code >> (bit + 1) % 8 & 1 for bit in range(8)) for code in range(256)]
    uniform_codes = [code for code in range(256) if n_transitions[code] <= 2]
    counts = np.zeros((2, 64))
    for histogram, threshold in zip(counts, (0, 8), strict=True):
        for y in range(top, top + 16):
            for x in range(left, left + 16):
                is_brighter = [padded[y + dy, x + dx] > int(gray[y, x]) + threshold for dy, dx in offsets]
                code = sum(int(value) << bit for bit, value in enumerate(is_brighter))
                histogram[uniform_codes.index(code) if code in uniform_codes else 58] += 1
    return np.minimum(32 * np.sqrt(counts), 255).ravel()


@pytest.mark.parametrize(
    "gray",
    [make_noise(27, 35), make_noise(24, 24) // 200, render("street", 0)[0][60:90, 40:73, 1].copy()],
    ids=["noise", "low contrast", "street"],
)
@pytest.mark.parametrize(
    ("compute_grid", "compute_reference"),
    [
        (lambda gray: dense_sift.compute_sift_grid(gray, 16, 8), compute_reference_sift),
        (lambda gray: lbp.compute_lbp_grid(gray, 16), compute_reference_lbp),
    ],
    ids=["sift", "lbp"],
)
def test_dense_kernel_matches_reference_implementation(gray, compute_grid, compute_reference):
    vectors = compute_grid(gray).vectors
    assert vectors.shape[:2] == (len(gray) // 8 - 1, gray.shape[1] // 8 - 1)
    for row, column in np.ndindex(vectors.shape[:2]):
        np.testing.assert_allclose(vectors[row, column], compute_reference(gray, 8 * row, 8 * column), atol=0.7)


def test_color_descriptor_holds_cell_means_and_spreads():
    pixels = np.zeros((8, 8, 3), np.uint8)
    pixels[:4, :4] = 90, 30, 30
    pixels[4:6, :4] = 240
    pixels[4:, 4:, 2] = 60
    cells = color.compute_color_grid(pixels, 8).vectors.reshape(4, 6).tolist()
    assert cells[0] == [89, 188, 158, 16, 16, 16]
    assert cells[2] == [124, 128, 128, round(16 * (60**2 + 1) ** 0.25), 16, 16]
    assert cells[3] == [74, 128, 68, 16, 16, 16]


@pytest.mark.parametrize("name", ["dense-sift-16", "texture-16", "colour-24"])
def test_mirror_permutation_gives_descriptor_of_mirrored_patch(name):
    pixels = make_noise(96, 96, band_shape=(3,))
    spec = next(spec for spec in build_descriptor_specs(ALL_DESCRIPTORS) if spec.name == name)
    original, mirrored = extract_features([pixels, pixels[:, ::-1].copy()], ExtractSettings())
    grid_size = int(len(original[name].vectors) ** 0.5)
    expected = original[name].vectors.reshape(grid_size, grid_size, -1)[:, ::-1][..., spec.dihedral_permutations[1]]
    np.testing.assert_allclose(mirrored[name].vectors.reshape(expected.shape), expected, atol=1)


def test_only_low_gradient_patches_are_subsampled():
    gray = make_noise(96, 128)
    gray[:56] = 200 + make_noise(56, 128, seed=1) // 128
    positions, vectors = extract_features([gray], ExtractSettings(descriptors=("dense-sift",)))[0]["dense-sift-16"]
    gx, gy = compute_gradients(gray)
    gx[:, [0, -1]] = 0
    magnitudes = abs(gx) + abs(gy)
    grid = dense_sift.compute_sift_grid(gray, 16, 8).vectors
    expected_indices = [
        (row, column)
        for row, column in np.ndindex(grid.shape[:2])
        if magnitudes[8 * row :, 8 * column :][:16, :16].mean() > LOW_GRADIENT_THRESHOLD or row % 2 == column % 2 == 0
    ]
    assert 0.5 < len(expected_indices) / (11 * 15) < 0.7
    expected_centers = [(8 * column + 8, 8 * row + 8) for row, column in expected_indices]
    np.testing.assert_allclose(positions * (128, 96), expected_centers, rtol=1e-6)
    np.testing.assert_array_equal(vectors, [grid[index] for index in expected_indices])


@pytest.mark.parametrize("intensity", [0, 77, 255])
def test_uniform_patch_has_zero_sift_vector(intensity):
    vectors = dense_sift.compute_sift_grid(np.full((40, 40), intensity, np.uint8), 16, 8).vectors
    np.testing.assert_array_equal(vectors, np.zeros((4, 4, 128)))


def test_uniform_image_has_no_features_and_grayscale_has_no_color_features():
    uniform_pixels = np.full((64, 64, 3), (200, 10, 10), np.uint8)
    uniform_features, gray_features = extract_features([uniform_pixels, make_noise(128, 128)], ALL_DESCRIPTORS)
    assert not any(len(features.vectors) for features in uniform_features.values())
    assert [name for name, features in gray_features.items() if not len(features.vectors)] == ["colour-24"]


@pytest.mark.parametrize("name", ["sift", "orb"])
def test_keypoints_lie_in_the_only_textured_area(name):
    gray = np.full((160, 240), 90, np.uint8)
    gray[40:70, 160:190] = np.kron(make_noise(5, 5), np.ones((6, 6), np.uint8))
    positions = extract_features([gray], ExtractSettings(descriptors=(name,)))[0][name].positions * (240, 160)
    assert len(positions) > 3
    assert np.abs(positions - (175, 55)).max() < 25


@given(st.integers(1, 130), st.integers(1, 130), st.sampled_from([(), (3,)]))
def test_positions_lie_in_unit_square_for_any_image_shape(height, width, band_shape):
    (image_features,) = extract_features([make_noise(height, width, band_shape=band_shape)], ALL_DESCRIPTORS)
    for spec in build_descriptor_specs(ALL_DESCRIPTORS):
        positions, vectors = image_features[spec.name]
        assert vectors.shape == (len(positions), spec.vector_length)
        assert ((positions > 0) & (positions < 1)).all()


def test_band_means_and_differences_match_their_definitions():
    bands = make_noise(28, 35, band_shape=(5,))
    means = multiband.compute_band_means(bands, 5).vectors
    assert means.shape == (6, 7, 8)
    np.testing.assert_allclose(means[2, 3, :5], bands[8:16, 12:20].mean(axis=(0, 1)), atol=0.5)
    assert not multiband.compute_band_means(bands[..., :3], 5).vectors.size

    differences = multiband.compute_band_differences(bands, 5).vectors
    assert differences.shape == (2, 3, 40)
    last_band = bands[..., 4].astype(int)
    horizontal = last_band[8:24, 9:25] - last_band[8:24, 8:24]  # at distance 1
    vertical = last_band[10:26, 8:24] - last_band[7:23, 8:24]  # at distance 3
    expected = 16 * np.sqrt([abs(horizontal).mean(), abs(vertical).mean()])
    np.testing.assert_allclose(differences[1, 1, [32, 38]], expected, atol=0.5)


def test_valid_mask_drops_patches_on_nodata_but_tolerates_isolated_pixels():
    pixels = make_noise(96, 128, band_shape=(3,))
    valid_mask = make_noise(96, 128, seed=1) > 2
    valid_mask[:, :50] = False
    masked_image = PreprocessedImage(pixels, 128, 96, valid_mask=valid_mask)
    masked_features, unmasked_features = extract_features([masked_image, pixels], ALL_DESCRIPTORS)
    for name, (positions, _) in masked_features.items():
        x, y = (positions * (128, 96)).astype(int).T
        assert valid_mask[y, x].all()
        assert x.min() > 50
        assert len(x) > 0.85 * (unmasked_features[name].positions[:, 0] > 0.5).sum()


@pytest.mark.parametrize("shape", [(160, 4608), (9000, 100), (10, 300)])
def test_elongated_image_has_patches(shape):
    (image_features,) = extract_features([decode_image(make_noise(*shape), 384)], ExtractSettings())
    assert len(image_features["dense-sift-16"].vectors) > 100
