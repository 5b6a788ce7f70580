"""Matching of the bands of an image to those of the training images, by name."""

import re
from collections import Counter
from collections.abc import Sequence

from vwlda.images.raster import UnreadableImageError
from vwlda.options.bands import RGB_BAND_COUNT
from vwlda.options.extraction import ExtractSettings

BandNames = tuple[str, ...]

RGB_BAND_NAMES = ("red", "green", "blue")
# A model records at most this many sets of names for one band count. Names can also differ in every file, as dates do.
_MAX_NAME_SETS = 4
# Separators, leading zeros, and the prefix of Landsat's surface reflectance and surface temperature bands.
_IGNORED_TEXT_PATTERN = re.compile(r"^s[rt]_(?=b\d)|[\s_-]+|(?<![\d.])0+(?=\d)")


def _normalize_names(names: BandNames) -> list[str]:
    """Normalize `names`, so that "B02" and "SR_B2" equal "b2", unless that would merge two of them."""
    normalized = [_IGNORED_TEXT_PATTERN.sub("", name.casefold()) for name in names]
    return normalized if len(set(normalized)) == len(names) else list(names)


def choose_band_names(names_by_image: Sequence[BandNames]) -> list[BandNames]:
    """Return the most frequent order of each set of names in the training images. Images without names are ignored."""
    orders: dict[frozenset[str], BandNames] = {}
    for names, _ in Counter(filter(None, names_by_image)).most_common():
        orders.setdefault(frozenset(_normalize_names(names)), names)
    return list(orders.values())[:_MAX_NAME_SETS]


def match_band_names(names: BandNames, settings: ExtractSettings) -> list[int] | None:
    """Return the zero-based indices of the model's bands among `names`, or None if bands are matched by position.

    The result reflects `settings.bands`, and the image may have further bands. Raise `UnreadableImageError` if a band
    is missing although all training images with this band count agree on their names.
    """
    if not names:
        return None
    indices_by_name = {name: index for index, name in enumerate(_normalize_names(names))}
    candidates = [stored for stored in settings.band_names or () if len(stored) == len(names)]
    has_own_count = len(names) in (settings.band_counts or (RGB_BAND_COUNT,))
    for expected_names in candidates if has_own_count else settings.band_names or ():
        expected = _normalize_names(expected_names)
        selected = [expected[band - 1] for band in settings.bands] if settings.bands else expected
        if set(selected) <= set(indices_by_name):
            return [indices_by_name[name] for name in selected]
    if len(candidates) == 1:
        raise UnreadableImageError(
            f"its bands are {', '.join(names)}, but the training images have {', '.join(candidates[0])}"
        )
    # Three unnamed training bands are red, green and blue. A model of an earlier format may not have stored its names.
    expects_rgb = settings.reading_version >= 3 and not (settings.band_counts or settings.band_names)
    if expects_rgb and set(RGB_BAND_NAMES) <= set(indices_by_name):
        return [indices_by_name[RGB_BAND_NAMES[band - 1]] for band in settings.bands or (1, 2, 3)]
    return None
