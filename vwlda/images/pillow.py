"""Decoding of the formats that have no dedicated reader, and conversion of Pillow images to arrays."""

import io
from importlib import import_module

import numpy as np
from PIL import Image, ImageFile

from vwlda.images.orientation import ORIENTATION_TAG, parse_exif_orientation
from vwlda.images.raster import Raster, UnreadableImageError, require_image_size

# The module and class of each plugin. Unlike `Image.open`, instantiating the class imports no other plugin, and does
# not depend on Pillow's process-wide pixel limit.
_PILLOW_PLUGINS = {
    "GIF": ("PIL.GifImagePlugin", "GifImageFile"),
    "WebP": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "BMP": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "PNM": ("PIL.PpmImagePlugin", "PpmImageFile"),
    "AVIF": ("PIL.AvifImagePlugin", "AvifImageFile"),
    "HEIC": ("pillow_heif.as_plugin", "HeifImageFile"),
    "JPEG 2000": ("PIL.Jpeg2KImagePlugin", "Jpeg2KImageFile"),
}
_DIRECTLY_READABLE_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def _open_pillow_image(data: bytes, format_name: str) -> ImageFile.ImageFile:
    module_name, class_name = _PILLOW_PLUGINS[format_name]
    return getattr(import_module(module_name), class_name)(io.BytesIO(data))


def read_pillow_geometry(data: bytes, format_name: str) -> tuple[int, int, int]:
    """Return the stored width, the stored height and the EXIF orientation."""
    with _open_pillow_image(data, format_name) as image:
        return *image.size, parse_exif_orientation(image.info.get("exif") or b"")


def read_with_pillow(data: bytes, format_name: str) -> Raster:
    """Decode the first frame of a file."""
    with _open_pillow_image(data, format_name) as image:
        require_image_size(*image.size)
        if format_name == "PNM" and (samples := _read_16bit_pnm(image, data)) is not None:
            return Raster(samples)
        n_frames = getattr(image, "n_frames", 1)
        samples = convert_pillow_to_array(image)
        return Raster.from_gray_or_rgb(samples, parse_exif_orientation(image.info.get("exif") or b""), n_frames)


def convert_pillow_to_raster(image: Image.Image) -> Raster:
    """Convert the current frame of a Pillow image. The additional images of an MPO file do not count as frames."""
    require_image_size(*image.size)
    n_frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    # Load before reading the orientation: loading a TIFF applies its orientation and removes the tag.
    samples = convert_pillow_to_array(image)
    return Raster.from_gray_or_rgb(samples, image.getexif().get(ORIENTATION_TAG, 1), n_frames)


def convert_pillow_to_array(image: Image.Image) -> np.ndarray:
    """Return the samples of `image` as grayscale or RGB, with any transparency as a non-premultiplied alpha band."""
    image.load()
    if image.mode == "La":
        image = image.convert("LA")
    elif image.has_transparency_data and image.mode in ("1", "L", "P", "PA", "RGB", "RGBa"):
        image = image.convert("RGBA")
    elif image.mode not in _DIRECTLY_READABLE_MODES:
        image = image.convert("RGB")
    return np.asarray(image)


def convert_to_rgb(mode: str, samples: np.ndarray) -> np.ndarray:
    """Convert uint8 `samples` from the Pillow `mode` (such as "CMYK" or "LAB") to RGB."""
    height, width = samples.shape[:2]
    return convert_pillow_to_array(Image.frombytes(mode, (width, height), samples.tobytes()))


def _read_16bit_pnm(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Return the samples of a binary 16-bit PNM that Pillow would reduce to 8 bits in a Python loop, else None."""
    codec, _, offset, codec_arguments = image.tile[0]
    if codec != "ppm" or not isinstance(codec_arguments, tuple) or codec_arguments[-1] < 256:
        return None
    n_samples = image.height * image.width * len(image.getbands())
    if offset + 2 * n_samples > len(data):
        raise UnreadableImageError("the PNM is truncated")
    return np.frombuffer(data, ">u2", n_samples, offset).reshape(image.height, image.width, -1)
