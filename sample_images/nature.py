"""Sky, ground cover, water, terrain and trees."""

from collections.abc import Callable

import cv2
import numpy as np

from sample_images.canvas import (
    COLUMNS,
    FOLIAGE,
    GRASS,
    HEIGHT,
    ROCK,
    ROWS,
    SAND,
    WATER,
    WIDTH,
    Canvas,
    mix,
    ramp,
    shaded,
)

_GREENS = ((0.22, 0.38, 0.12), (0.33, 0.46, 0.14), (0.17, 0.32, 0.16), (0.38, 0.44, 0.18))
_AUTUMN = ((0.72, 0.50, 0.12), (0.62, 0.27, 0.10), (0.60, 0.55, 0.18))
_TERRAIN_STEPS = 360


def sky(canvas: Canvas) -> None:
    rng = canvas.rng
    elevation = np.abs(canvas.horizon - ROWS) / canvas.focal
    clear = mix(canvas.haze, canvas.zenith, 1 - np.exp(-4.5 * elevation))
    # Clouds lie on a ceiling, so they shrink and flatten towards the horizon.
    distance = rng.uniform(0.9, 1.8) / (elevation + 0.14)
    density = canvas.noise((COLUMNS - canvas.centre) / canvas.focal * distance, distance * 0.9, 6, 0.52)
    threshold = rng.uniform(-0.7, 1.1)
    cover = ramp(density, threshold, threshold + rng.uniform(0.6, 1.6)) * ramp(elevation, 0, 0.08)
    above = cv2.blur(density, (5, 5))[np.maximum(np.arange(HEIGHT) - 5, 0)]
    underside = ramp(0.6 * (above - density) + 0.3 * (density - threshold), -0.2, 1.3)
    cloud = mix(mix((1, 1, 1), canvas.haze, 0.35), mix(canvas.zenith, canvas.haze, 0.5) * 0.4 + 0.3, underside)
    canvas.rgb = mix(clear, cloud, cover)


def grass(canvas: Canvas, mask: np.ndarray) -> None:
    nearness = ramp(ROWS, canvas.horizon - 30, HEIGHT)
    blades = (1 - nearness) * 0.09 * canvas.grain(1.5, 2.5) + nearness * 0.19 * canvas.grain(1.6, 8)
    fresh = canvas.pick((0.30, 0.45, 0.15), (0.40, 0.50, 0.20), (0.24, 0.38, 0.17))
    colour = mix(fresh, (0.60, 0.54, 0.28), ramp(canvas.ground_noise(14, 4) + 2.5 * canvas.autumn, -0.8, 3))
    canvas.paint(canvas.ground & mask, shaded(colour, 1 + blades + 0.07 * canvas.ground_noise(2, 3)), canvas.z, GRASS)


def sand(canvas: Canvas, mask: np.ndarray, wetness: np.ndarray | float = 0) -> None:
    colour = canvas.pick((0.80, 0.70, 0.52), (0.72, 0.60, 0.44), (0.66, 0.62, 0.55))
    ripples = np.sin(9 * (canvas.x + 0.6 * canvas.z) + 2.5 * canvas.ground_noise(1, 2)) * ramp(canvas.footprint, 0.2, 0)
    relief = 0.05 * ripples + 0.04 * canvas.ground_noise(3, 5, 0.85) + 0.05 * canvas.grain(1.3, 1.3)
    canvas.paint(canvas.ground & mask, shaded(colour, 1 + relief - 0.3 * wetness), canvas.z, SAND)


def flood(canvas: Canvas, mask: np.ndarray) -> None:
    """Mark the water. `reflect` colours it, once all that it mirrors is drawn."""
    canvas.paint(canvas.ground & mask, np.zeros(3), canvas.z, WATER)


