"""The base class of the constellation and scene models, in which each part (topic) also has a Gaussian position."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from vwlda.models.math.gaussian import Gaussians, LayoutEllipse
from vwlda.models.supervised.em import EmModel
from vwlda.models.supervised.grid import PositionGrid

# Every class has a positive weight on every component. Its layout omits those below this fraction of its largest.
MIN_RELATIVE_ELLIPSE_WEIGHT = 0.01


def build_layout_ellipses(
    class_index: int, component_type: str, weights: np.ndarray, gaussians: Gaussians
) -> list[LayoutEllipse]:
    """Return the ellipses of one class's parts or objects, in order of decreasing `weights`."""
    means, covariances = gaussians
    return [
        LayoutEllipse(class_index, component_type, index, float(weights[index]), means[index], covariances[index])
        for index in np.argsort(-weights, kind="stable").tolist()
        if weights[index] >= MIN_RELATIVE_ELLIPSE_WEIGHT * weights.max()
    ]


@dataclass(frozen=True)
class SpatialModel(EmModel):
    """A supervised model of words and positions. Coordinates are relative to the image, which is the unit square."""

    needs_positions: ClassVar[bool] = True

    part_means: np.ndarray  # mu_p (M, 2)
    part_covariances: np.ndarray  # Sigma_p (M, 2, 2)
    grid: np.ndarray  # (2,): the resolution and margin of `cell_grid`

    STORED_KEYS: ClassVar = {"part_means": "part_means", "part_covariances": "part_covariances", "grid": "grid"}

    @property
    def cell_grid(self) -> PositionGrid:
        return PositionGrid(*self.grid.tolist())

    @property
    def part_gaussians(self) -> Gaussians:
        return Gaussians(self.part_means, self.part_covariances)

    def get_part_distributions(self) -> list[np.ndarray]:
        """Return each part's distributions over words and over cells, so that parts also differ by position."""
        cell_weights = self.cell_part_given_class.sum(0).T
        return [self.word_given_part, cell_weights / cell_weights.sum(1, keepdims=True)]

    def validate_arrays(self) -> None:
        if self.grid.shape != (2,) or self.grid.dtype.kind != "i" or self.grid[0] < 2 or self.grid[1] < 0:
            raise ValueError("grid does not hold two integers: a resolution of at least 2 and a non-negative margin")
        super().validate_arrays()
        self.part_gaussians.validate_arrays("part", self.n_parts)
