"""A pinhole camera over a flat ground, with a depth buffer, noise, weather and haze. Lengths are in metres."""

import cv2
import numpy as np

MATERIALS = ("sky", "water", "sand", "grass", "foliage", "rock", "facade", "road")
SKY, WATER, SAND, GRASS, FOLIAGE, ROCK, FACADE, ROAD = range(len(MATERIALS))

WIDTH, HEIGHT = 384, 320  # twice the final size, to smooth the edges
FAR = 1e5
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
_TILE = 256

Colour = tuple[float, float, float]
Field = np.ndarray | float

# The colour of the zenith, the horizon and the light. Every class draws from all of them.
_WEATHERS = np.array(
    [
        [(0.16, 0.36, 0.76), (0.70, 0.82, 0.93), (1.08, 1.05, 0.98)],  # noon
        [(0.33, 0.53, 0.82), (0.84, 0.88, 0.92), (1.05, 1.05, 1.02)],  # hazy
        [(0.52, 0.56, 0.62), (0.82, 0.83, 0.85), (0.88, 0.90, 0.94)],  # overcast
        [(0.28, 0.42, 0.68), (0.96, 0.84, 0.66), (1.15, 0.98, 0.76)],  # evening
        [(0.26, 0.28, 0.50), (0.96, 0.64, 0.44), (0.98, 0.74, 0.62)],  # sunset
    ]
)


def ramp(values: Field, low: Field, high: Field) -> np.ndarray:
    """A smooth step from 0 at `low` to 1 at `high`."""
    along = np.clip((values - low) / (high - low), 0, 1)
    return along * along * (3 - 2 * along)


def mix(first: Colour | np.ndarray, second: Colour | np.ndarray, share: Field) -> np.ndarray:
    weight = np.asarray(share, np.float32)[..., None]
    return np.asarray(first, np.float32) * (1 - weight) + np.asarray(second, np.float32) * weight


def shaded(colour: Colour | np.ndarray, brightness: Field) -> np.ndarray:
    return np.asarray(colour, np.float32) * np.asarray(brightness, np.float32)[..., None]


