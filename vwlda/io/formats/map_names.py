"""The names of per-image output files: valid on every file system, and short enough for this platform."""

import re
import sys
import unicodedata
from pathlib import Path, PurePosixPath

from vwlda.errors import VwldaError
from vwlda.io.formats import fingerprints

_MAX_FILENAME_BYTES = 200
_MAX_PATH_BYTES = 800
# Lengths in UTF-16 code units. The limit is MAX_PATH without its terminating null character.
_MAX_WINDOWS_PATH_LENGTH = 259
_RESERVED_SUFFIX_LENGTH = len("~99999.classes-overlay.jpg")
_MIN_STEM_LENGTH = 32  # It also leaves room for the hidden temporary files of the directory.
_MAP_SUFFIX_PATTERN = re.compile(r"\.(parts|objects|classes|oddness|(classes-)?overlay)\.(png|jpg|tif)$", re.IGNORECASE)


def compute_max_stem_length(directory: Path) -> int | None:
    """Return the longest stem for which a path in `directory` is valid on Windows, or None on other platforms."""
    if sys.platform != "win32":
        return None
    max_length = _MAX_WINDOWS_PATH_LENGTH - _count_utf16_units(f"{directory.absolute()}/") - _RESERVED_SUFFIX_LENGTH
    if max_length < _MIN_STEM_LENGTH:
        raise VwldaError(f"The files in {directory} would exceed the 260 characters of a Windows path. Shorten it.")
    return max_length


def convert_id_to_stem(image_id: str, max_length: int | None) -> str:
    """Return `image_id` as a safe relative path, of at most `max_length` UTF-16 code units unless that is None."""
    stem = "/".join(map(_sanitize_filename, image_id.split("/")))
    if len(stem.encode()) > _MAX_PATH_BYTES:
        stem = _sanitize_filename(image_id.rsplit("/")[-1])
    if max_length is None or _count_utf16_units(stem) <= max_length:
        return stem
    # The start holds the class or cluster, and the extension lets other programs open a link.
    ending = f"~{fingerprints.hash_values(image_id)[:8]}{PurePosixPath(stem).suffix[:6]}"
    n_start_bytes = 2 * (max_length - _count_utf16_units(ending))
    start = stem.encode("utf-16-le")[:n_start_bytes].decode("utf-16-le", errors="ignore")
    return start + ending


def get_map_stem(name: str) -> str:
    """Return the name of a map file without its suffix, such as `.parts.png`. Other names are returned unchanged."""
    return _MAP_SUFFIX_PATTERN.sub("", name)


def normalize_path_key(name: str) -> str:
    """Return a key that is equal for names that differ only in case or Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def _sanitize_filename(name: str) -> str:
    """Return a path component that is valid on every platform, is not hidden, and does not end like a map file."""
    name = name.encode()[:_MAX_FILENAME_BYTES].decode(errors="ignore")
    name = re.sub(r'[\x00-\x1f<>:"|?*\\]|^\.|[. ]$', "_", name) or "_"
    prefix = "_" if re.match(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", name, re.IGNORECASE) else ""  # Windows devices.
    return prefix + name + ("_" if _MAP_SUFFIX_PATTERN.search(name) else "")


def _count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le", errors="surrogatepass")) // 2
