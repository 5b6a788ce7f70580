"""The color of each label id, which is the same in every model, report and map.

The palette starts with the Okabe-Ito colors. Each further color is the one farthest in CIELAB from all previous ones
(Glasbey et al., 2007), where the distance is the minimum over normal, protanopic and deuteranopic vision. No palette
keeps hundreds of colors distinguishable, so whatever is colored also shows its id.
"""

from functools import cache

import cv2
import numpy as np

from vwlda.segmentation.legend import LabelSet

PALETTE_SIZE = 256
UNKNOWN_COLOR = (0x30, 0x30, 0x30)  # RGB. The palette has no gray, so no class has this color.
_OKABE_ITO_COLORS = ["E69F00", "56B4E9", "009E73", "F0E442", "0072B2", "D55E00", "CC79A7"]
# Normal, protanopic and deuteranopic vision, as matrices on linear RGB (Vienot, Brettel and Mollon, 1999).
_COLOR_VISION_MATRICES = np.array(
    [
        np.eye(3),
        [[0.11238, 0.88762, 0], [0.11238, 0.88762, 0], [0.00401, -0.00401, 1]],
        [[0.29275, 0.70725, 0], [0.29275, 0.70725, 0], [-0.02234, 0.02234, 1]],
    ],
    np.float32,
)
# Weights of the squared distances. The low weight requires more separation in normal vision, which varies the hues.
_COLOR_VISION_WEIGHTS = np.array([[0.2], [1], [1]], np.float32)


def simulate_color_vision(colors: np.ndarray) -> np.ndarray:
    """Return uint8 RGB `colors` as CIELAB (3, n_colors, 3), in normal, protanopic and deuteranopic vision."""
    linear_rgb = (colors.astype(np.float32) / 255) ** np.float32(2.2)
    return cv2.cvtColor((linear_rgb @ _COLOR_VISION_MATRICES.transpose(0, 2, 1)).clip(0, 1), cv2.COLOR_LRGB2Lab)


@cache
def _build_glasbey_palette() -> np.ndarray:
    rgb_grid = (np.indices((12, 12, 12)).reshape(3, -1).T * 255 // 11).astype(np.uint8)
    lightness, a, b = simulate_color_vision(rgb_grid)[0].T
    # Dark, pale and gray tints would not be visible on a photograph.
    is_visible = (lightness > 30) & (lightness < 90) & (np.hypot(a, b) > 25)
    seed_colors = np.frombuffer(bytes.fromhex("".join(_OKABE_ITO_COLORS)), np.uint8).reshape(-1, 3)
    candidates = np.concatenate([seed_colors, rgb_grid[is_visible]])
    lab = simulate_color_vision(candidates)
    min_distances, selected = np.full(len(candidates), np.inf), []
    for index in range(PALETTE_SIZE):
        selected.append(index if index < len(seed_colors) else int(min_distances.argmax()))
        distances = ((lab - lab[:, selected[-1], None]) ** 2).sum(axis=2) * _COLOR_VISION_WEIGHTS
        min_distances = np.minimum(min_distances, distances.min(axis=0))
    return candidates[selected]


def get_part_colors(n_parts: int) -> np.ndarray:
    """Return uint8 RGB (n_parts, 3). The colors repeat after PALETTE_SIZE."""
    return _build_glasbey_palette()[np.arange(n_parts) % PALETTE_SIZE]


def get_label_colors(label_set: LabelSet, n_colors: int) -> np.ndarray:
    """Return uint8 RGB (n_colors, 3), the color of each label id. `n_colors` is at least `label_set.n_labels`."""
    colors = get_part_colors(n_colors)
    if label_set.unknown_id is not None:
        colors[label_set.unknown_id] = UNKNOWN_COLOR
    return colors


def is_light_color(colors: np.ndarray) -> np.ndarray:
    """Return a mask of the uint8 RGB `colors` that need black text instead of white."""
    return simulate_color_vision(colors)[0, :, 0] > 56
