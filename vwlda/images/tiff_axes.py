"""The axes along which the pages of a TIFF series are arranged, and the meaning of an axis that is not declared."""

import math
from typing import Any, Literal

import numpy as np

from vwlda.options.extraction import ExtractSettings

# The interpretation of an undeclared axis. "auto" means Z planes for high-bit-depth grayscale pages, and else frames.
PageRole = Literal["frames", "channels", "planes", "auto"]

_POSITION_AXIS, _TIME_AXIS, _Z_AXIS, _CHANNEL_AXIS, _FRAME_AXIS = range(5)
# In tifffile's axis codes, R, P and M are region, position and mosaic tile, S is sample and E is wavelength.
_AXES_BY_CODE = {
    **dict.fromkeys("RPM", _POSITION_AXIS),
    "T": _TIME_AXIS,
    "Z": _Z_AXIS,
    **dict.fromkeys("CSE", _CHANNEL_AXIS),
}
_UNDECLARED_CODES = "IQ"


def choose_page_role(settings: ExtractSettings) -> PageRole:
    """Return the interpretation that --bands or --plane implies. A model of an earlier format reads the first frame."""
    if settings.bands:
        return "channels"
    if settings.plane:
        return "planes"
    return "auto" if settings.reading_version >= 3 else "frames"


def resolve_page_role(page_role: PageRole, keyframe: Any) -> PageRole:
    """Return the role of the pages that share the tags of `keyframe`, which is never "auto"."""
    is_grayscale = keyframe.samplesperpixel == 1
    if page_role == "auto":  # Documents and animations have at most 8 bits.
        return "planes" if is_grayscale and keyframe.bitspersample > 8 else "frames"
    return "frames" if page_role == "channels" and not is_grayscale else page_role


def has_planes_in_samples(series: Any) -> bool:
    """Return whether the samples of a page are Z planes, time points or positions, and not bands.

    By default, tifffile writes an axis of length 3 or 4 as the samples of an RGB page, whatever axes are declared.
    """
    page = series.keyframe
    is_planar = page.axes == "SYX" and series.kind == "shaped" and series.shape[-3:] == page.shape
    return is_planar and _AXES_BY_CODE.get(series.axes[-3], _FRAME_AXIS) < _CHANNEL_AXIS


def compute_plane_indices(series: Any, page_role: PageRole) -> np.ndarray:
    """Return the plane indices of `series` with the axes (position, time, Z, channel, frame)."""
    n_axes = len(series.shape) - len(series.keyframe.shape) + has_planes_in_samples(series)
    codes, shape = series.axes[:n_axes], series.shape[:n_axes]
    axes = [_AXES_BY_CODE.get(code, _FRAME_AXIS) for code in codes]
    if undeclared_indices := [index for index, code in enumerate(codes) if code in _UNDECLARED_CODES]:
        if page_role == "channels" and _CHANNEL_AXIS not in axes:
            axes[undeclared_indices[0]] = _CHANNEL_AXIS
        elif series.kind == "imagej" or (page_role == "planes" and _Z_AXIS not in axes):
            axes[undeclared_indices[0]] = _Z_AXIS
    sizes = [math.prod(size for size, axis in zip(shape, axes, strict=True) if axis == index) for index in range(5)]
    return np.arange(math.prod(shape)).reshape(shape).transpose(np.argsort(axes, kind="stable")).reshape(sizes)


def count_frames(file: Any, series: Any, page_role: PageRole) -> int:
    """Return the number of 2-D images along undeclared axes, such as the pages of a document."""
    has_page_axis = page_role != "frames" and len(series) > 1
    if series.kind not in ("generic", "uniform") or len(series.levels) > 1 or has_page_axis:
        return compute_plane_indices(series, page_role).shape[_FRAME_AXIS]
    n_pages = len(file.pages)
    if n_pages > 1 and (file.pages[1].aspage().is_reduced or file.pages[1].aspage().is_mask):
        return 1  # The other pages are overviews or masks of the first.
    return n_pages
