"""From the part probabilities of superpixels to one label per pixel, in two steps.

1. Each cell of a *label grid* averages the probabilities of the nearby superpixels of similar color (see `bilateral`).
   That is its prior. Its own color and words (see `cell_model`) turn the prior into a posterior.
2. At full resolution, a pixel on a boundary chooses among the labels of the four cells around it, again by position
   and color. This is joint bilateral upsampling (Kopf et al., 2007).
"""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from vwlda.core.jit import compile_kernel
from vwlda.core.linalg import compute_clipped_exp
from vwlda.core.parallel import split_range
from vwlda.segmentation.bilateral import interpolate_probabilities
from vwlda.segmentation.cell_model import CellLikelihood
from vwlda.segmentation.segmented_image import SegmentedImage
from vwlda.segmentation.superpixels import SUPERPIXEL_GRID_SIZE, convert_to_lab

# The longer side of the label grid has one cell per PIXELS_PER_CELL pixels, within these bounds.
MIN_LABEL_GRID_SIZE, MAX_LABEL_GRID_SIZE = 96, 128
PIXELS_PER_CELL = 3
# A single pixel of a multiband image can identify a material, so one of up to this side has a cell per pixel.
MAX_MULTIBAND_GRID_SIZE = 384
LABEL_MAP_BLUR_SIGMA = 0.7  # cells. The blur keeps color noise from speckling the map.
NODATA_LABEL = 255  # the local label of a nodata pixel
# Added to squared color distances, in 8-bit levels, so that much smaller differences have no effect.
_COLOR_DISTANCE_EPSILON = 300.0


