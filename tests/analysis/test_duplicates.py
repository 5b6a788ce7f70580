"""Near-duplicate detection on transformed copies of the sample images."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.analysis.support import (
    NEAR_DUPLICATE_TRANSFORMS,
    SAMPLE_IMAGES_DIRECTORY,
    is_same_partition,
    make_thumbnails,
)
from vwlda.analysis.duplicates import find_near_duplicates
from vwlda.core.parallel import open_thread_pool


@pytest.fixture(scope="module")
def images():
    return [Image.open(path).convert("RGB") for path in sorted(SAMPLE_IMAGES_DIRECTORY.glob("*/*.jpg"))[::2]]


def make_bursts(images, burst_length):
    """Return `burst_length` slightly shifted crops of each of `images`."""
    rng = np.random.default_rng(0)
    return [
        image.crop((x, y, x + 184, y + 152))
        for image in images
        for x, y in rng.integers(0, 8, (burst_length, 2)).tolist()
    ]


@pytest.mark.parametrize("transform_name", NEAR_DUPLICATE_TRANSFORMS)
def test_transformed_images_match_only_their_originals(images, transform_name):
    original_indices = range(0, len(images), 9)
    duplicates = [NEAR_DUPLICATE_TRANSFORMS[transform_name](images[index]) for index in original_indices]
    representatives = find_near_duplicates(make_thumbnails([*images, *duplicates]))
    assert representatives.tolist() == [*range(len(images)), *original_indices]


@pytest.mark.parametrize(("n_bursts", "burst_length"), [(1, 2), (2, 1), (2, 2), (16, 4), (4, 25), (2, 60)])
def test_burst_forms_one_cluster(n_bursts, burst_length):
    streets = [Image.open(path) for path in sorted(SAMPLE_IMAGES_DIRECTORY.glob("street/*.jpg"))[:n_bursts]]
    representatives = find_near_duplicates(make_thumbnails(make_bursts(streets, burst_length)))
    assert representatives.tolist() == np.repeat(burst_length * np.arange(n_bursts), burst_length).tolist()


def test_ratio_test_rejects_images_with_a_common_background(images):
    composites = [images[-1].copy() for _ in range(60)]
    for composite, foreground in zip(composites, images, strict=False):
        composite.paste(foreground.resize((56, 48)), (70, 60))
    duplicate = NEAR_DUPLICATE_TRANSFORMS["halved"](composites[7])
    assert find_near_duplicates(make_thumbnails([*composites, duplicate])).tolist() == [*range(60), 7]


@pytest.mark.parametrize(("n_copies", "n_others"), [(60, 20), (150, 5)])
def test_copies_that_dominate_the_collection_form_one_set(images, n_copies, n_others):
    transforms = [NEAR_DUPLICATE_TRANSFORMS[name] for name in ("recompressed", "halved", "cropped", "mirrored")]
    copies = [
        transforms[index % 4](images[-1]).point(lambda level, index=index: level * (0.8 + index / 750))
        for index in range(n_copies)
    ]
    representatives = find_near_duplicates(make_thumbnails([*copies, *images[:n_others]]))
    assert representatives.tolist() == [0] * n_copies + list(range(n_copies, n_copies + n_others))


@pytest.mark.parametrize(("n_cameras", "object_side"), [(1, 44), (4, 44), (4, 20)])
def test_frames_of_a_fixed_camera_are_duplicates_only_if_empty(images, n_cameras, object_side):
    rng, frames, expected = np.random.default_rng(0), [], []
    for background in images[-n_cameras:]:
        first_index = len(frames)
        for index in range(12):
            pixels = np.asarray(background) * rng.uniform(0.85, 1.1) + rng.normal(0, 3, (160, 192, 3))
            if index % 2:
                left, top = 10 * index, 100 - 8 * index
                region = pixels[top : top + object_side, left : left + object_side]
                region[:] = region.mean() + (-50 if region.mean() > 100 else 50)
            expected.append(len(frames) if index % 2 else first_index)
            frames.append(pixels.clip(0, 255).astype(np.uint8))
    assert find_near_duplicates(make_thumbnails(frames)).tolist() == expected


def test_gradual_change_does_not_chain_into_one_set(images):
    frames = np.repeat(np.asarray(images[-1])[None], 50, axis=0).astype(float)
    frames[:, 60:90, 80:110] = np.linspace(20, 220, 50)[:, None, None, None]
    representatives = find_near_duplicates(make_thumbnails(frames.astype(np.uint8)))
    assert 3 <= len(set(representatives)) <= 20
    assert max(np.ptp(np.flatnonzero(representatives == index)) for index in set(representatives)) < 25


def test_plain_background_is_not_removed_as_padding(images):
    y, x = np.indices((160, 192))
    frames = []
    for left, top in [(0, 0), (100, 70)]:
        texture = np.roll(np.asarray(images[-1].convert("L")), (top, left), (0, 1))
        frames.append(np.where(np.hypot(x - left - 45, y - top - 45) < 35, texture, 255).astype(np.uint8))
    assert find_near_duplicates(make_thumbnails(frames)).tolist() == [0, 1]


def test_clusters_are_independent_of_order_and_thread_count(images):
    thumbnails = make_thumbnails(make_bursts(images[:50], 3))
    permutation = np.random.default_rng(1).permutation(len(thumbnails))
    with open_thread_pool(2) as executor:
        representatives = find_near_duplicates([thumbnails[index] for index in permutation], executor)
    assert is_same_partition(representatives, find_near_duplicates(thumbnails)[permutation])


def test_constant_images_are_duplicates_only_if_equal():
    thumbnails = [np.full((64, 64, n_bands), value, np.uint8) for value, n_bands in [(0, 1), (255, 3), (0, 1), (90, 5)]]
    assert find_near_duplicates(thumbnails).tolist() == [0, 1, 0, 3]
    assert find_near_duplicates(thumbnails[:1]).tolist() == [0]
    assert find_near_duplicates([]).tolist() == []


def test_object_that_differs_only_in_color_makes_a_frame_distinct(images):
    rng, frames = np.random.default_rng(0), []
    for index in range(6):
        planes = np.array(images[-1].convert("YCbCr"))
        if index % 2:
            planes[70:100, 25 * index : 25 * index + 30, 2] += 50
        pixels = np.asarray(Image.frombytes("YCbCr", images[-1].size, planes.tobytes()).convert("RGB")) + rng.normal(
            0, 3, planes.shape
        )
        frames.append(pixels.clip(0, 255).astype(np.uint8))
    assert find_near_duplicates(make_thumbnails(frames)).tolist() == [0, 1, 0, 3, 0, 5]


@pytest.mark.parametrize("border_width", [3, 5, 7])
def test_copies_with_a_narrow_border_match_their_originals(images, border_width):
    copies = [ImageOps.expand(image, border_width, "black") for image in images[::9]]
    representatives = find_near_duplicates(make_thumbnails([*images, *copies]))
    assert representatives.tolist() == [*range(len(images)), *range(0, len(images), 9)]


def test_collection_of_crops_of_one_image_forms_one_set():
    rng = np.random.default_rng(0)
    image = Image.open(SAMPLE_IMAGES_DIRECTORY / "waterfront/waterfront_000.jpg").resize((384, 288))
    margins = rng.integers(0, 14, (40, 4)).tolist()
    crops = [image.crop((left, top, 384 - right, 288 - bottom)) for left, top, right, bottom in margins]
    assert find_near_duplicates(make_thumbnails(crops)).tolist() == [0] * 40