class Canvas:
    """x runs to the right, y up and z away from the camera, which stands `eye` above the ground."""

    def __init__(self, rng: np.random.Generator, horizon: tuple[float, float], eye: tuple[float, float]) -> None:
        self.rng = rng
        self.horizon = int(HEIGHT * rng.uniform(*horizon)) + 0.5
        self.eye = rng.uniform(*eye)
        self.centre = int(WIDTH * rng.uniform(0.3, 0.7)) + 0.5
        self.focal = WIDTH * rng.uniform(0.8, 1.15)
        self.sun = self.side()
        self.autumn = rng.uniform() ** 3
        first, second = _WEATHERS[rng.choice(len(_WEATHERS), 2, p=(0.34, 0.24, 0.16, 0.16, 0.1))]
        self.zenith, self.haze, self.light = mix(first, second, rng.uniform(0, 0.3))
        self._tile = rng.standard_normal((_TILE, _TILE), np.float32)

        self.rgb = np.zeros((HEIGHT, WIDTH, 3), np.float32)
        self.depth = np.full((HEIGHT, WIDTH), FAR, np.float32)
        self.material = np.full((HEIGHT, WIDTH), SKY, np.uint8)

        # Where each pixel's ray meets the ground, and how much ground the pixel covers there.
        self.ground = self.horizon < ROWS
        self.z = self.focal * self.eye / np.abs(ROWS - self.horizon)
        self.x = (COLUMNS - self.centre) * self.z / self.focal
        self.footprint = self.z / self.focal * np.sqrt(np.maximum(self.z / self.eye, 1))

    def side(self) -> int:
        return 1 if self.chance(0.5) else -1

    def chance(self, probability: float) -> bool:
        return self.rng.uniform() < probability

    def pick(self, *colours: Colour) -> np.ndarray:
        main, tint = self.rng.choice(colours, 2)
        return mix(main, tint, self.rng.uniform(0, 0.35))

    def project(self, x: Field, y: Field, z: Field) -> tuple:
        """The column and row of a point."""
        return self.centre + self.focal * x / z, self.horizon + self.focal * (self.eye - y) / z

    def x_at(self, across: float, z: float) -> float:
        """The x that appears this share of the way across the picture."""
        return (across * WIDTH - self.centre) * z / self.focal

    def is_water_at(self, x: float, z: float) -> bool:
        column, row = self.project(x, 0, z)
        return self.material[int(np.clip(row + 1, 0, HEIGHT - 1)), int(np.clip(column, 0, WIDTH - 1))] == WATER

    def noise(
        self, u: np.ndarray, v: np.ndarray, octaves: int = 1, gain: float = 0.55, blur: Field = 0, ridged: bool = False
    ) -> np.ndarray:
        """Fractal noise with features of size 1 and a spread near 1. Detail finer than `blur` fades out."""
        total = np.zeros(u.shape, np.float32)
        for octave in range(octaves):
            frequency = 2.03**octave
            shift_u, shift_v = self.rng.uniform(0, _TILE, 2)
            at_u, at_v = (u * frequency + shift_u).astype(np.float32), (v * frequency + shift_v).astype(np.float32)
            at_u -= np.floor(at_u / _TILE) * _TILE
            at_v -= np.floor(at_v / _TILE) * _TILE
            layer = cv2.remap(self._tile, at_u, at_v, cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP)
            if ridged:
                layer = 1 - 1.4 * np.abs(layer)
            total += layer * gain**octave * np.clip(1.5 - blur * frequency, 0, 1)
        return total

    def ground_noise(self, size: float, octaves: int, gain: float = 0.7) -> np.ndarray:
        return self.noise(self.x / size, self.z / size, octaves, gain, self.footprint / size)

    def grain(self, across: float, down: float) -> np.ndarray:
        """Noise whose features are this many pixels wide and high."""
        return self.noise(COLUMNS / across, ROWS / down)

    def paint(
        self, mask: np.ndarray, colour: np.ndarray, depth: Field, material: int | np.ndarray, window: tuple = ()
    ) -> None:
        """Draw the masked pixels that nothing hides. The arrays cover `window`, or else the whole canvas."""
        visible = mask & (depth <= self.depth[window] * 1.0001)
        np.copyto(self.rgb[window], colour * self.light, where=visible[..., None])
        np.copyto(self.depth[window], depth, where=visible)
        np.copyto(self.material[window], material, where=visible, casting="unsafe")

    def dab(self, columns: np.ndarray, rows: np.ndarray, colours: np.ndarray, depth: float, size: int = 1) -> None:
        """Draw leaves or needles; later ones cover earlier ones."""
        down, across = np.divmod(np.arange(size * size), size)
        row = (rows[:, None] + down).astype(int).ravel()
        column = (columns[:, None] + across + down // 2).astype(int).ravel()
        shown = np.flatnonzero((row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH))
        shown = shown[depth <= self.depth[row[shown], column[shown]] * 1.0001]
        at = row[shown], column[shown]
        self.rgb[at], self.depth[at], self.material[at] = colours[shown // size**2] * self.light, depth, FOLIAGE

    def window(self, columns: np.ndarray, rows: np.ndarray) -> tuple[slice, slice]:
        """The part of the canvas that holds these points."""
        top, bottom = np.clip([rows.min(), rows.max() + 2], 0, HEIGHT).astype(int)
        left, right = np.clip([columns.min(), columns.max() + 2], 0, WIDTH).astype(int)
        return slice(top, bottom), slice(left, right)

    def shadow(self, x: float, z: float, radius: float) -> None:
        corners = radius * np.array([-1, 1, -1, 1]), radius * np.array([-1, -1, 1, 1])
        window = self.window(*self.project(x + corners[0], 0, np.maximum(z + corners[1], 0.5)))
        on_ground = np.isclose(self.depth[window], self.z[window], rtol=0.001)
        distance = np.hypot(self.x[window] - x, self.z[window] - z) / radius
        self.rgb[window] *= (1 - 0.5 * on_ground * ramp(distance, 1, 0.6))[..., None]

    def add_haze(self, visibility: float) -> None:
        distance = np.where(self.material == SKY, 0, self.depth / (visibility * self.rng.uniform(0.7, 1.6)))
        self.rgb = mix(self.rgb, mix(self.haze, self.zenith, 0.25), 1 - np.exp(-distance))

    def photograph(self) -> tuple[np.ndarray, np.ndarray]:
        """The picture at its final size, with a camera's exposure, vignette and noise, and its materials."""
        vignette = 1 - 0.3 * ((COLUMNS / WIDTH - 0.5) ** 2 + (ROWS / HEIGHT - 0.5) ** 2)
        exposure = (self.rng.uniform(0.42, 0.56) / self.rgb.mean()) ** 0.45
        rgb = mix(self.rgb, self.rgb.mean(axis=2, keepdims=True), self.rng.uniform(0, 0.35))
        rgb = shaded(rgb, vignette * exposure).clip(0, 1) * 255
        rgb = cv2.resize(rgb, (WIDTH // 2, HEIGHT // 2), interpolation=cv2.INTER_AREA)
        rgb += self.rng.normal(0, 1, (*rgb.shape[:2], 1))
        return np.rint(rgb).clip(0, 255).astype(np.uint8), self.material[::2, ::2].copy()
