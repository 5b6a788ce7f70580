"""Photometric interpretation of TIFF samples: palette, CMYK, Lab and YCbCr become RGB, and extra bands are kept."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from vwlda.images.pillow import convert_to_rgb
from vwlda.images.raster import Raster, UnreadableImageError
from vwlda.images.tiff_metadata import GDAL_NODATA_TAG

_COLOR_BAND_COUNTS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_PILLOW_MODES: dict[int, str] = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.CIELAB: "LAB", PHOTOMETRIC.YCBCR: "YCbCr"}
# These interpretations allow any number of extra bands. The others allow at most one.
_MULTIBAND_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)


@dataclass(frozen=True)
class TiffColorModel:
    """The tags that define the meaning of the samples of a TIFF page."""

    photometric: int
    bit_depth: int
    palette: np.ndarray | None  # uint8 (n_colors, 3)
    extra_sample_type: int | None  # the EXTRASAMPLE value of the last band; None if there are only color bands
    nodata: float | None

    @classmethod
    def from_page(cls, page: Any) -> "TiffColorModel":
        """Read the tags of a tifffile page, and raise `UnreadableImageError` if its color space is unsupported."""
        photometric = page.photometric
        if photometric == PHOTOMETRIC.YCBCR and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
            photometric = PHOTOMETRIC.RGB  # The JPEG decoder converts to RGB.
        n_bands = page.samplesperpixel
        n_extra_bands = n_bands - _COLOR_BAND_COUNTS[photometric] if photometric in _COLOR_BAND_COUNTS else -1
        if n_extra_bands < 0 or (n_extra_bands > 1 and photometric not in _MULTIBAND_PHOTOMETRICS):
            color_space = getattr(photometric, "name", photometric)
            raise UnreadableImageError(f"its {n_bands} bands ({color_space}) are not grayscale, RGB, CMYK or Lab")
        palette = None
        if photometric == PHOTOMETRIC.PALETTE:
            colormap = np.asarray(page.colormap).T
            palette = (colormap >> 8 if colormap.max() > 255 else colormap).astype(np.uint8)
        default_type = EXTRASAMPLE.UNASSALPHA if n_extra_bands == 1 else EXTRASAMPLE.UNSPECIFIED
        extra_sample_type = (page.extrasamples or [default_type])[-1] if n_extra_bands else None
        # The tag is parsed here because tifffile's `page.nodata` is 0 if the file declares no value.
        nodata_text = str(page.tags.valueof(GDAL_NODATA_TAG, "")).strip().replace(",", ".")
        nodata = float(nodata_text) if nodata_text[-1:].isdigit() else None
        return cls(photometric, page.bitspersample, palette, extra_sample_type, nodata)

    def make_raster(self, samples: np.ndarray, is_alpha_nodata: bool) -> Raster:
        """Convert the (height, width, n_bands) `samples` of a page to grayscale, RGB or multiband data, with alpha."""
        has_alpha = self.extra_sample_type in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
        is_multiband = self.photometric in _MULTIBAND_PHOTOMETRICS
        stored = samples[..., : samples.shape[2] - has_alpha if is_multiband else _COLOR_BAND_COUNTS[self.photometric]]
        colors = self._convert_colors(stored)
        is_converted = colors is not stored
        raster = Raster(
            colors,
            starts_with_rgb=self.photometric == PHOTOMETRIC.RGB,
            is_inverted=self.photometric == PHOTOMETRIC.MINISWHITE,
            # The nodata value refers to the stored samples, so a conversion replaces it with a mask.
            nodata=None if is_converted else self.nodata,
            valid_mask=(stored != self.nodata).any(axis=2) if is_converted and self.nodata is not None else None,
        )
        if not has_alpha:
            return raster
        alpha = samples[..., -1:] if colors.dtype == samples.dtype else _rescale_dtype_to_uint8(samples[..., -1:])
        if self.extra_sample_type == EXTRASAMPLE.ASSOCALPHA and not is_alpha_nodata:
            # The colors are premultiplied by alpha, so compositing over white is an addition.
            white = int(np.iinfo(alpha.dtype).max) if alpha.dtype.kind in "ui" else 1
            return replace(raster, samples=np.minimum(colors, alpha) + (white - alpha))
        is_ambiguous = not is_converted and self.extra_sample_type == EXTRASAMPLE.UNASSALPHA
        samples = np.concatenate([colors, alpha], axis=2)
        return replace(raster, samples=samples, alpha_status="perhaps" if is_ambiguous else "yes")

    def _convert_colors(self, samples: np.ndarray) -> np.ndarray:
        """Return the color bands as grayscale or RGB, or `samples` itself if they need no conversion."""
        if self.palette is not None:
            return self.palette.take(samples[..., 0], axis=0)
        if self.bit_depth in (2, 4):
            samples = samples * np.uint8(255 // (2**self.bit_depth - 1))
        mode = _PILLOW_MODES.get(self.photometric)
        return convert_to_rgb(mode, _rescale_dtype_to_uint8(samples)) if mode else samples


def _rescale_dtype_to_uint8(samples: np.ndarray) -> np.ndarray:
    """Map the full range of the dtype to uint8. A contrast stretch would change the meaning of ink, chroma or alpha."""
    if samples.dtype.kind in "ui":
        return (samples >> 8 * (samples.itemsize - 1)).astype(np.uint8, copy=False)
    return np.rint(np.nan_to_num(samples).clip(0, 1) * 255).astype(np.uint8)
