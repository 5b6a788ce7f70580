"""The unknown value of class maps: its detection among windows, and its encoding beside any number of classes."""

import io

import numpy as np
import pytest
from PIL import Image

from vwlda.classifier.open_set import UnknownDetector
from vwlda.segmentation.blocks import MapBlock
from vwlda.segmentation.legend import LabelSet
from vwlda.segmentation.rendering.map_files import MapOutputSpec
from vwlda.segmentation.tiled.unknown_areas import detect_unknown_windows


def test_boundary_is_known_and_wide_area_is_unknown():
    scores = np.full((12, 40), -3, np.float32)
    scores[:, 6:10] = 50  # the windows across one boundary
    scores[:, 24:] = 1
    is_unknown = detect_unknown_windows(scores, 4)
    assert not is_unknown[:, :24].any()
    assert is_unknown[:, 26:].all()


@pytest.mark.parametrize(
    ("score", "scale", "expected"),
    [(-0.1, 1, False), (0.1, 1, True), (np.nan, 1, False), (0.1, 2, True), (1, 4, False), (2, 4, True)],
)
def test_uniform_area_is_unknown_above_the_threshold_of_its_scale(score, scale, expected):
    scores = np.full((7, 9), score, np.float32)
    scores[:, :2] = np.nan
    assert (detect_unknown_windows(scores, 4, scale) == expected).all()


@pytest.mark.parametrize(("is_upsampled", "expected"), [(False, [False, True, True]), (True, [False, True, False])])
def test_windows_tolerate_small_shifts_and_the_blur_of_upsampling(is_upsampled, expected):
    """The training images had a margin of 4 and a log distance of -5, with almost no variance."""
    detector = UnknownDetector(np.eye(2), np.full(2, -5), np.array([-4, 0]), np.full(2, 0.05), np.array(2.5))
    histograms, margins = np.array([[1, 0.15], [1, 0.1], [1, 1]]), np.array([3, 1, 4])
    probabilities = np.column_stack([1 / (1 + np.exp(-margins)), 1 / (1 + np.exp(margins))])
    assert (detector.score_samples(histograms, probabilities) > 0).all()
    scores = detector.with_window_tolerance(is_upsampled).score_samples(histograms, probabilities)
    assert (scores > 0).tolist() == expected


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["a", "b"], "unknown"), (["a", "UNKNOWN"], "(unknown)"), (["(unknown)", "unknown"], "((unknown))")],
)
def test_name_of_unknown_differs_from_every_class(classes, expected):
    assert list(LabelSet.from_classes(classes).names.values()) == [*classes, expected]


@pytest.mark.parametrize(("n_classes", "nodata"), [(254, 255), (255, 65535), (256, 65535), (400, 65535)])
def test_map_with_every_class_keeps_unknown_and_nodata_distinct(n_classes, nodata):
    spec = MapOutputSpec({"classes": LabelSet.from_classes(list(map(str, range(n_classes))))}, ".jpg")
    labels = np.tile(np.arange(-1, n_classes + 1, dtype=np.int16).repeat(16), (16, 1))
    block = MapBlock.from_label_array(labels)
    block = MapBlock(block.window, block.label_ids, block.local_labels, np.zeros(labels.shape, np.uint8))
    files = spec.encode_map_files(block, None)
    assert np.array_equal(
        Image.open(io.BytesIO(files[".classes.png"])), np.where(labels < 0, nodata, labels.astype(int))
    )
    overlay_row = np.asarray(Image.open(io.BytesIO(files[".jpg"])))[8]
    assert overlay_row[8].min() > 245  # Nodata is white.
    assert overlay_row[-4] == pytest.approx([20] * 3, abs=6)  # Unknown is a dark gray tint.
