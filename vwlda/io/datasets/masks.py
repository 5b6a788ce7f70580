"""Detection of the segmentation masks that data sets store next to their images, so that they can be excluded.

A name only makes a file a candidate, since `mask/` may contain photographs of masks. Candidates are grouped by naming
pattern and suffix, and each group is then classified by the pixels of a small sample.
"""

import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from vwlda.io.datasets.layout import is_generic_image_directory
from vwlda.io.datasets.split_names import split_identifier

_MASK_KEYWORD_PATTERN = re.compile(
    r"(?:mask|label|seg|segmentation|annotation|annot|ann|trimap|gt|groundtruth|truth|target)s?"
)
_MAX_CANDIDATE_GROUPS = 32
_MAX_SAMPLES_PER_GROUP = 8
_MAX_SAMPLE_SIDE = 512  # In pixels. Larger images are subsampled.
# An image with more pixels is not decoded, and is classified by its compressed size.
_MAX_DECODED_PIXELS = 40_000_000
_MAX_BYTES_PER_MASK_PIXEL = 0.05
# In a mask, most pixels lie in uniform 2 x 2 blocks, and nearly all pixels have one of the values of those blocks.
_MIN_UNIFORM_PIXEL_FRACTION = 0.5
_MIN_LABEL_VALUE_FRACTION = 0.97
_JPEG_RINGING_TOLERANCE = 12  # In gray levels.


def find_mask_files(paths_by_id: dict[str, str]) -> list[str]:
    """Return the sorted ids of the masks. There are none if no other files remain, or if those resemble masks too."""
    groups = sorted(_find_mask_candidates(sorted(paths_by_id)), key=len, reverse=True)
    mask_ids: set[str] = set()
    for image_ids in groups[:_MAX_CANDIDATE_GROUPS]:
        if _is_label_mask_group([paths_by_id[image_id] for image_id in image_ids]):
            mask_ids.update(image_ids)
    other_paths = [paths_by_id[image_id] for image_id in sorted(paths_by_id.keys() - mask_ids)] if mask_ids else []
    return sorted(mask_ids) if other_paths and not _is_label_mask_group(other_paths) else []


def _find_mask_candidates(image_ids: Sequence[str]) -> list[list[str]]:
    """Return the ids whose names suggest a mask, grouped by the matching pattern and the file suffix."""
    files = list(map(_split_image_id, image_ids))
    stem_counts = Counter(stem for _, stem, _ in files)
    sibling_counts = Counter((directory, stem) for directory, stem, _ in files)
    is_image_directory = cache(lambda directory: any(map(is_generic_image_directory, directory.split("/"))))
    image_stems = {stem for directory, stem, _ in files if is_image_directory(directory)}
    match_directory, match_keyword = cache(_match_mask_directory), cache(_match_mask_keyword)

    groups = defaultdict(list)
    for image_id, (directory, stem, suffix) in zip(image_ids, files, strict=True):
        match = re.fullmatch(r"(.+)[_. -](\w*[^\W\d_]\w*)", stem)
        base, tag = match.groups() if match else (None, None)
        may_have_image = image_stems or stem_counts[stem] > 1 or base in stem_counts
        pattern = (
            (may_have_image and match_directory(directory))  # masks/1.png
            or match_keyword(re.sub(r"\d+", " ", stem))  # mask1.png
            or (((directory, base) in sibling_counts or base in image_stems) and tag)  # 1_L.png with 1.png
            or (sibling_counts[directory, stem] > 1 and "same stem as a sibling")  # 1.png with 1.jpg
            # manual/1.gif with images/1.jpg
            or (stem in image_stems and not is_image_directory(directory) and f"{directory.rpartition('/')[2]}/")
        )
        if pattern:
            groups[pattern, suffix].append(image_id)
    return list(groups.values())


def _split_image_id(image_id: str) -> tuple[str, str, str]:
    """Return the directory, the stem and the lowercase suffix."""
    directory, _, name = image_id.rpartition("/")
    stem, _, suffix = name.rpartition(".")
    return directory, stem or name, suffix.lower()


def _match_mask_keyword(name: str) -> str | None:
    return next(filter(_MASK_KEYWORD_PATTERN.fullmatch, split_identifier(name)), None)


def _match_mask_directory(directory: str) -> str | None:
    """Return the normalized name of the first path component that contains a mask keyword."""
    name = next(filter(_match_mask_keyword, directory.split("/")), None)
    return " ".join(split_identifier(name)) + "/" if name else None


def _is_label_mask_group(paths: Sequence[str]) -> bool:
    """Return whether at least 80% of an evenly spaced sample of `paths` are masks."""
    sample = paths[:: math.ceil(len(paths) / _MAX_SAMPLES_PER_GROUP)]
    n_non_masks = 0
    for path in sample:
        n_non_masks += not _is_label_mask(Path(path))
        if n_non_masks > len(sample) // 5:
            return False
    return True


def _is_label_mask(path: Path) -> bool:
    """Return whether the image is piecewise constant."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if (area := image.width * image.height) > _MAX_DECODED_PIXELS:
                return path.stat().st_size < _MAX_BYTES_PER_MASK_PIXEL * area
            step, is_lossy = math.ceil(max(image.size) / _MAX_SAMPLE_SIDE), image.format == "JPEG"
            pixels = np.asarray(image.convert("L") if len(image.getbands()) > 1 else image)[::step, ::step]
    except Exception:  # A file that Pillow cannot read is left to the image decoder, which supports more formats.
        return False
    corners = pixels[1:, 1:]
    is_uniform = (corners == pixels[:-1, 1:]) & (corners == pixels[1:, :-1]) & (corners == pixels[:-1, :-1])
    if not is_uniform.any() or is_uniform.mean() < _MIN_UNIFORM_PIXEL_FRACTION:
        return False
    label_values, counts = np.unique(corners[is_uniform], return_counts=True)
    if is_lossy:  # Only values that cover over 0.5% of the image are labels, but their neighboring values match too.
        offsets = np.arange(-_JPEG_RINGING_TOLERANCE, _JPEG_RINGING_TOLERANCE + 1)
        label_values = np.add.outer(label_values[counts > is_uniform.size // 200], offsets)
    return bool(np.isin(pixels, label_values).mean() >= _MIN_LABEL_VALUE_FRACTION)
