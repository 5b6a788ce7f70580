"""Roads, buildings and cars."""

from collections.abc import Callable

import numpy as np

from sample_images.canvas import COLUMNS, FACADE, ROAD, ROWS, Canvas, mix, ramp, shaded

LANE = 3.5
_WALLS = ((0.62, 0.34, 0.26), (0.80, 0.73, 0.60), (0.62, 0.63, 0.65), (0.85, 0.83, 0.78), (0.42, 0.50, 0.58))
_PAINTS = ((0.7, 0.1, 0.08), (0.9, 0.9, 0.9), (0.12, 0.2, 0.45), (0.15, 0.15, 0.17), (0.6, 0.62, 0.65))

Span = tuple[float, float]
# The colour at a distance along a wall and a height on it.
Pattern = Callable[[np.ndarray, np.ndarray], np.ndarray]


def road(canvas: Canvas, offset: np.ndarray, lanes: int, verge: float) -> None:
    """`offset` is each ground pixel's distance to the right of the centre line."""
    half = lanes * LANE / 2
    tracks = 0.05 * np.cos(4 * np.pi * offset / LANE) + 0.04 * canvas.noise(offset * 2, canvas.z / 25, 3)
    wear = 1 + tracks + 0.03 * canvas.ground_noise(4, 4) + 0.05 * canvas.grain(1.2, 1.2)
    colour = shaded(canvas.pick((0.30, 0.30, 0.32), (0.42, 0.41, 0.40), (0.36, 0.34, 0.32)), wear)
    from_line = np.abs((offset + half + LANE / 2) % LANE - LANE / 2)
    dashes = (canvas.z + canvas.rng.uniform(0, 7)) % 7 < 3
    painted = (from_line < 0.1) & (dashes | (np.abs(offset) > half - 1))
    colour = mix(colour, (0.9, 0.89, 0.82), 0.9 * painted)
    joints = (canvas.z % 1.5 < 0.12) | (offset % 1.5 < 0.08)
    paving = shaded((0.56, 0.54, 0.51), wear - 0.2 * joints - 0.35 * (np.abs(offset) < half + 0.65))
    colour = mix(colour, paving, np.abs(offset) > half + 0.5)
    canvas.paint(canvas.ground & (np.abs(offset) < half + verge), colour, canvas.z, ROAD)


def _box(canvas: Canvas, x: Span, y: Span, z: Span, pattern: Pattern, material: int) -> None:
    """The three faces that the camera can see."""
    window = canvas.window(*canvas.project(*np.meshgrid(x, y, z)))
    right, up = (COLUMNS[window] - canvas.centre) / canvas.focal, (canvas.horizon - ROWS[window]) / canvas.focal
    if right.size == 0:
        return

    def within(values: np.ndarray, span: Span) -> np.ndarray:
        return (values >= span[0]) & (values <= span[1])

    across, height = right * z[0], canvas.eye + up * z[0]
    front = pattern(across - x[0], height)
    canvas.paint(within(across, x) & within(height, y), 0.9 * front, z[0], material, window)

    wall = min(x, key=abs)
    depth = wall / right
    height = canvas.eye + up * depth
    side = pattern(depth - z[0], height) * (1.08 if wall * canvas.sun < 0 else 0.62)
    canvas.paint(within(depth, z) & within(height, y), side, depth, material, window)

    depth = (y[1] - canvas.eye) / up
    top = 1.1 * pattern(np.zeros((1, 1)), np.full((1, 1), y[1]))
    canvas.paint(within(depth, z) & within(right * depth, x), top, depth, material, window)


def building(canvas: Canvas, x: Span, z: Span, height: float) -> None:
    rng = canvas.rng
    wall = canvas.pick(*_WALLS)
    glass = mix((0.07, 0.09, 0.12), canvas.zenith, rng.uniform(0.05, 0.45))
    bay, storey = rng.uniform(2.2, 3.4), rng.uniform(3, 3.8)
    half_width, half_height = rng.uniform(0.2, 0.38), rng.uniform(0.22, 0.32)
    blinds = rng.uniform(0, 1, (16, 16)) ** 4

    def pattern(along: np.ndarray, up: np.ndarray) -> np.ndarray:
        column, row = np.floor(along / bay), np.floor(up / storey)
        sideways, upwards = np.abs(along / bay - column - 0.5), up / storey - row - 0.5
        shop_front = 0.1 * (row == 0)
        margin = np.maximum(sideways - half_width, np.abs(upwards) - half_height) - shop_front
        margin = np.where(up > height - 1, 1, margin)
        masonry = 1 + 0.04 * canvas.noise(along / 2, up / 4, 3) - 0.2 * (upwards > 0.44) + 0.22 * (margin < 0.05)
        panes = mix(glass, (0.75, 0.72, 0.62), 0.7 * blinds[row.astype(int) % 16, column.astype(int) % 16])
        return shaded(mix(shaded(wall, masonry), panes, margin < 0), 0.75 + 0.25 * ramp(up, 0, 14))

    _box(canvas, x, (0, height), z, pattern, FACADE)


def car(canvas: Canvas, x: float, z: float) -> None:
    """Cars count as road."""
    paint = canvas.pick(*_PAINTS)

    def body(along: np.ndarray, up: np.ndarray) -> np.ndarray:
        lamps = (np.abs(np.abs(along - 0.9) - 0.65) < 0.18) & (np.abs(up - 0.72) < 0.08)
        return mix(mix(shaded(paint, 0.5 + 0.55 * up), (0.8, 0.12, 0.08), lamps), (0.05, 0.05, 0.05), up < 0.33)

    def cabin(along: np.ndarray, up: np.ndarray) -> np.ndarray:
        return mix(paint, (0.1, 0.13, 0.17), (np.abs(along % 1.5 - 0.75) < 0.65) & (up < 1.36))

    canvas.shadow(x, z + 1, 2)
    _box(canvas, (x - 0.9, x + 0.9), (0.1, 0.95), (z, z + 4.2), body, ROAD)
    _box(canvas, (x - 0.75, x + 0.75), (0.95, 1.45), (z + 0.5, z + 3.2), cabin, ROAD)
