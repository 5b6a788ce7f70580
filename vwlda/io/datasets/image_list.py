"""`find_images`, the entry point of this package: it lists the images of a data set with their labels and splits."""

import stat
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vwlda.core.messages import escape_control_chars, format_warning
from vwlda.core.sub_images import ALL_BANDS_FRAGMENT, DIRECTORY_BANDS_FRAGMENT, join_image_id
from vwlda.errors import SettingError, VwldaError
from vwlda.images.band_files import is_resolution_directory
from vwlda.images.ids import escape_file_name, make_absolute_path
from vwlda.images.signatures import IMAGE_FORMATS
from vwlda.images.sources import list_fragments
from vwlda.io.datasets.composite_images import CompositeImages
from vwlda.io.datasets.directory_scan import list_image_files
from vwlda.io.datasets.layout import infer_directory_annotations
from vwlda.io.datasets.masks import find_mask_files
from vwlda.io.datasets.matching import ImageAliases, match_labels_to_images
from vwlda.io.datasets.split_names import parse_split_name
from vwlda.options.extraction import LabelOptions

DEFAULT_LABEL_OPTIONS = LabelOptions()


class ImageEntry(NamedTuple):
    """What is known about an image before it is decoded, from its directory, a labels file or a manifest."""

    id: str  # The escaped path relative to the root, and a fragment for a sub-image. See `ImageSource.from_id`.
    label: str | None = None
    split: str | None = None  # "train", "val" or "test", or None if the data set does not specify it.
    canonical_hash: str | None = None  # The pixel hash shared with its near-duplicates. Only a manifest provides it.


@dataclass(frozen=True)
class ImageList:
    """The images under `root`, sorted by id. They have not been decoded, so some may be unreadable."""

    root: Path
    entries: list[ImageEntry]
    warnings: list[str]


def find_images(root: Path, options: LabelOptions = DEFAULT_LABEL_OPTIONS) -> ImageList:
    """List the images of `root`, which is a directory or a single image.

    Labels and splits are inferred from the directory layout. The file `options.labels` replaces all labels, and those
    splits that it specifies. With `options.no_labels`, the entries have only splits.
    """
    if not options.labels and (options.image_column or options.label_column or options.split_column):
        raise SettingError("--image-column, --label-column and --split-column require --labels.")
    if options.labels and options.no_labels:
        raise SettingError("--labels and --no-labels are mutually exclusive; pass one of them.")
    if _is_directory(root):
        entries, aliases, warnings = _scan_image_directory(root)
    else:
        aliases, warnings = _list_file_images(escape_file_name(root.name), root), []
        entries = list(map(ImageEntry, sorted(aliases)))
        root = root.parent
    if options.labels:
        rows_by_id, match_warnings = match_labels_to_images(options.labels, options, root, aliases)
        warnings += match_warnings
        for index, entry in enumerate(entries):
            row = rows_by_id.get(entry.id)
            entries[index] = ImageEntry(entry.id, row.label if row else None, (row and row.split) or entry.split)
    elif options.no_labels:
        entries = [ImageEntry(entry.id, None, entry.split) for entry in entries]
    elif any(entry.label for entry in entries):
        unlabelled_ids = [entry.id for entry in entries if entry.label is None]
        warnings += format_warning("Images in no class directory, left unlabelled", unlabelled_ids)
        labels_outside_splits = {entry.label for entry in entries if entry.label and not entry.split}
        ambiguous_labels = sorted(filter(parse_split_name, labels_outside_splits))
        warnings += format_warning("Used as classes; if they are splits, put the others in train/", ambiguous_labels)
    case_conflicts = _find_case_conflicts(entries)
    warnings += format_warning("Labels that differ only in case, kept as separate classes", case_conflicts)
    return ImageList(root, entries, warnings)


def _is_directory(root: Path) -> bool:
    """Unlike `Path.is_dir`, raise VwldaError if `root` is missing or inaccessible."""
    try:
        return stat.S_ISDIR(root.stat().st_mode)
    except FileNotFoundError as error:
        raise VwldaError(f"{escape_control_chars(root)} does not exist. Pass a directory or an image.") from error
    except OSError as error:
        raise VwldaError(f"Cannot read {escape_control_chars(root)}: {error.strerror}. Check the path.") from error


def _scan_image_directory(root: Path) -> tuple[list[ImageEntry], ImageAliases, list[str]]:
    """Return the entries that the layout of `root` implies, without segmentation masks, their aliases, and warnings."""
    paths_by_id, warnings = list_image_files(root)
    if not paths_by_id:
        message = f"{escape_control_chars(root)} holds no images. Pass a directory of {', '.join(IMAGE_FORMATS)} files."
        raise VwldaError(" ".join([message, *warnings[:1]]))
    files = CompositeImages.from_files(paths_by_id)
    mask_ids = sorted(set(find_mask_files(files.paths_by_id)) - files.products.keys())
    root_name = make_absolute_path(root).name
    bands_fragment = DIRECTORY_BANDS_FRAGMENT if is_resolution_directory(root_name) else ALL_BANDS_FRAGMENT
    aliases: ImageAliases = {}
    directories: dict[str, tuple[str, ...]] = {}
    for file_id in sorted(files.paths_by_id.keys() - mask_ids):
        if product := files.products.get(file_id):
            file_images, directory = {join_image_id(file_id, bands_fragment): product.aliases}, product.directory
        else:
            file_images, directory = _list_file_images(file_id, paths_by_id[file_id]), tuple(file_id.split("/")[:-1])
        aliases |= file_images
        directories |= dict.fromkeys(file_images, directory)
    annotations = infer_directory_annotations(set(directories.values()), root_name)
    entries = [ImageEntry(image_id, *annotations[directories[image_id]]) for image_id in sorted(directories)]
    return entries, aliases, warnings + files.warnings + format_warning("Segmentation masks, excluded", mask_ids)


def _list_file_images(file_id: str, path: str | Path) -> ImageAliases:
    """Return the id of each image in a file. The file's own id is an alias of all its sub-images."""
    return {join_image_id(file_id, fragment): [file_id] if fragment else [] for fragment in list_fragments(path)}


def _find_case_conflicts(entries: list[ImageEntry]) -> list[str]:
    spellings = defaultdict(list)
    for label in sorted({entry.label for entry in entries if entry.label}):
        spellings[label.casefold()].append(label)
    return [" and ".join(labels) for labels in spellings.values() if len(labels) > 1]
