"""Assignment of the rows of a labels file to images, tolerant of differences in how the paths are written."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

from vwlda.core.messages import escape_control_chars, format_examples, format_warning
from vwlda.core.sub_images import split_image_id
from vwlda.errors import VwldaError
from vwlda.images.ids import escape_file_name, make_absolute_path
from vwlda.io.datasets.labels_file import LabelRow, read_labels_file
from vwlda.io.datasets.layout import PathComponents, find_common_parent
from vwlda.io.datasets.split_names import parse_split_name
from vwlda.io.datasets.text_table import make_line_error
from vwlda.options.extraction import LabelOptions

PathNormalizer = Callable[[PathComponents], PathComponents]
# For each image id, the other ids by which a row can name the image, in order of priority.
ImageAliases = dict[str, list[str]]


def match_labels_to_images(
    labels_file: Path, options: LabelOptions, root: Path, aliases: ImageAliases
) -> tuple[dict[str, LabelRow], list[str]]:
    """Return the row of each image that has one, by id, and warnings about unmatched rows and images.

    Raise VwldaError if no row matches, if a row matches several images, or if the rows of an image conflict.
    """
    rows, warnings = read_labels_file(labels_file, options)
    image_ids = list(aliases)
    names = [*image_ids, *chain.from_iterable(aliases.values())]
    matches, stripped_prefix = _match_rows(rows, _ImagePathIndex(root, names))
    if not any(matches):
        message = (
            f"No row of {labels_file} names an image in {root}: the first has {rows[0].image_path!r}. Use paths "
            f"relative to that directory, such as {image_ids[0]!r}, or select another column with --image-column."
        )
        raise VwldaError(escape_control_chars(message))
    rows_by_name: dict[str, LabelRow] = {}
    unmatched_rows = []
    for row, matched_ids in zip(rows, matches, strict=True):
        if not matched_ids:
            unmatched_rows.append(f"{row.image_path!r} on line {row.line_number}")
            continue
        if len(matched_ids) > 1:
            message = f"{row.image_path!r} could be {format_examples(matched_ids)}. Use its full path."
            raise make_line_error(labels_file, row.line_number, message)
        first_row = rows_by_name.setdefault(matched_ids[0], row)
        if (first_row.label, first_row.split) != (row.label, row.split):
            message = f"{matched_ids[0]} has another label or split on line {first_row.line_number}. Keep one row."
            raise make_line_error(labels_file, row.line_number, message)

    rows_by_id = {
        image_id: rows_by_name[name]
        for image_id in image_ids
        if (name := next(filter(rows_by_name.__contains__, [image_id, *aliases[image_id]]), None))
    }
    unmatched_ids = [image_id for image_id in image_ids if image_id not in rows_by_id]
    unlabelled_ids = [image_id for image_id, row in rows_by_id.items() if row.label is None]
    warnings += format_warning("Label rows that match no image", unmatched_rows)
    warnings += format_warning("Images with no row in the labels file, left unlabelled", unmatched_ids)
    warnings += format_warning("Images whose row has an empty label", unlabelled_ids)
    if prefix := escape_control_chars("/".join(stripped_prefix)):
        warnings.append(f"Paths in the labels file were matched without their leading {prefix}/")
    return rows_by_id, warnings


def _match_rows(rows: Sequence[LabelRow], index: "_ImagePathIndex") -> tuple[list[list[str]], PathComponents]:
    """Return the ids that each row matches, and the prefix that was stripped from the rows' paths.

    If no row matches, the file may come from another machine, so common leading directories are stripped one by one.
    """
    paths = [_split_path(row.image_path) for row in rows]
    matches = [index.find_image_ids(row.image_path, path) for row, path in zip(rows, paths, strict=True)]
    common_parent = find_common_parent([path for path in paths if path])
    n_stripped = 0
    # The name of a split is never stripped, because test/1.jpg must not match train/1.jpg.
    while not any(matches) and n_stripped < len(common_parent) and not parse_split_name(common_parent[n_stripped]):
        n_stripped += 1
        matches = [index.find_image_ids("", path[n_stripped:]) for path in paths]
    return matches, common_parent[:n_stripped]


def _split_path(path: str) -> PathComponents:
    names = (name.strip() for name in unicodedata.normalize("NFC", path).replace("\\", "/").split("/"))
    return tuple(name for name in names if name not in ("", ".", ".."))


def _normalize_path_case(path: PathComponents) -> PathComponents:
    return tuple(name.casefold() for name in path)


def _strip_extension(path: PathComponents) -> PathComponents:
    """Remove the file suffix, except from the id of a sub-image, which would then match its siblings."""
    return (*path[:-1], path[-1].rpartition(".")[0] or path[-1]) if path and not split_image_id(path[-1])[1] else path


def _normalize_uploaded_path(path: PathComponents) -> PathComponents:
    """Decode a Label Studio URL, in which the name of an uploaded file has a prefix of 8 hexadecimal digits."""
    return tuple(unquote(re.sub(r"^(\?d=|[0-9a-f]{8}-)", "", name)) for name in path)


# The normalizers of an image's path and of a row's path, from the strictest comparison to the loosest.
_PATH_NORMALIZERS: tuple[tuple[PathNormalizer, PathNormalizer], ...] = (
    (tuple, tuple),
    (_normalize_path_case, _normalize_path_case),
    (_strip_extension, tuple),
    (tuple, _normalize_uploaded_path),
)


class _ImagePathIndex:
    """Lookup of images by id, or by any trailing components of their absolute paths. Indexes are built on demand."""

    def __init__(self, root: Path, image_ids: Sequence[str]) -> None:
        self._image_ids = dict.fromkeys(image_ids)
        self._root_components = _split_path(escape_file_name(str(make_absolute_path(root))))
        self._get_suffix_index = cache(self._build_suffix_index)

    def find_image_ids(self, raw_path: str, path: PathComponents) -> list[str]:
        """Return the matches of the strictest comparison that has any. A whole id has priority over a suffix of one."""
        for image_id in (raw_path, "/".join(path)):
            if image_id in self._image_ids:
                return [image_id]
        for normalize_image_path, normalize_row_path in _PATH_NORMALIZERS if path else ():
            if matches := self._get_suffix_index(normalize_image_path, len(path)).get(normalize_row_path(path)):
                return [image_id for image_id in matches if len(_split_path(image_id)) == len(path)] or matches
        return []

    def _build_suffix_index(self, normalize: PathNormalizer, n_components: int) -> dict[PathComponents, list[str]]:
        index = defaultdict(list)
        for image_id in self._image_ids:
            index[normalize((self._root_components + _split_path(image_id))[-n_components:])].append(image_id)
        return index
