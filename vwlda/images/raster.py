"""The types that all format readers share: windows, image metadata, raw rasters, and the error that readers raise."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from vwlda import limits
from vwlda.errors import VwldaError


class UnreadableImageError(VwldaError):
    """An image cannot be decoded or is unsupported. The message gives only the reason; callers add the file name."""


class Window(NamedTuple):
    """A rectangle in pixels, by default those of the oriented full-resolution image."""

    left: int
    top: int
    width: int
    height: int

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that select the window from an array."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def rescale_bounds(self, source_size: tuple[int, int], target_size: tuple[int, int]) -> "Window":
        """Map the window from an image of `source_size` to a resized copy of `target_size`, both (width, height).

        The result is at least 1 x 1 pixels.
        """
        (source_width, source_height), (target_width, target_height) = source_size, target_size
        left, right = (round(x * target_width / source_width) for x in (self.left, self.right))
        top, bottom = (round(y * target_height / source_height) for y in (self.top, self.bottom))
        left, top = min(left, target_width - 1), min(top, target_height - 1)
        return Window(left, top, max(right - left, 1), max(bottom - top, 1))


class PixelSize(NamedTuple):
    """The extent of one pixel on the ground, in meters, or in a specimen, in micrometers."""

    width: float
    height: float
    unit: Literal["metre", "micrometre"]


@dataclass(frozen=True)
class Georeference:
    """An affine transform or ground control points (GCPs), and rational polynomial coefficients (RPCs), or either."""

    crs_wkt: str | None  # of `transform` or `gcps`. It is text, because threads cannot share a CRS object.
    transform: Any  # an `Affine`, or None; from the (column, row) of a pixel corner to map coordinates
    gcps: list[Any]
    rpcs: Any  # rasterio's `RPC`, or None


@dataclass(frozen=True)
class ImageMetadata:
    """The properties of an image that can be read from its header, without decoding the pixels."""

    width: int  # of the oriented full-resolution image
    height: int
    sample_format: str = ""  # equal for files with the same sample layout; empty for 8-bit grayscale or RGB
    is_large_raster: bool = False  # georeferenced, a slide, a pyramid, or too large to be read whole
    is_slide: bool = False  # a whole-slide microscope image
    pixel_size: PixelSize | None = None
    georeference: Georeference | None = field(default=None, repr=False)
    # The area of a pixel in square meters, in each cell of a regular grid over the image. None if it is constant.
    pixel_area_grid: np.ndarray | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Raster:
    """Decoded samples as the file stores them: of any dtype, and before the orientation is applied."""

    samples: np.ndarray  # (height, width) or (height, width, n_bands)
    orientation: int = 1  # EXIF orientation, 1 to 8
    n_frames: int = 1  # in the file; `samples` holds the first frame
    full_size: tuple[int, int] | None = None  # stored (width, height), if the decoder may have downscaled `samples`
    # Whether the last band is alpha. Many TIFF writers tag any fourth band as alpha, and arrays have no tags.
    alpha_status: Literal["yes", "no", "perhaps"] = "no"
    starts_with_rgb: bool = False  # the first three bands are red, green and blue
    is_inverted: bool = False  # larger samples are darker
    nodata: float | None = None  # the sample value that marks missing data
    valid_mask: np.ndarray | None = None  # bool (height, width), if the file has a mask
    band_names: tuple[str, ...] = ()  # empty, or a unique name for each band

    @classmethod
    def from_gray_or_rgb(cls, samples: np.ndarray, orientation: int, n_frames: int) -> "Raster":
        """Wrap the samples of a format that stores only grayscale or RGB, in which a second or fourth band is alpha."""
        has_alpha = samples.ndim == 3 and samples.shape[2] in (2, 4)
        return cls(samples, orientation, n_frames, alpha_status="yes" if has_alpha else "no")

    @classmethod
    def from_untagged_bands(cls, samples: np.ndarray, n_bands: int, valid_mask: np.ndarray | None = None) -> "Raster":
        """Wrap samples whose bands have no declared meaning, so that a second or fourth band may be alpha or data."""
        raster = cls(samples, starts_with_rgb=n_bands == 4, valid_mask=valid_mask)
        return replace(raster, alpha_status="perhaps") if n_bands in (2, 4) else raster

    def slice_pixels(self, rows: slice, columns: slice) -> "Raster":
        """Return a view of the samples and the mask."""
        valid_mask = None if self.valid_mask is None else self.valid_mask[rows, columns]
        return replace(self, samples=self.samples[rows, columns], valid_mask=valid_mask, full_size=None)

    def subsample_pixels(self, n_samples: int) -> "Raster":
        """Return a strided view that holds at most about `n_samples` samples, counted over all bands."""
        strided = np.s_[:: int((self.samples.size / n_samples) ** 0.5) + 1]
        return self.slice_pixels(strided, strided)


def scale_size(size: tuple[int, int], scale: float) -> tuple[int, int]:
    """Multiply both sides of `size` by `scale`, and round them to at least 1 pixel."""
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def validate_band_names(names: Sequence[str], n_bands: int) -> tuple[str, ...]:
    """Return `names` if there are several bands and each has a unique name, and () otherwise."""
    return tuple(names) if all(names) and len(set(names)) == len(names) == n_bands > 1 else ()


def require_image_size(width: int, height: int) -> None:
    """Raise `UnreadableImageError` unless the pixel count is between 1 and `limits.MAX_PIXELS`."""
    if width < 1 or height < 1:
        raise UnreadableImageError(f"it has no pixels ({width} x {height})")
    if width * height > limits.MAX_PIXELS:
        raise UnreadableImageError(
            f"{width:,} x {height:,} pixels is over the limit of {limits.MAX_PIXELS:,}; "
            "downscale it, or save it as a tiled TIFF and read it in windows"
        )


def require_band_count(n_bands: int) -> None:
    """Raise `UnreadableImageError` unless `n_bands` is between 1 and `limits.MAX_BANDS`."""
    if not 1 <= n_bands <= limits.MAX_BANDS:
        raise UnreadableImageError(f"it has {n_bands:,} bands, and the limit is {limits.MAX_BANDS:,}")
