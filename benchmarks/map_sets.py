"""Write the synthetic data sets for `benchmarks.maps`, on which no default was tuned.

python -m benchmarks.map_sets scenes OUTPUT             the rendered sample images, with their materials
python -m benchmarks.map_sets fields OUTPUT UCMERCED    mosaics of six types of land use, from UC Merced's test/
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from sample_images.render import CLASSES, IMAGES_PER_CLASS, render

FIELD_CLASSES = ("agricultural", "chaparral", "denseresidential", "forest", "harbor", "parkinglot")
N_MOSAICS, FIELDS_PER_MOSAIC, MOSAIC_SIDE = 100, 4, 256


def iter_scenes() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return (render(class_name, index) for class_name in CLASSES for index in range(IMAGES_PER_CLASS))


def iter_field_mosaics(chip_directory: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield images and masks in which each cell of a random Voronoi diagram shows a random chip."""
    rng = np.random.default_rng(0)
    paths = [sorted((chip_directory / "test" / class_name).iterdir()) for class_name in FIELD_CLASSES]
    rows, columns = np.indices((MOSAIC_SIDE, MOSAIC_SIDE))
    for _ in range(N_MOSAICS):
        classes = rng.integers(len(FIELD_CLASSES), size=FIELDS_PER_MOSAIC)
        chips = np.stack([Image.open(rng.choice(paths[index])).resize((MOSAIC_SIDE,) * 2) for index in classes])
        centers = rng.uniform(0, MOSAIC_SIDE, (FIELDS_PER_MOSAIC, 2))
        fields = np.argmin([np.hypot(rows - y, columns - x) for y, x in centers], axis=0)
        yield chips[fields, rows, columns], classes[fields]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=("scenes", "fields"))
    parser.add_argument("output", type=Path)
    parser.add_argument("chips", type=Path, nargs="?")
    options = parser.parse_args()
    for subdirectory in ("images", "masks"):
        (options.output / subdirectory).mkdir(parents=True)
    pairs = iter_scenes() if options.name == "scenes" else iter_field_mosaics(options.chips)
    for index, (pixels, mask) in enumerate(pairs):
        Image.fromarray(pixels).save(options.output / f"images/{index:03}.png")
        Image.fromarray(mask.astype(np.uint8)).save(options.output / f"masks/{index:03}.png")


if __name__ == "__main__":
    main()
