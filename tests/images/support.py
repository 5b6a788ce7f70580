"""Synthetic images and file encoders for the tests."""

import io

import cv2
import numpy as np
import tifffile
from PIL import Image

# The pixel scale (10 m), tiepoint and key directory of a raster in EPSG:32633 (UTM zone 33N).
GEOTIFF_TAGS = [
    (33550, "d", 3, (10.0, 10.0, 0.0)),
    (33922, "d", 6, (0, 0, 0, 500_000.0, 4_000_000.0, 0)),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)),
]


def make_smooth_noise(height, width, n_bands, seed=0, cell_size=6):
    """Return (height, width, n_bands) floats between 0 and 1, with independent bands."""
    coarse = np.random.default_rng(seed).random((n_bands, height // cell_size + 2, width // cell_size + 2))
    return np.dstack([cv2.resize(band, (width, height)) for band in coarse])


def to_uint8(samples):
    return (samples * 255).astype(np.uint8)


def make_nodata_tags(value):
    return [(42113, "s", 0, str(value))]


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def write_tiff(path, samples, **options):
    """Write `samples`, with bands on the last axis, and tag them as GDAL does."""
    if samples.ndim == 3 and not options.keys() & {"ome", "imagej"}:
        is_rgb = samples.shape[2] in (3, 4) and samples.dtype == np.uint8
        options = {"photometric": "rgb" if is_rgb else "minisblack", "planarconfig": "contig"} | options
    if not isinstance(path, io.BytesIO):
        path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, samples, **options)
    return path


def encode_tiff(samples, **options):
    return write_tiff(io.BytesIO(), samples, **options).getvalue()


def encode_with_tifffile(samples, **options):
    """Encode with tifffile's own defaults, unlike `encode_tiff`."""
    tifffile.imwrite(stream := io.BytesIO(), samples, **options)
    return stream.getvalue()


def encode_with_pillow(image, format_name, **options):
    """Encode an array or a Pillow image."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream := io.BytesIO(), format_name, **options)
    return stream.getvalue()
