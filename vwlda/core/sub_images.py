"""Ids of sub-images, and the groups that keep related sub-images on one side of a split.

A sub-image is one of several images in a file. Its id is the file's id followed by a fragment, as in a URL:
`plate.ome.tif#series=2&time=0`. Indices start at 0, and an axis of length 1 is omitted. The fragment `bands=all`
denotes the image that consists of a band file and the other band files of its product, and `bands=directory` only
those in its directory.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

KeyT = TypeVar("KeyT", bound=Hashable)

ALL_BANDS_FRAGMENT = "bands=all"
DIRECTORY_BANDS_FRAGMENT = "bands=directory"
_TEMPORAL_AXES = ("time", "frame")
_INDEX_PATTERN = rf"(?:series|position|{'|'.join(_TEMPORAL_AXES)})=[0-9]+"
_FRAGMENT_PATTERN = re.compile(
    rf"{ALL_BANDS_FRAGMENT}|{DIRECTORY_BANDS_FRAGMENT}|{_INDEX_PATTERN}(?:&{_INDEX_PATTERN})*"
)


def format_fragment(indices: Mapping[str, int]) -> str:
    """Return the fragment for the index along each axis, as in `series=2&time=0`."""
    return "&".join(f"{axis}={index}" for axis, index in indices.items())


def join_image_id(file_id: str, fragment: str) -> str:
    return f"{file_id}#{fragment}" if fragment else file_id


def split_image_id(image_id: str) -> tuple[str, str]:
    """Return the id of the file and the fragment, which is empty if the image is a whole file."""
    file_id, separator, fragment = image_id.rpartition("#")
    return (file_id, fragment) if separator and _FRAGMENT_PATTERN.fullmatch(fragment) else (image_id, "")


def merge_sub_image_groups(keys: Sequence[KeyT], image_ids: Sequence[str], labels: Sequence[str | None]) -> list[KeyT]:
    """Return the group key of each row, after merging the groups `keys` whose sub-images would leak across a split.

    The sub-images of a file show one specimen, so they form one group. If a class occurs in only one file, that would
    leave it no test image, so only the time points of each series and position of that file are merged.
    A merged group takes its smallest key.
    """
    file_ids, fragments = zip(*map(split_image_id, image_ids), strict=True) if len(image_ids) else ((), ())
    if not any(fragments):
        return list(keys)
    from scipy.cluster.hierarchy import DisjointSet

    files_by_label = defaultdict(set)
    for file_id, label in zip(file_ids, labels, strict=True):
        files_by_label[label].add(file_id)
    sole_file_ids = {min(ids) for label, ids in files_by_label.items() if label is not None and len(ids) == 1}
    groups = DisjointSet(keys)
    first_keys: dict[tuple[str, ...], KeyT] = {}
    for key, file_id, fragment in zip(keys, file_ids, fragments, strict=True):
        if fragment:
            spatial_indices = [index for index in fragment.split("&") if not index.startswith(_TEMPORAL_AXES)]
            specimen = (file_id, *spatial_indices) if file_id in sole_file_ids else (file_id,)
            groups.merge(key, first_keys.setdefault(specimen, key))
    min_keys = {groups[key]: key for key in sorted(set(keys), reverse=True)}  # type: ignore[type-var]
    return [min_keys[groups[key]] for key in keys]
