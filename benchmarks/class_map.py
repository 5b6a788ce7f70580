"""Measure the pixel accuracy of a class map of a mosaic of test chips: `python -m benchmarks.class_map DIRECTORY`.

DIRECTORY contains train/CLASS/* and test/CLASS/*, all square and of about the same size. The mosaic consists of
single-class blocks of chips, and is cropped so that no window is aligned with a chip. The baseline predicts one class
for each non-overlapping window. A test class that the model lacks should be mapped as unknown.
"""

import argparse
import math
import tempfile
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

import vwlda
from benchmarks.large_image import GEOTIFF_TAGS
from vwlda.images.windows import split_into_windows

# The margins that are cropped from the top and the left of the mosaic, as fractions of a chip's side.
CROP_FRACTIONS = 0.39, 0.61
BOUNDARY_DISTANCE = 0.25  # A pixel within this many chips of another class is near a boundary.


def build_mosaic(directory: Path, classes: list[str], block_side: int, chip_side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the RGB pixels of the mosaic, and their class indices. No chip is used twice.

    `block_side` is in chips, and `chip_side` is in pixels.
    """
    blocks, chips_per_block = [], block_side**2
    for label, name in enumerate(classes):
        paths = sorted((directory / name).iterdir())
        blocks += [(label, paths[start:]) for start in range(0, len(paths) - chips_per_block + 1, chips_per_block)]
    n_rows = math.isqrt(len(blocks))
    n_columns = len(blocks) // n_rows
    labels = np.empty((n_rows * block_side * chip_side, n_columns * block_side * chip_side), np.uint8)
    pixels = np.empty((*labels.shape, 3), np.uint8)
    order = np.random.default_rng(0).permutation(len(blocks))
    for y, x in product(range(n_rows * block_side), range(n_columns * block_side)):
        label, paths = blocks[order[y // block_side * n_columns + x // block_side]]
        chip = Image.open(paths[y % block_side * block_side + x % block_side])
        slices = np.s_[y * chip_side : (y + 1) * chip_side, x * chip_side : (x + 1) * chip_side]
        pixels[slices], labels[slices] = chip.convert("RGB").resize((chip_side, chip_side)), label
    crop = tuple(slice(round(fraction * chip_side), None) for fraction in CROP_FRACTIONS)
    return pixels[crop], labels[crop]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--block", type=int, default=3, help="the side length of a block, in chips")
    parser.add_argument("--model", type=Path, help="a model that is already fitted to DIRECTORY, or to some classes")
    options = parser.parse_args()
    chip_side = Image.open(next((options.directory / "train").glob("*/*"))).width
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        if not options.model:
            vwlda.run(options.directory, temp_directory / "run")
        model_path = options.model or temp_directory / "run" / "model.npz"
        model = vwlda.load(model_path)
        unseen_classes = sorted({path.name for path in options.directory.glob("test/*/")} - set(model.classes))
        classes = model.classes + unseen_classes
        pixels, labels = build_mosaic(options.directory / "test", classes, options.block, chip_side)
        tifffile.imwrite(temp_directory / "mosaic.tif", pixels, tile=(256, 256), extratags=GEOTIFF_TAGS)
        vwlda.classify(model_path, temp_directory / "mosaic.tif", maps=temp_directory / "maps")
        class_map = tifffile.imread(temp_directory / "maps" / "mosaic.tif.classes.tif")
    unknown_label, baseline_map = len(model.classes), np.empty_like(class_map)
    windows = split_into_windows(*labels.shape[::-1], chip_side)
    chips = [pixels[window.slices] for window in windows]
    predictions = np.where(model.unknown(chips), unknown_label, model.predict_proba(chips).argmax(axis=1))
    for window, prediction in zip(windows, predictions, strict=True):
        baseline_map[window.slices] = prediction
    kernel = np.ones((2 * round(BOUNDARY_DISTANCE * chip_side) + 1,) * 2, np.uint8)
    is_known, is_near_boundary = labels < unknown_label, cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, kernel) > 0
    masks = {"Known classes": is_known, "  near a boundary": is_known & is_near_boundary, "Unseen classes": ~is_known}
    print(f"{'':18}{'correct':>9}{'unknown':>9}{'baseline: correct':>19}{'unknown':>9}")
    for name, mask in masks.items():
        if mask.any():
            expected = np.minimum(labels[mask], unknown_label)
            shares = [
                (values[mask] == label).mean()
                for values in (class_map, baseline_map)
                for label in (expected, unknown_label)
            ]
            print("{:18}{:9.1%}{:9.1%}{:19.1%}{:9.1%}".format(name, *shares))


if __name__ == "__main__":
    main()
