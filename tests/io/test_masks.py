"""Detection of segmentation masks during the directory scan."""

import numpy as np
import pytest
from PIL import Image

from tests.conftest import SAMPLES
from vwlda.io.datasets.image_list import find_images

PHOTO_PATHS = sorted(SAMPLES.glob("*/*_000.jpg"))


def make_mask(index, dtype="u1"):
    rows, columns = np.ogrid[:160, :192]
    return Image.fromarray((((rows - 80) ** 2 + (columns - 90) ** 2 < 500 * index) * 255).astype(dtype))


def load_photo(index):
    return Image.open(PHOTO_PATHS[index])


def write_images(root, pattern, make_image):
    """Save `make_image(index)` as `pattern.format(index)` for each photo index, and return the ids."""
    image_ids = [pattern.format(index) for index in range(len(PHOTO_PATHS))]
    for index, image_id in enumerate(image_ids):
        (root / image_id).parent.mkdir(parents=True, exist_ok=True)
        make_image(index).save(root / image_id)
    return image_ids


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "dtype"),
    [
        ("a/{}.jpg", "a/{}_masks.png", "u2"),
        ("a/{}.jpg", "a/{}.png", "u1"),
        ("a/{}.png", "a/{}_L.png", "u1"),
        ("image{}.tif", "mask{}.tif", "f4"),
        ("images/{}.jpg", "masks/{}.jpg", "u1"),
        ("images/{}.jpg", "1st_manual/{}.gif", "u1"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "u1"),
        ("test/cracked/{}.png", "ground_truth/cracked/{}_mask.png", "u1"),
    ],
)
def test_masks_are_excluded_with_a_warning(tmp_path, image_pattern, mask_pattern, dtype):
    write_images(tmp_path, mask_pattern, lambda index: make_mask(index, dtype))
    expected_ids = write_images(tmp_path, image_pattern, load_photo)
    image_list = find_images(tmp_path)
    assert [entry.id for entry in image_list.entries] == expected_ids
    assert {entry.label for entry in image_list.entries} <= {None, "a", "cracked"}
    assert image_list.warnings[0].startswith("Segmentation masks, excluded (6): ")


@pytest.mark.parametrize(
    "factories",
    [
        {"mask/{}.jpg": load_photo, "no_mask/{}.png": load_photo},
        {"a/{}.png": load_photo, "a/{}_mask.png": load_photo},
        {"photos/{}.jpg": load_photo, "drawings/drawn{}.png": make_mask},
        {"label/{}.png": make_mask, "logo/{}.png": make_mask},
        {"bottles/photo{}.jpg": load_photo, "labels/scan{}.png": make_mask},
        {"masks/{}.png": make_mask},
    ],
)
def test_images_that_only_resemble_masks_are_included(tmp_path, factories):
    image_ids = [image_id for item in factories.items() for image_id in write_images(tmp_path, *item)]
    assert [entry.id for entry in find_images(tmp_path).entries] == sorted(image_ids)
