"""Joint bilateral upsampling of labels."""

import numpy as np
from PIL import Image

from vwlda.segmentation.label_map import upsample_joint_bilateral


def test_upsampling_without_pixels_matches_bilinear_interpolation():
    votes = np.random.default_rng(0).random((6, 5, 2), np.float32)
    guide = np.zeros((6, 5, 1), np.uint8)
    resized = [np.asarray(Image.fromarray(votes[..., label]).resize((23, 31), Image.BILINEAR)) for label in range(2)]
    labels = upsample_joint_bilateral(votes, votes.argmax(2).astype(np.uint8), guide, guide[:0], 23, 31)
    assert np.array_equal(labels, np.argmax(resized, axis=0))


def test_upsampled_boundary_follows_image_edge():
    votes = np.eye(2, dtype=np.float32)[None]
    guide = np.array([[[0], [200]]], np.uint8)
    for edge_column in range(7, 14):
        expected = np.arange(20) >= edge_column
        pixels = (200 * expected).astype(np.uint8).reshape(1, 20, 1)
        labels = upsample_joint_bilateral(votes, np.array([[0, 1]], np.uint8), guide, pixels, 20, 1)
        assert np.array_equal(labels[0], expected)