def reflect(canvas: Canvas, roughness: float, foam: np.ndarray | float = 0) -> None:
    water = canvas.material == WATER
    # Waves are drawn less foreshortened than flat ground, since they stand up from it.
    below = np.abs(ROWS - canvas.horizon) + 14
    waves = canvas.noise((COLUMNS - canvas.centre) / below * 3, 21 * np.log(below), 3, 0.8)
    bank = canvas.ground & ~water & (canvas.depth > 0.9 * canvas.z)
    shore = np.maximum.accumulate(np.where(bank, ROWS, canvas.horizon), axis=0)
    rows = np.minimum(2 * shore - ROWS + waves * roughness * below * 0.25, shore - 1).astype(np.float32)
    columns = (COLUMNS + waves * (1 + 4 * roughness)).astype(np.float32)
    scenery = np.where(water[..., None], canvas.haze, canvas.rgb).astype(np.float32)
    mirrored = cv2.blur(cv2.remap(scenery, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT), (5, 1))
    body = canvas.pick((0.05, 0.22, 0.34), (0.07, 0.33, 0.36), (0.13, 0.22, 0.22)) * canvas.light
    gloss = 0.72 - 0.3 * roughness - 0.5 * below / canvas.focal + waves * (0.05 + 0.11 * roughness)
    colour = mix(mix(body, mirrored, gloss.clip(0.03, 0.95)), 0.9 * canvas.light, foam)
    canvas.rgb[water] = colour[water]


def terrain(
    canvas: Canvas,
    near: float,
    far: float,
    peak: float,
    tree_line: float,
    snow_line: float = 9,
    outline: Callable[[np.ndarray], np.ndarray] = np.ones_like,
) -> None:
    """Hills or mountains. The two lines are shares of `peak`; `outline` scales heights across the picture."""
    across, z = np.meshgrid(np.arange(WIDTH), np.geomspace(near, far, _TERRAIN_STEPS))
    x = (across - canvas.centre) * z / canvas.focal
    size = (far - near) * canvas.rng.uniform(0.35, 0.5)
    relief = canvas.noise(x / size, z / size, 7, 0.47, ridged=True)
    rise = ramp(z, near, near + 0.65 * (far - near)) * outline(across / WIDTH)
    height = peak * (rise * np.maximum(0.75 + 0.24 * relief, 0.15) - 0.02)
    slope = np.gradient(height, axis=1) * canvas.focal / z
    facing = np.gradient(height, axis=0) / np.gradient(z, axis=0)
    sunlight = (0.6 - 0.9 * canvas.sun * slope + 0.15 * facing) / np.sqrt(1 + slope**2 + facing**2)

    # Each pixel shows the nearest step of its column that reaches up to its row.
    skyline = np.minimum.accumulate(canvas.project(x, height, z)[1], axis=0)
    steps = np.stack([np.searchsorted(-column, -np.arange(HEIGHT)) for column in skyline.T], axis=1)
    seen = np.minimum(steps, _TERRAIN_STEPS - 1), COLUMNS.astype(int)
    level = height[seen] / peak
    patches = canvas.noise(COLUMNS / 30, ROWS / 12, 4, 0.7)

    crags = canvas.noise((COLUMNS + 0.5 * ROWS) / 7, ROWS / 12, 3, 0.8, ridged=True)
    rock = shaded(canvas.pick((0.48, 0.45, 0.42), (0.55, 0.44, 0.34), (0.40, 0.41, 0.44)), 1 - 0.13 * crags)
    rock = mix(rock, (0.95, 0.96, 1), ramp(level + 0.05 * patches + 0.04 * crags, snow_line, snow_line + 0.05))
    woods = shaded(_leaf_colour(canvas) * 0.85, 1 + 0.24 * canvas.grain(2.5, 2.5))
    wooded = level + 0.06 * patches < tree_line
    colour = shaded(np.where(wooded[..., None], woods, rock), 0.5 + 0.85 * sunlight[seen].clip(0, 1))
    canvas.paint((steps < _TERRAIN_STEPS) & (level > 0), colour, z[seen], np.where(wooded, FOLIAGE, ROCK))


def _leaf_colour(canvas: Canvas) -> np.ndarray:
    return mix(canvas.pick(*_GREENS), canvas.pick(*_AUTUMN), canvas.autumn * canvas.rng.uniform(0.3, 1))


