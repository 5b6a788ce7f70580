from pathlib import Path

import numpy as np
import pytest

from sample_images.render import CLASSES, IMAGES_PER_CLASS, MATERIALS, render
from vwlda.images.decode import decode_image
from vwlda.io.datasets.image_list import find_images

SAMPLES = Path(__file__).parent.parent / "sample_images"


@pytest.fixture(scope="module")
def first_scenes():
    return {name: render(name, 0) for name in CLASSES}


def test_directory_contains_every_scene_within_three_megabytes():
    image_list = find_images(SAMPLES)
    expected = [(f"{name}/{name}_{index:03}.jpg", name) for name in CLASSES for index in range(IMAGES_PER_CLASS)]
    assert [(entry.id, entry.label) for entry in image_list.entries] == expected
    assert image_list.warnings == []
    assert sum((SAMPLES / entry.id).stat().st_size for entry in image_list.entries) < 3_000_000


@pytest.mark.parametrize("name", CLASSES)
def test_files_match_the_renderer(first_scenes, name):
    rgb, materials = first_scenes[name]
    stored = decode_image((SAMPLES / name / f"{name}_000.jpg").read_bytes(), None).pixels
    assert (rgb.shape, rgb.dtype, materials.shape, materials.dtype) == ((160, 192, 3), np.uint8, (160, 192), np.uint8)
    assert np.abs(stored.astype(int) - rgb).mean() < 6


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("coast", {"sky", "water", "sand"}),
        ("forest", {"foliage", "grass"}),
        ("highway", {"sky", "road"}),
        ("mountain", {"sky", "rock"}),
        ("street", {"facade", "road"}),
        ("waterfront", {"sky", "facade", "water"}),
    ],
)
def test_class_contains_its_materials(first_scenes, name, expected):
    materials = first_scenes[name][1]
    fractions = np.bincount(materials.ravel(), minlength=len(MATERIALS)) / materials.size
    assert expected <= {material for material, fraction in zip(MATERIALS, fractions, strict=True) if fraction > 0.05}


def test_mean_color_does_not_separate_the_classes():
    entries = find_images(SAMPLES).entries
    labels = np.array([entry.label for entry in entries])
    colors = np.array(
        [decode_image((SAMPLES / entry.id).read_bytes(), None).pixels.mean(axis=(0, 1)) for entry in entries]
    )
    distances = np.linalg.norm(colors[:, None] - colors, axis=2)
    np.fill_diagonal(distances, np.inf)
    assert (labels[distances.argmin(axis=1)] == labels).mean() < 0.6
