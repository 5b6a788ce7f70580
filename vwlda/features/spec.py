"""The interface between descriptors and the pipeline: their input, their output and their specification."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import cv2
import numpy as np

from vwlda.core.jit import compile_kernel
from vwlda.features.dihedral import DihedralTransform
from vwlda.images.preprocessing import PreprocessedImage
from vwlda.images.windows import DEFAULT_WINDOW_FACTOR
from vwlda.options.common import DEFAULT_CODEBOOK_SIZE
from vwlda.options.extraction import ExtractSettings

# An image with a smaller longer side, in pixels, is upscaled to it, so that it contains patches of every size.
MIN_WORKING_SIDE = 96
# An elongated image whose shorter side is between these sizes is upscaled to the second, to contain the small patches.
_MIN_UPSCALABLE_SHORT_SIDE, _TARGET_SHORT_SIDE = 4, 24
# A patch with a smaller fraction of valid pixels is dropped.
_MIN_VALID_FRACTION = 2 / 3


class LocalFeatures(NamedTuple):
    """The patches or keypoints of one image, for one descriptor."""

    positions: np.ndarray  # float32 (n, 2): the centers as (x / width, y / height)
    vectors: np.ndarray  # (n, vector_length)

    @classmethod
    def create_empty(cls, vector_length: int, dtype: str = "uint8") -> "LocalFeatures":
        return cls(np.empty((0, 2), np.float32), np.empty((0, vector_length), dtype))


@dataclass(frozen=True)
class DescriptorInput:
    """One uint8 image at working size, in the representations that the descriptors share."""

    pixels: np.ndarray  # (height, width) grayscale or (height, width, 3) RGB
    gray: np.ndarray  # (height, width): the luma or the band mean, from `PreprocessedImage.texture` if set
    bands: np.ndarray  # all bands of a multiband image, and otherwise `pixels`
    valid_mask: np.ndarray | None  # bool, at the size of the image before any upscaling
    cache: dict[str, LocalFeatures] = field(default_factory=dict)  # results that one spec computes for a later one

    @classmethod
    def from_image(cls, image: PreprocessedImage, settings: ExtractSettings) -> "DescriptorInput":
        """Upscale `image` if it is too small to contain patches, and convert it to grayscale."""
        pixels, bands, gray = image.pixels, image.bands, image.texture
        height, width = pixels.shape[:2]
        if settings.should_resample and settings.model_image_side:  # All images keep the same physical scale.
            longer_side = settings.window_side if image.is_window else settings.model_image_side
        else:  # Using the nominal window size gives all windows of an image the same scale.
            longer_side = max(width, height, settings.window_side) if image.is_window else max(width, height)
        scale = min(MIN_WORKING_SIDE, settings.max_side) / longer_side
        scale = min(scale, DEFAULT_WINDOW_FACTOR * settings.max_side / max(width, height))  # This bounds the memory.
        if not settings.is_format_1 and not image.is_window and min(width, height) >= _MIN_UPSCALABLE_SHORT_SIDE:
            scale = max(scale, min(_TARGET_SHORT_SIDE, settings.max_side / 6) / min(width, height))
        if scale > 1:
            size = round(width * scale), round(height * scale)
            upscale = partial(cv2.resize, dsize=size, interpolation=cv2.INTER_LINEAR_EXACT)
            pixels = upscale(pixels)
            gray = None if gray is None else upscale(gray)
            bands = None if bands is None else np.dstack([upscale(band) for band in np.moveaxis(bands, 2, 0)])
        if gray is None and bands is not None:
            gray = bands.mean(axis=2, dtype=np.float32).round().astype(np.uint8)
        elif gray is None:
            gray = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        return cls(pixels, gray, pixels if bands is None else bands, image.valid_mask)

    def apply_transform(self, transform: DihedralTransform) -> "DescriptorInput":
        """Transform the pixels but not `valid_mask`, which applies to positions after they are transformed back."""
        pixels, gray, bands = map(transform.transform_image, (self.pixels, self.gray, self.bands))
        return DescriptorInput(pixels, gray, bands, self.valid_mask)

    def filter_valid_features(self, features: LocalFeatures, patch_size: int) -> LocalFeatures:
        """Return the `features` whose patch has a valid center and at least `_MIN_VALID_FRACTION` valid pixels."""
        if self.valid_mask is None:
            return features
        height, width = self.valid_mask.shape
        kernel_size = max(1, round(patch_size * width / self.gray.shape[1]))
        coverage = cv2.blur(self.valid_mask * np.uint8(255), (kernel_size, kernel_size))
        is_usable = self.valid_mask & (coverage >= _MIN_VALID_FRACTION * 255)
        # A center can lie on a pixel boundary, in which case all adjacent pixels must be usable.
        corners = [(features.positions * (width, height) + shift).astype(np.intp) for shift in (-0.01, 0.01)]
        (left, top), (right, bottom) = (corner.clip(0, (width - 1, height - 1)).T for corner in corners)
        is_valid = is_usable[top, left] & is_usable[top, right] & is_usable[bottom, left] & is_usable[bottom, right]
        return LocalFeatures(features.positions[is_valid], features.vectors[is_valid])

    @cached_property
    def gradient_integral(self) -> np.ndarray:
        """The int32 (height + 1, width + 1) integral image of |gx| + |gy|, by central differences.

        gx is 0 in the first and last columns. The sums can overflow, so only their differences are meaningful.
        """
        return _compute_gradient_integral(self.gray)

    @property
    def is_blank(self) -> bool:
        """Whether the image has one uniform color, with a tolerance of 2 levels for JPEG rounding."""
        # A coarse subsample rejects most images quickly.
        arrays = self.bands[::32, ::32], self.bands, self.gray
        return all(np.abs(pixels - pixels[0, 0].astype(int)).max() <= 2 for pixels in arrays)


@compile_kernel
def _compute_gradient_integral(gray: np.ndarray) -> np.ndarray:
    height, width = gray.shape
    integral = np.zeros((height + 1, width + 1), np.int32)
    column_sums = np.zeros(width, np.int32)
    for y in range(height):
        above, row, below = gray[max(y - 1, 0)], gray[y], gray[min(y + 1, height - 1)]
        for x in range(width):
            column_sums[x] += abs(np.int32(below[x]) - np.int32(above[x]))
        interior_sums, shifted_row = column_sums[1:], row[2:]
        for x in range(width - 2):
            interior_sums[x] += abs(np.int32(shifted_row[x]) - np.int32(row[x]))
        running_sum, integral_row = 0, integral[y + 1, 1:]
        for x in range(width):
            running_sum += column_sums[x]
            integral_row[x] = running_sum
    return integral


DescriptorFunction = Callable[[Sequence[DescriptorInput]], list[LocalFeatures]]


@dataclass(frozen=True)
class DescriptorSpec:
    """One descriptor at one scale, and how to encode it. Each spec gets its own range of visual words."""

    name: str  # stored in feature and codebook files
    patch_size: int  # the patch side in pixels at working size; a typical value if it varies
    vector_length: int
    compute_features: DescriptorFunction | None  # picklable; None if the vectors are read from files
    dtype: str = "uint8"
    is_binary: bool = False  # each byte of a vector packs eight binary features
    should_whiten: bool = False  # vectors are compared on their leading principal axes, partially whitened
    dihedral_permutations: np.ndarray | None = None  # from `build_dihedral_permutations`, for invariant words
    is_mirror_sensitive: bool = False  # with `--orientation upright`, a patch and its mirror image get different words
    vocabulary_weight: float = 1.0  # relative number of visual words
    max_components: int = 128  # of the Fisher vector, to which the spec contributes in proportion
    fisher_weight: float = 1.0  # of the spec's block of the Fisher vector, at most 1
    is_global: bool = False  # the vectors describe the whole image, have a fixed order, and give no words
    max_words: int = DEFAULT_CODEBOOK_SIZE  # applies unless `--words` is given