def trunk(canvas: Canvas, x: float, z: float, height: float, radius: float) -> None:
    lean = canvas.rng.normal(0, 0.03)
    reach = radius * 2 + abs(lean) * height
    window = canvas.window(*canvas.project(x + np.array([-reach, reach]), np.array([0, height]), z))
    if COLUMNS[window].size == 0:
        return
    up = canvas.eye - (ROWS[window] - canvas.horizon) * z / canvas.focal
    offset = (COLUMNS[window] - canvas.centre) * z / canvas.focal - x - lean * up
    around = offset / (radius * (1 - 0.45 * up / height + 0.5 * np.exp(-3 * up.clip(0))))
    bark = 0.85 + 0.35 * canvas.sun * around + 0.16 * canvas.noise(around * 2.5, up * 2, 2)
    colour = canvas.pick((0.27, 0.21, 0.15), (0.20, 0.17, 0.14), (0.42, 0.38, 0.32))
    canvas.paint(np.abs(around) < 1, shaded(colour, bark), z, FOLIAGE, window)


def crown(canvas: Canvas, x: float, y: float, z: float, radius: float) -> None:
    """A ball of boughs, each a ball of leaves that is lit from above and from the sun's side."""
    rng = canvas.rng
    pixels = radius * canvas.focal / z
    size = int(np.clip(pixels / 16, 1, 3))
    count = int(np.clip(7 * (pixels / size) ** 2, 60, 9000))
    boughs = _on_sphere(rng, 26) * rng.uniform(0.45, 0.8, (26, 1))
    outward = _on_sphere(rng, count)
    leaves = boughs[rng.integers(len(boughs), size=count)] + outward * rng.normal(0.26, 0.06, (count, 1))
    sun = np.array([0.5 * canvas.sun, 0.85, 0])
    brightness = (0.85 + 0.35 * outward @ sun + 0.35 * leaves @ sun) * rng.uniform(0.6, 1.35, count)
    order = np.argsort(leaves[:, 2])
    columns, rows = canvas.project(x + radius * leaves[order, 0], y + radius * leaves[order, 1], z)
    canvas.dab(columns, rows, shaded(_leaf_colour(canvas), brightness[order]), z, size)


def _on_sphere(rng: np.random.Generator, count: int) -> np.ndarray:
    points = rng.standard_normal((count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def broadleaf(canvas: Canvas, x: float, z: float, height: float) -> None:
    canvas.shadow(x - 0.15 * canvas.sun * height, z, 0.4 * height)
    trunk(canvas, x, z, 0.6 * height, 0.025 * height)
    crown(canvas, x, 0.6 * height, z, 0.42 * height)


def conifer(canvas: Canvas, x: float, z: float, height: float) -> None:
    rng = canvas.rng
    canvas.shadow(x, z, 0.25 * height)
    trunk(canvas, x, z, 0.5 * height, 0.014 * height)
    count = int(np.clip(0.6 * (height * canvas.focal / z) ** 2, 60, 14000))
    branch = rng.integers(110, size=count)
    down, angle = np.sqrt(rng.uniform(0, 1, 110))[branch], rng.uniform(0, 2 * np.pi, 110)[branch]
    out = np.sqrt(rng.uniform(0, 1, count))
    across = 0.22 * down * out * np.cos(angle) + rng.normal(0, 0.006, count)
    up = 1 - 0.8 * down - 0.09 * down * out + rng.normal(0, 0.007, count)
    brightness = (0.35 + 0.8 * out**2 + 2 * canvas.sun * across) * rng.uniform(0.7, 1.3, count)
    order = np.argsort(out * np.sin(angle))
    columns, rows = canvas.project(x + height * across[order], height * up[order], z)
    canvas.dab(columns, rows, shaded(canvas.pick((0.14, 0.28, 0.15), (0.21, 0.33, 0.14)), brightness[order]), z)


def boulder(canvas: Canvas, x: float, z: float, radius: float) -> None:
    window = canvas.window(*canvas.project(x + 1.4 * radius * np.array([-1, 1]), np.array([-0.3, 1]) * radius, z))
    if COLUMNS[window].size == 0:
        return
    column, row = canvas.project(x, 0, z)
    scale = radius * canvas.focal / z
    across, up = (COLUMNS[window] - column) / scale, (row - ROWS[window]) / scale
    crags = canvas.noise(across * 1.5 + up, up * 2, 4, 0.65, ridged=True)
    inside = np.hypot(across, np.where(up > 0, 1.5, 6) * up) + 0.09 * crags < 1
    brightness = 0.6 + 0.7 * up + 0.25 * canvas.sun * across - 0.13 * crags
    canvas.paint(
        inside, shaded(canvas.pick((0.44, 0.41, 0.38), (0.46, 0.38, 0.3)), brightness), z - radius, ROCK, window
    )
