"""Measure the time and peak memory of `run` and `infer --maps` on one tiled TIFF, and on the same pixels as JPEGs.

python benchmarks/large_image.py IMAGE DIRECTORY [MEGAPIXELS] [OPTIONS OF run ...]

The inputs are written to DIRECTORY by repeating IMAGE, which should be an aerial or microscope image of a few
megapixels.
"""

import os
import shutil
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile
from PIL import Image

# The side lengths, in pixels, of a TIFF tile and of a separate JPEG file.
TILE_SIDE, WINDOW_SIDE = 256, 768
JPEG_QUALITY = 85
# The GeoTIFF tags ModelPixelScale and ModelTiepoint.
GEOTIFF_TAGS = [(33550, "d", 3, (0.5, 0.5, 0)), (33922, "d", 6, (0, 0, 0, 500_000, 4_000_000, 0))]


def write_inputs(pixels: np.ndarray, directory: Path, windows_per_side: int) -> None:
    """Repeat `pixels` over a square raster, and write it to `directory` as raster.tif and as files/*.jpg."""

    def crop_periodic(top: int, left: int, side: int) -> np.ndarray:
        rows, columns = np.arange(top, top + side) % len(pixels), np.arange(left, left + side) % pixels.shape[1]
        return pixels[rows[:, None], columns]

    side = windows_per_side * WINDOW_SIDE
    (directory / "files").mkdir(parents=True)
    for top, left in product(range(0, side, WINDOW_SIDE), repeat=2):
        jpeg = simplejpeg.encode_jpeg(crop_periodic(top, left, WINDOW_SIDE), JPEG_QUALITY, colorsubsampling="420")
        (directory / "files" / f"{top}-{left}.jpg").write_bytes(jpeg)
    tifffile.imwrite(
        directory / "raster.tif",
        (crop_periodic(top, left, TILE_SIDE) for top, left in product(range(0, side, TILE_SIDE), repeat=2)),
        shape=(side, side, 3),
        dtype=np.uint8,
        tile=(TILE_SIDE, TILE_SIDE),
        compression="jpeg",
        compressionargs={"level": JPEG_QUALITY},
        bigtiff=True,
        extratags=GEOTIFF_TAGS,
    )


def measure_pipeline(images: Path, output: Path, run_options: tuple[str, ...]) -> str:
    """Run both commands, delete their outputs, and format their total wall time, CPU time and peak memory."""
    shutil.rmtree(output, ignore_errors=True)
    maps = output.with_name("maps")
    run_arguments = ["run", images, "-o", output, *run_options]
    infer_arguments = ["infer", output / "model.npz", output / "words.parquet", "--maps", maps]
    start, usages = time.perf_counter(), []
    for arguments in (run_arguments, infer_arguments):
        process = subprocess.Popen([sys.executable, "-m", "vwlda", *map(str, arguments)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{arguments[0]} failed on {images}")
        usages.append(usage)
    seconds = time.perf_counter() - start
    shutil.rmtree(output)
    shutil.rmtree(maps)
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    gigabytes = max(usage.ru_maxrss for usage in usages) / (1e9 if sys.platform == "darwin" else 1e6)
    return f"{seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {gigabytes:.2f} GB"


def main(image: str, directory: str, megapixels: str = "400", *run_options: str) -> None:
    inputs = Path(directory) / megapixels
    if not (inputs / "raster.tif").exists():
        windows_per_side = round(float(megapixels) ** 0.5 * 1000 / WINDOW_SIDE)
        write_inputs(np.asarray(Image.open(image).convert("RGB")), inputs, windows_per_side)
    for name in ("raster.tif", "files"):
        print(f"{megapixels} megapixels, {name}: {measure_pipeline(inputs / name, inputs / 'out', run_options)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
