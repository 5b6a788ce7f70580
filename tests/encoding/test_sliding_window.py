"""Encoding of overlapping windows from quantized tiles."""

import numpy as np
import pytest

import vwlda
from tests.images.support import make_smooth_noise, to_uint8
from vwlda.encoding.sliding_window import encode_windows, quantize_tile
from vwlda.features import LocalFeatures, extract_features
from vwlda.images.raster import Window
from vwlda.io.formats.codebook_file import CodebookFile


@pytest.mark.parametrize("orientation", ["upright", "any"])
def test_window_encoding_matches_encoding_its_patches_as_an_image(scenes, tmp_path, orientation):
    vwlda.extract(scenes / "street", tmp_path / "features", orientation=orientation)
    vwlda.learn_codebook(tmp_path / "features", tmp_path / "codebook.npz", words=60)
    codebook = CodebookFile.from_file(tmp_path / "codebook.npz").codebook
    pixels = to_uint8(make_smooth_noise(128, 256, 3))
    pixels[40:100, 100:200] = 90  # Uniform patches have no orientation, so their position breaks the tie.
    tile_windows = [Window(0, 0, 128, 128), Window(128, 0, 128, 128)]
    tile_features = extract_features([pixels[tile.slices].copy() for tile in tile_windows], codebook.settings)
    tiles = list(zip(tile_features, tile_windows, strict=True))
    windows = [tile_windows[1], Window(64, 0, 128, 128), Window(96, 32, 64, 64), Window(0, 0, 2, 2)]

    def crop_features(name, window):
        pixel_positions = np.concatenate([features[name].positions * 128 + tile[:2] for features, tile in tiles])
        positions = (pixel_positions - window[:2]) / window[2:]
        is_inside = ((positions >= 0) & (positions < 1)).all(axis=1)
        vectors = np.concatenate([features[name].vectors for features in tile_features])
        return LocalFeatures(positions[is_inside].astype(np.float32), vectors[is_inside])

    window_features = [{name: crop_features(name, window) for name in tile_features[0]} for window in windows]
    expected_corpus, expected_fisher_vectors = codebook.encode_images(window_features)
    corpus, fisher_vectors = encode_windows(codebook, [quantize_tile(codebook, *tile) for tile in tiles], windows)
    assert corpus.token_counts[:3].all()
    np.testing.assert_array_equal(corpus.offsets, expected_corpus.offsets)
    np.testing.assert_array_equal(corpus.words, expected_corpus.words)
    np.testing.assert_array_equal(corpus.positions, expected_corpus.positions)
    np.testing.assert_array_equal(fisher_vectors, expected_fisher_vectors)
