"""Band counts and intensity ranges. `ExtractSettings` stores them, to convert new images like the training images."""

from typing import NamedTuple

RGB_BAND_COUNT = 3


class IntensityRange(NamedTuple):
    """The sample values of each band that are mapped to 0 and to 255 when an image is converted to 8 bits."""

    sample_type: str  # "bytes", "integers" or "floats".
    black_levels: tuple[float, ...]
    white_levels: tuple[float, ...]


def normalize_band_count(n_bands: int) -> int:
    """Return `n_bands`, with grayscale counted as RGB because the two are interchangeable as input."""
    return RGB_BAND_COUNT if n_bands == 1 else n_bands
