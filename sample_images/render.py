"""Procedural rendering of the sample images. Run `python -m sample_images.render` from the repository root.

`render(CLASS, NNN)` returns the pixels of CLASS/CLASS_NNN.jpg and each pixel's ground-truth index into MATERIALS.

Each class has a function that draws a random scene on a `Canvas`. In world coordinates, x points right and z points
away from the camera. The order of the random draws determines the images, so it must not change.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from sample_images import nature, town
from sample_images.canvas import MATERIALS, Canvas, ramp

__all__ = ["CLASSES", "IMAGES_PER_CLASS", "MATERIALS", "render"]

SEED = 0
IMAGES_PER_CLASS = 34
JPEG_QUALITY = 90


def _create_canvas(rng: np.random.Generator, horizon: tuple[float, float], eye: tuple[float, float]) -> Canvas:
    """Return a canvas with a sky. `horizon` (a fraction of the image height) and `eye` (camera height) are ranges."""
    canvas = Canvas(rng, horizon, eye)
    nature.sky(canvas)
    return canvas


def _draw_coast(rng: np.random.Generator) -> Canvas:
    canvas = _create_canvas(rng, horizon=(0.28, 0.52), eye=(2.5, 5))
    side = canvas.side()
    waterline = canvas.eye * rng.uniform(3, 5) + side * rng.uniform(0.3, 1.6) * canvas.x.clip(-60, 60)
    offshore = canvas.z - waterline + 0.7 * canvas.ground_noise(7, 3, 0.5)
    nature.sand(canvas, offshore < 0, wetness=ramp(offshore, -3, -0.5))
    nature.flood(canvas, offshore >= 0)
    if canvas.chance(0.7):
        tip = rng.uniform(-0.2, 0.15)
        peak, tree_line = rng.uniform(25, 75), rng.uniform(-0.3, 0.9)
        nature.terrain(canvas, 200, 520, peak, tree_line, outline=lambda u: ramp(side * (u - 0.5), tip, tip + 0.45))
    if canvas.chance(0.3):
        nature.grass(canvas, offshore + 0.3 * canvas.ground_noise(0.6, 2) < -canvas.eye * rng.uniform(1.2, 2))
    for z in rng.uniform(9, 40, rng.integers(0, 7)):
        nature.boulder(canvas, canvas.x_at(rng.uniform(), z), z, rng.uniform(0.5, 1.7))
    canvas.add_haze(1500)
    breakers = np.cos(offshore * rng.uniform(0.6, 0.9) + 0.7 * canvas.ground_noise(6, 2)) - offshore / 45
    foam = ramp(breakers + 0.3 * canvas.ground_noise(1.2, 4, 0.9) + 0.1 * canvas.grain(4, 2), 0.3, 1.1)
    nature.reflect(canvas, rng.uniform(0.7, 1), foam)
    return canvas


def _draw_forest(rng: np.random.Generator) -> Canvas:
    canvas = _create_canvas(rng, horizon=(0.55, 0.72), eye=(1.6, 2.4))
    nature.grass(canvas, canvas.ground)
    amplitude, phase = rng.uniform(0.5, 2), rng.uniform(0, 6)
    trail_distance = np.abs(canvas.x - amplitude * np.sin(canvas.z / 6 + phase)) + 0.12 * canvas.ground_noise(0.8, 3)
    if canvas.chance(0.4):
        nature.sand(canvas, trail_distance < 0.9, wetness=0.7)
    elif canvas.chance(0.45):
        nature.flood(canvas, trail_distance < 1.7)
    nature.terrain(canvas, 70, 200, rng.uniform(15, 45), tree_line=9)
    conifer_probability = rng.uniform(-0.5, 1)
    for z in np.geomspace(65, rng.uniform(11, 18), rng.integers(26, 40)):
        x = canvas.x_at(rng.uniform(-0.1, 1.1), z)
        draw_tree = nature.conifer if canvas.chance(conifer_probability) else nature.broadleaf
        draw_tree(canvas, x + np.copysign(2, x), z, rng.uniform(9, 16))
    for z in rng.uniform(6, 16, rng.integers(2, 8)):
        x = canvas.x_at(rng.uniform(), z)
        nature.trunk(canvas, x + np.copysign(1.2, x), z, 16, rng.uniform(0.1, 0.26))
    for z in rng.uniform(8, 30, 9):
        nature.crown(canvas, canvas.side() * rng.uniform(2.5, z / 2), 0.4, z, rng.uniform(0.6, 1.4))
    canvas.add_haze(260)
    nature.reflect(canvas, 0.3)
    return canvas


def _draw_highway(rng: np.random.Generator) -> Canvas:
    canvas = _create_canvas(rng, horizon=(0.4, 0.6), eye=(1.8, 4))
    is_desert = canvas.chance(0.25)
    draw_ground = nature.sand if is_desert else nature.grass
    draw_ground(canvas, canvas.ground)
    n_lanes, shift, curvature = int(rng.integers(2, 5)), rng.uniform(-2, 2), rng.normal(0, 0.0009)

    def compute_center_x(z: np.ndarray) -> np.ndarray:
        return shift + curvature * z**2

    town.road(canvas, canvas.x - compute_center_x(canvas.z), n_lanes, verge=0.5)
    if canvas.chance(0.25):
        inland = canvas.side() * (canvas.x - compute_center_x(canvas.z)) + canvas.ground_noise(15, 2)
        nature.flood(canvas, inland < -n_lanes * town.LANE / 2 - 5)
    nature.terrain(
        canvas, 400, 1400, 30 + rng.uniform(0, 16) ** 2, tree_line=-1 if is_desert else rng.uniform(0.3, 1.2)
    )
    for z in rng.uniform(110, 260, rng.integers(3, 10) if canvas.chance(0.3) else 0):
        x = compute_center_x(z) + canvas.side() * rng.uniform(25, 80)
        if not canvas.is_water_at(x, z):
            town.building(canvas, (x - 9, x + 9), (z, z + 15), rng.uniform(8, 35))
    draw_tree = nature.conifer if canvas.chance(0.3) else nature.broadleaf
    for z in np.geomspace(220, 28, rng.integers(0, 6) if is_desert else rng.integers(6, 36)):
        x = compute_center_x(z) + canvas.side() * (n_lanes * town.LANE / 2 + 5 + rng.exponential(9))
        if not canvas.is_water_at(x, z):
            draw_tree(canvas, x, z, rng.uniform(5, 11))
    for z in rng.uniform(14, 70, rng.integers(0, 5)):
        town.car(canvas, compute_center_x(z) + (rng.integers(n_lanes) - (n_lanes - 1) / 2) * town.LANE, z)
    canvas.add_haze(1600)
    nature.reflect(canvas, 0.5)
    return canvas


def _draw_mountain(rng: np.random.Generator) -> Canvas:
    canvas = _create_canvas(rng, horizon=(0.62, 0.82), eye=(3, 7))
    nature.grass(canvas, canvas.ground)
    has_lake = canvas.chance(0.4)
    if has_lake:
        nature.flood(canvas, (canvas.z + 3 * canvas.ground_noise(12, 3) > rng.uniform(0, 28)) & (canvas.z < 260))
    peak = 1900 * canvas.horizon / canvas.focal * rng.uniform(0.65, 0.95)
    summit, half_width = rng.uniform(0.1, 0.9), rng.uniform(0.25, 0.6)
    tree_line, snow_line = rng.uniform(0, 0.22), rng.uniform(0.4, 1)
    nature.terrain(
        canvas, 700, 2800, peak, tree_line, snow_line, lambda u: 0.45 + 0.65 * ramp(abs(u - summit), half_width, -0.1)
    )
    nature.terrain(canvas, 250, 600, rng.uniform(8, 40), tree_line=9)
    for z in np.geomspace(240, 190 if has_lake else 50, rng.integers(0, 22)):
        nature.conifer(canvas, canvas.x_at(rng.uniform(), z), z, rng.uniform(8, 15))
    for z in rng.uniform(16, 50, rng.integers(0, 6)):
        nature.boulder(canvas, canvas.x_at(rng.uniform(), z), z, rng.uniform(0.6, 1.8))
    canvas.add_haze(6000)
    nature.reflect(canvas, rng.uniform(0.05, 0.3))
    return canvas


def _draw_street(rng: np.random.Generator) -> Canvas:
    canvas = _create_canvas(rng, horizon=(0.58, 0.74), eye=(1.8, 3.2))
    n_lanes, shift = int(rng.integers(2, 4)), rng.uniform(-2, 2)
    curb_x = n_lanes * town.LANE / 2
    town.road(canvas, canvas.x - shift, n_lanes, verge=np.inf)
    mean_height, end_z = rng.uniform(10, 26), rng.uniform(90, 190)
    town.building(canvas, (-20, 20), (end_z, end_z + 10), mean_height * rng.uniform(0.8, 1.8))
    for side in (-1, 1):
        z = rng.uniform(4, 9)
        while z < end_z:
            length, wall_x = rng.uniform(8, 20), shift + side * (curb_x + rng.uniform(3, 5))
            left, right = sorted((wall_x, wall_x + side * 18))
            town.building(canvas, (left, right), (z, z + length), mean_height * rng.uniform(0.6, 1.4))
            z += length + (rng.uniform(6, 12) if canvas.chance(0.25) else 0)
        if canvas.chance(0.4):
            for z in np.arange(rng.uniform(18, 30), 80, 14):
                nature.broadleaf(canvas, shift + side * (curb_x + 1.2), z, rng.uniform(5, 7.5))
    for z in rng.uniform(11, 60, rng.integers(0, 6)):
        town.car(canvas, shift + canvas.side() * (curb_x - 1.2), z)
    canvas.add_haze(450)
    return canvas


def _draw_waterfront(rng: np.random.Generator) -> Canvas:
    canvas = _create_canvas(rng, horizon=(0.5, 0.68), eye=(3, 7))
    quay_z = rng.uniform(80, 130)
    nature.flood(canvas, canvas.z < quay_z)
    town.road(canvas, np.where(canvas.z >= quay_z, 6, 99), lanes=2, verge=9)
    if canvas.chance(0.4):
        nature.terrain(canvas, 400, 1000, rng.uniform(90, 200), tree_line=rng.uniform(0.3, 1))
    downtown, max_height = rng.uniform(0.2, 0.8), rng.uniform(25, 60)
    for z, height_scale in ((quay_z + 70, 1.5), (quay_z + 35, 1), (quay_z + 6, 0.45)):
        x = canvas.x_at(-0.1, z)
        while x < canvas.x_at(1.1, z):
            width = rng.uniform(10, 22)
            prominence = np.exp(-(((x - canvas.x_at(downtown, z)) / 55) ** 2))
            town.building(
                canvas, (x, x + width), (z, z + 18), 7 + height_scale * max_height * prominence * rng.uniform(0.3, 1)
            )
            x += width + rng.uniform(0, 7)
    for u in rng.uniform(0, 1, rng.integers(0, 12)):
        nature.broadleaf(canvas, canvas.x_at(u, quay_z), quay_z + 1, rng.uniform(5, 10))
    if canvas.chance(0.35):
        noisy_z = canvas.z + 0.5 * canvas.ground_noise(5, 3)
        shoreline_z = 4 * canvas.eye + rng.uniform(-0.8, 0.8) * canvas.x.clip(-20, 20)
        draw_ground = nature.grass if canvas.chance(0.6) else nature.sand
        draw_ground(canvas, noisy_z < shoreline_z)
    canvas.add_haze(800)
    nature.reflect(canvas, rng.uniform(0.15, 0.6))
    return canvas


_DRAW_FUNCTIONS = {
    "coast": _draw_coast,
    "forest": _draw_forest,
    "highway": _draw_highway,
    "mountain": _draw_mountain,
    "street": _draw_street,
    "waterfront": _draw_waterfront,
}
CLASSES = tuple(_DRAW_FUNCTIONS)


def render(class_name: str, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 (160, 192, 3) RGB pixels and uint8 (160, 192) material indices of any scene `index` >= 0."""
    rng = np.random.default_rng([SEED, CLASSES.index(class_name), index])
    return _DRAW_FUNCTIONS[class_name](rng).photograph()


def write_images(root: Path) -> None:
    """Write the first IMAGES_PER_CLASS scenes of each class to `root`/CLASS/."""
    for class_name in CLASSES:
        (root / class_name).mkdir(exist_ok=True)
        for index in range(IMAGES_PER_CLASS):
            rgb, _ = render(class_name, index)
            path = root / class_name / f"{class_name}_{index:03}.jpg"
            Image.fromarray(rgb).save(path, quality=JPEG_QUALITY, optimize=True)


if __name__ == "__main__":
    write_images(Path(__file__).parent)
