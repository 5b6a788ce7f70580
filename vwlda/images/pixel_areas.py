"""The physical size and area of a pixel, which convert the pixel counts of a label map to areas of ground or tissue.

On the ground, both vary across a raster. They are measured on a coarse grid of cells, whose corners are located on the
ellipsoid. A cell with the diagonals d1 and d2 has the area |d1 x d2| / 2. This holds for any projection, also at the
poles and the antimeridian.
"""

import numpy as np

from vwlda.images.raster import Georeference, ImageMetadata, PixelSize, Window

# Cells along each axis. The fine grid is used if the cells of the coarse one have longer sides than this, in meters.
_COARSE_GRID_SIZE, _FINE_GRID_SIZE, _MAX_COARSE_CELL_SIDE = 5, 65, 50_000
# A projection that distorts lengths and areas less, as UTM does within its zone, keeps its nominal pixel size. Areas
# then agree with a GIS, and the tiles of one survey have equal pixel sizes.
_MAX_NOMINAL_ERROR = 0.005


def measure_ground_pixels(
    georeference: Georeference, width: int, height: int
) -> tuple[PixelSize | None, np.ndarray | None]:
    """Return the ground size of a typical pixel, and the pixel area in each grid cell, or None if that is constant.

    The size is None if the georeference has no unit.
    """
    from vwlda.images.georeference import compute_nominal_pixel_size

    nominal_size = compute_nominal_pixel_size(georeference)
    widths, areas = _measure_cells(georeference, width, height, _COARSE_GRID_SIZE)
    cell_sides = np.array([widths * width, areas * height / np.maximum(widths, 1e-12)]) / _COARSE_GRID_SIZE
    if georeference.crs_wkt and not (cell_sides < _MAX_COARSE_CELL_SIDE).all():
        widths, areas = _measure_cells(georeference, width, height, _FINE_GRID_SIZE)
    is_measured = areas > 0
    if not is_measured.any():
        return nominal_size and PixelSize(*nominal_size, "metre"), None
    typical_width, typical_area = float(np.median(widths[is_measured])), float(np.median(areas[is_measured]))
    size = PixelSize(typical_width, typical_area / typical_width, "metre")
    if nominal_size and np.abs(areas[is_measured] / np.prod(nominal_size) - 1).max() < _MAX_NOMINAL_ERROR:
        is_nominal_width = abs(typical_width / nominal_size[0] - 1) < _MAX_NOMINAL_ERROR
        return PixelSize(*nominal_size, "metre") if is_nominal_width else size, None
    if not is_measured.all():  # A cell on the border of the projection's domain takes the nearest measured area.
        from scipy.ndimage import distance_transform_edt

        areas = areas[tuple(distance_transform_edt(~is_measured, return_distances=False, return_indices=True))]
    return size, areas


def _measure_cells(georeference: Georeference, width: int, height: int, n_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean width and area of a pixel in each of `n_cells` x `n_cells` cells, or NaN where unknown."""
    from vwlda.images.georeference import compute_geocentric_points

    columns, rows = np.meshgrid(np.linspace(0, width, n_cells + 1), np.linspace(0, height, n_cells + 1))
    points = compute_geocentric_points(georeference, columns.ravel(), rows.ravel())
    corners = np.full((*rows.shape, 3), np.nan) if points is None else points.reshape(*rows.shape, 3)
    main_diagonals, antidiagonals = corners[1:, 1:] - corners[:-1, :-1], corners[:-1, 1:] - corners[1:, :-1]
    cell_widths = np.linalg.norm(main_diagonals + antidiagonals, axis=2) / 2
    cell_areas = np.linalg.norm(np.cross(main_diagonals, antidiagonals), axis=2) / 2
    return cell_widths * n_cells / width, cell_areas * n_cells**2 / (width * height)


def get_area_unit(metadata: ImageMetadata | None) -> str | None:
    """Return "um2" or "m2", or None if the pixel size is unknown."""
    if not (metadata and metadata.pixel_size):
        return None
    return "um2" if metadata.pixel_size.unit == "micrometre" else "m2"


def compute_pixel_areas(metadata: ImageMetadata, window: Window) -> float | np.ndarray:
    """Return the (height, width) area of each pixel of `window` in the unit of `get_area_unit`, or one for all."""
    assert metadata.pixel_size
    if (areas := metadata.pixel_area_grid) is None:
        return float(metadata.pixel_size.width * metadata.pixel_size.height)
    areas = _interpolate_rows(areas.T, (np.arange(window.left, window.right) + 0.5) / metadata.width)
    return _interpolate_rows(areas.T, (np.arange(window.top, window.bottom) + 0.5) / metadata.height)


def _interpolate_rows(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate linearly between the rows of `values`, which lie at the centers of equal cells from 0 to 1."""
    coordinates = positions * len(values) - 0.5
    indices = coordinates.astype(int).clip(0, len(values) - 2)
    return values[indices] + (coordinates - indices)[:, None] * np.diff(values, axis=0)[indices]