def choose_label_grid_size(side: int, n_bands: int) -> int:
    """Return the number of cells along the longer `side`, in pixels, of an image or a window."""
    if n_bands not in (1, 3) and side <= MAX_MULTIBAND_GRID_SIZE:
        return side
    return min(max(side // PIXELS_PER_CELL, MIN_LABEL_GRID_SIZE), MAX_LABEL_GRID_SIZE)


@dataclass(frozen=True)
class ImageSegmentation:
    """The part probabilities of the nonempty superpixels of one image, and the evidence that refines them."""

    positions: np.ndarray  # float32 (n_superpixels, 2): x and y, from 0 to SUPERPIXEL_GRID_SIZE
    colors: np.ndarray  # float32 (n_superpixels, n_channels), multiplied by `contrast_gain`
    parts: np.ndarray  # int32: the candidate parts, by decreasing area
    probabilities: np.ndarray  # float32 (n_superpixels, len(parts))
    token_superpixels: np.ndarray  # (n_tokens,): the superpixel that contains each token
    contrast_gain: float | None  # None if the superpixels were computed without a thumbnail
    likelihood: CellLikelihood | None

    @classmethod
    def from_probabilities(
        cls, image: SegmentedImage, probabilities: np.ndarray, parts: np.ndarray, likelihood: CellLikelihood | None
    ) -> Self:
        """Reduce (N_SUPERPIXELS, n_parts) `probabilities` to the nonempty superpixels and the candidate `parts`."""
        superpixels = image.superpixels
        is_valid = superpixels.areas > 0
        token_superpixels = np.maximum(np.cumsum(is_valid) - 1, 0)[image.token_superpixels]
        positions, colors = superpixels.positions[is_valid], superpixels.colors[is_valid]
        gain = None if superpixels.is_regular_grid else image.contrast_gain
        return cls(positions, colors, parts, probabilities[is_valid][:, parts], token_superpixels, gain, likelihood)


@dataclass(frozen=True)
class LabelMap:
    """Part probabilities and labels on the label grid."""

    parts: np.ndarray  # the part index of each local label
    probabilities: np.ndarray  # float32 (n_rows, n_columns, len(parts)), summing to about 1 in each cell
    local_labels: np.ndarray  # uint8 (n_rows, n_columns): indices into `parts`
    guide_image: np.ndarray  # uint8 (n_rows, n_columns, n_bands): the image, resized to the grid

    @classmethod
    def from_segmentation(
        cls,
        segmentation: ImageSegmentation,
        size: tuple[int, int],
        pixels: np.ndarray | None,
        n_cells: int | None = None,
    ) -> Self:
        """Interpolate `segmentation` onto the label grid of an image whose (width, height) is `size`.

        `pixels` is the gray, RGB or multiband image at any size and aspect ratio. Without it, only positions are
        used. `n_cells` overrides the length of the longer side of the grid.
        """
        n_cells = n_cells or choose_label_grid_size(max(size), 1 if pixels is None else np.atleast_3d(pixels).shape[2])
        n_columns, n_rows = (max(1, min(length, round(length * n_cells / max(size)))) for length in size)
        guide, colors = np.zeros((n_rows, n_columns, 1), np.uint8), None
        if pixels is not None:
            guide, colors = _resize_guide(pixels, n_columns, n_rows), segmentation.colors
            if segmentation.contrast_gain is None:
                # The superpixels are squares without colors, so their colors are read from the image.
                x, y = segmentation.positions.astype(int).T
                colors = convert_to_lab(_resize_guide(guide, SUPERPIXEL_GRID_SIZE, SUPERPIXEL_GRID_SIZE))[y, x]
        x, y = ((np.arange(length) + 0.5) * (SUPERPIXEL_GRID_SIZE / length) for length in (n_columns, n_rows))
        gain, positions = segmentation.contrast_gain or 1, segmentation.positions
        priors = interpolate_probabilities((x, y), guide, gain, positions, colors, segmentation.probabilities)
        log_likelihoods = None
        if segmentation.likelihood:
            cell_size = SUPERPIXEL_GRID_SIZE / np.array([n_columns, n_rows])
            log_likelihoods = segmentation.likelihood.compute_on_grid(np.zeros(2), cell_size, guide, pixels is not None)
        return cls.from_priors(segmentation.parts, priors, log_likelihoods, guide, LABEL_MAP_BLUR_SIGMA)

    @classmethod
    def from_priors(
        cls,
        parts: np.ndarray,
        priors: np.ndarray,
        log_likelihoods: np.ndarray | None,
        guide: np.ndarray,
        blur_sigma: float,
    ) -> Self:
        """Apply Bayes' rule in each cell, and blur the posteriors. Both arrays are (n_rows, n_columns, len(parts)).

        `blur_sigma` is in cells. A cell whose priors are all zero keeps them.
        """
        posteriors = priors if log_likelihoods is None else compute_posteriors(priors, log_likelihoods)
        kernel_size = (2 * compute_blur_radius(blur_sigma) + 1,) * 2
        posteriors = cv2.GaussianBlur(posteriors, kernel_size, blur_sigma).reshape(priors.shape)
        return cls(parts, posteriors, posteriors.argmax(axis=2).astype(np.uint8), guide)

    def upsample_labels(
        self, width: int, height: int, pixels: np.ndarray | None = None, valid_mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Return uint8 (height, width) indices into `parts`, with NODATA_LABEL where `valid_mask` is false.

        `valid_mask` may have any size. Boundaries follow the edges of `pixels` if it has the size of the output.
        """
        guide = np.require(self.guide_image, requirements=["C", "W"])
        bands = guide[:0] if pixels is None else np.require(np.atleast_3d(pixels), requirements=["C", "W"])
        bands = bands if bands.shape == (height, width, guide.shape[2]) else guide[:0]
        labels = upsample_joint_bilateral(self.probabilities, self.local_labels, guide, bands, width, height)
        if valid_mask is not None:
            mask = cv2.resize(valid_mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
            labels[mask == 0] = NODATA_LABEL
        return labels


def compute_blur_radius(blur_sigma: float) -> int:
    return math.ceil(3 * blur_sigma)


def compute_posteriors(priors: np.ndarray, log_likelihoods: np.ndarray) -> np.ndarray:
    """Return the product of `priors` and the likelihoods, normalized along the last axis unless it is all zero."""
    log_likelihoods = log_likelihoods.reshape(-1, priors.shape[-1])
    products = compute_clipped_exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True)).reshape(priors.shape)
    products *= priors
    products /= np.maximum(products @ np.ones((priors.shape[-1], 1), np.float32), np.float32(1e-30))
    return products


def _resize_guide(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize to (height, width, n_bands): bilinearly to twice that size, and then by averaging.

    OpenCV's area interpolation is fast only for integer factors, and takes at most four bands at a time.
    """
    pixels = np.atleast_3d(pixels)
    doubled = (cv2.resize(pixels[..., bands], (2 * width, 2 * height)) for bands in split_range(pixels.shape[2], 4))
    return np.dstack([cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA) for image in doubled])


@compile_kernel
def upsample_joint_bilateral(
    votes: np.ndarray, labels: np.ndarray, guide: np.ndarray, pixels: np.ndarray, width: int, height: int
) -> np.ndarray:
    """Return uint8 (height, width): of the labels of a pixel's four nearest cells, that with most interpolated votes.

    `votes` (n_rows, n_columns, n_labels), `labels` and `guide` are on the grid. The weights are bilinear. Unless
    `pixels` (height, width, n_bands) is empty, each is divided by the squared color distance from pixel to cell.
    """
    n_rows, n_columns = labels.shape
    upsampled, weights = np.empty((height, width), np.uint8), np.empty((2, 2))
    for y in range(height):
        grid_y = min(max((y + 0.5) * n_rows / height - 0.5, 0), n_rows - 1)
        ys = np.uint64(grid_y), np.uint64(min(grid_y + 1, n_rows - 1))
        for x in range(width):
            grid_x = min(max((x + 0.5) * (n_columns / width) - 0.5, 0), n_columns - 1)
            xs = np.uint64(grid_x), np.uint64(min(grid_x + 1, n_columns - 1))
            candidates = labels[ys[0], xs[0]], labels[ys[0], xs[1]], labels[ys[1], xs[0]], labels[ys[1], xs[1]]
            best_label, best_score = candidates[0], -1.0
            if candidates[1] != best_label or candidates[2] != best_label or candidates[3] != best_label:
                for i in range(2):
                    for j in range(2):
                        squared_distance = _COLOR_DISTANCE_EPSILON
                        for band in range(pixels.shape[2] if len(pixels) else 0):
                            squared_distance += (float(pixels[y, x, band]) - float(guide[ys[i], xs[j], band])) ** 2
                        weights[i, j] = abs((1 - i - grid_y + ys[0]) * (1 - j - grid_x + xs[0])) / squared_distance
                for label in candidates:
                    score = 0.0
                    for i in range(2):
                        for j in range(2):
                            score += weights[i, j] * votes[ys[i], xs[j], label]
                    if score > best_score:
                        best_label, best_score = label, score
            upsampled[y, x] = best_label
    return upsampled
