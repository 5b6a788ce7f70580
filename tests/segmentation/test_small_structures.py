"""Planted structures that are smaller than a superpixel must survive in the maps."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import vwlda
from benchmarks.maps import compute_segmentation_metrics, read_image
from vwlda.io.formats.model_file import ModelFile

BACKGROUND, LEAF, LESION = range(3)


def write_leaves(directory, n_lesions):
    """Write green ellipses on gray under varying light, with brown spots of 7 to 9 pixels. Return the masks."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    masks = np.zeros((12, 288, 384), np.uint8)
    for index, mask in enumerate(masks):
        cv2.ellipse(mask, (192, 144), rng.integers((135, 90), (165, 120)).tolist(), 0, 0, 360, LEAF, cv2.FILLED)
        for _ in range(n_lesions):
            cv2.circle(mask, rng.integers((105, 90), (280, 200)).tolist(), int(rng.integers(3, 5)), LESION, cv2.FILLED)
        colors = np.array([[190, 190, 185], [70, 130, 50], [140, 80, 30]]) * rng.uniform(0.85, 1.15)
        pixels = colors[mask] + rng.normal(0, 5, (*mask.shape, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{index:02}.png")
    return masks


def compute_part_maps(model_path, input_path, maps_directory):
    vwlda.infer(model_path, input_path, maps=maps_directory)
    return np.stack([read_image(path) for path in sorted(maps_directory.glob("*.parts.*"))])


def count_rare_parts(model_path):
    model_file = ModelFile.from_file(model_path)
    return model_file.model.n_parts - len(model_file.prototypes.centroids)


@pytest.fixture(scope="module")
def leaves(tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaves")
    masks = write_leaves(directory / "images", n_lesions=5)
    vwlda.fit(directory / "images", directory / "model.npz", words=100)
    return directory, masks


def test_lesions_get_rare_parts(leaves, tmp_path):
    directory, masks = leaves
    part_maps = compute_part_maps(directory / "model.npz", directory / "images", tmp_path)
    is_rare = part_maps >= 16 - count_rare_parts(directory / "model.npz")
    assert np.mean(masks == LESION) < 0.005
    assert (is_rare & (masks == LESION)).sum() / (is_rare | (masks == LESION)).sum() > 0.8
    assert compute_segmentation_metrics(zip(part_maps, masks, strict=True)).mean_iou > 0.92


def test_map_is_unchanged_under_dimmer_light_than_in_training(leaves, tmp_path):
    directory, masks = leaves
    (tmp_path / "dim").mkdir()
    for path in (directory / "images").iterdir():
        Image.fromarray((0.65 * read_image(path)).astype(np.uint8)).save(tmp_path / "dim" / path.name)
    part_maps, dim_maps = (
        compute_part_maps(directory / "model.npz", path, tmp_path / f"{path.name}-maps")
        for path in (directory / "images", tmp_path / "dim")
    )
    part_to_class = np.array([np.bincount(masks[part_maps == part], minlength=3).argmax() for part in range(16)])
    assert np.mean(part_to_class[dim_maps] == masks) > 0.98


def test_warm_start_keeps_the_rare_parts(leaves, tmp_path):
    directory, masks = leaves
    vwlda.fit(directory / "images", tmp_path / "model.npz", like=directory / "model.npz", words=120)
    old, new = (
        compute_part_maps(path / "model.npz", directory / "images", tmp_path / path.name)
        for path in (directory, tmp_path)
    )
    assert np.mean(old[masks == LESION] == new[masks == LESION]) > 0.8


def test_edges_and_lighting_give_no_rare_parts(tmp_path):
    write_leaves(tmp_path / "images", n_lesions=0)
    vwlda.fit(tmp_path / "images", tmp_path / "model.npz", words=100)
    assert count_rare_parts(tmp_path / "model.npz") == 0


@pytest.mark.parametrize(("side", "n_bands", "width", "options"), [(240, 6, 2, {}), (900, 3, 6, {"window": 384})])
def test_narrow_river_survives(tmp_path, side, n_bands, width, options):
    """A small multispectral scene is mapped at its own pixels, and a large raster in cells of three."""
    rng = np.random.default_rng(0)
    mask = (cv2.resize(rng.random((5, 5)), (side, side), interpolation=cv2.INTER_CUBIC) > 0.5).astype(np.uint8)
    columns = (side * (0.5 + 0.3 * np.sin(np.arange(side) * 4 / side))).astype(int)
    mask[np.arange(side)[:, None], columns[:, None] + np.arange(width)] = 2
    spectra = np.array([[60, 120, 50, 200, 120, 60], [170, 150, 110, 130, 180, 160], [30, 60, 150, 20, 10, 10]])
    pixels = spectra[mask, :n_bands] + rng.normal(0, 6, (side, side, n_bands))
    photometric = "rgb" if n_bands == 3 else "minisblack"
    path = tmp_path / "scene.tif"
    tifffile.imwrite(path, pixels.clip(1, 255).astype(np.uint8), photometric=photometric, planarconfig="contig")
    vwlda.run(path, tmp_path / "out", words=100, **options)
    part_map = compute_part_maps(tmp_path / "out/model.npz", path, tmp_path / "maps")[0]
    part_to_class = np.array([np.bincount(mask[part_map == part], minlength=3).argmax() for part in range(16)])
    is_river = part_to_class[part_map] == 2
    assert (is_river & (mask == 2)).sum() / (is_river | (mask == 2)).sum() > 0.75
