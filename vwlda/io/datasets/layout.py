"""Inference of labels and splits from the directory layout of a data set.

Three layouts are recognized, in this order: split first (`train/cat/`), class first (`cat/train/`) and classes only
(`cat/`). A name such as `train` or `valid` can be a class or a split, so its siblings and subdirectories decide.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Collection
from itertools import takewhile

from vwlda.io.datasets.split_names import extract_split_name, parse_split_name, split_identifier

PathComponents = tuple[str, ...]
# The label and split of the images directly in each directory.
Annotations = dict[PathComponents, tuple[str | None, str | None]]
# For each top-level directory, the relative paths of its subdirectories that contain images; () denotes itself.
SubdirectoryMap = dict[str, set[PathComponents]]

_UNLABELLED_DIRECTORY_NAMES = ("unlabelled", "unlabeled")
_GENERIC_IMAGE_DIRECTORY_NAMES = {"image", "images", "img", "imgs", "jpegimages", "jpg", "photos", "pictures", "data"}
_DIRECTORY_STOP_WORDS = {*_GENERIC_IMAGE_DIRECTORY_NAMES, "set", "dataset", "split", "dir", "folder", "files"}


def find_common_parent(paths: Collection[PathComponents]) -> PathComponents:
    """Return the longest common prefix of the parents of `paths`."""
    levels = zip(*(path[:-1] for path in paths), strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def is_generic_image_directory(name: str) -> bool:
    """Return whether `name` denotes images in general, as `images` and `JPEGImages` do."""
    return "".join(split_identifier(name)) in _GENERIC_IMAGE_DIRECTORY_NAMES


def infer_directory_annotations(directories: Collection[PathComponents], root_name: str) -> Annotations:
    """Return the label and split of each of `directories`, which are the relative paths that contain images.

    If there are no split directories and `root_name` is the name of a split, all images belong to that split.
    """
    # Unpacking an archive often leaves directories that only wrap the classes or splits.
    common_parent = find_common_parent(directories) if len(directories) > 1 else ()
    wrapper = tuple(takewhile(lambda name: not parse_split_name(name), common_parent))
    paths = [directory[len(wrapper) :] for directory in directories]
    root_split = parse_split_name(root_name)
    annotations = (
        _parse_split_first_layout(paths, root_split)
        or _parse_class_first_layout(paths)
        or {path: (label, root_split) for path, label in _infer_labels(paths).items()}
    )
    return {wrapper + path: annotations[path] for path in paths}


def _get_label(path: PathComponents) -> str | None:
    """Return the first component of `path` as a label."""
    if not path or path[0].lower() in _UNLABELLED_DIRECTORY_NAMES:
        return None
    # macOS and Windows encode the same accented name with different code points.
    return unicodedata.normalize("NFC", path[0])


def _infer_labels(paths: Collection[PathComponents], parent_name: str = "") -> dict[PathComponents, str | None]:
    """Label each path, skipping a sole directory with a generic name or its parent's name, as in `train/train/`."""
    top_names = {path[0] for path in paths if path}
    if len(top_names) == 1 and ((name := top_names.pop()) == parent_name or is_generic_image_directory(name)):
        nested_labels = _infer_labels({path[1:] for path in paths}, name)
        return {path: nested_labels[path[1:]] for path in paths}
    return {path: _get_label(path) for path in paths}


def _parse_split_first_layout(paths: Collection[PathComponents], root_split: str | None) -> Annotations | None:
    """Annotate a layout such as `train/cat/`, or return None if no top-level directory is a split."""
    subdirectories: SubdirectoryMap = defaultdict(set)
    for path in filter(None, paths):
        subdirectories[path[0]].add(path[1:])
    splits = _find_split_directories(subdirectories)
    if not splits or _should_treat_as_classes(splits, subdirectories, root_split):
        return None
    labels = {name: _infer_labels(subdirectories[name], name) for name in splits}
    training_labels = {label for name in splits if splits[name] == "train" for label in labels[name].values() if label}
    # In cats_train/, cats_test/, dogs_train/ and dogs_test/, the stem of each name is the class.
    stems = list(map(_strip_split_keywords, splits))
    has_class_stems = len(set(stems)) > 1 and all(stem and stems.count(stem) > 1 for stem in stems)
    # A directory outside the splits is a class only if there is no training split.
    has_training_split = "train" in splits.values()
    annotations: Annotations = {path: (None if has_training_split else _get_label(path), None) for path in paths}
    for (name, split), stem in zip(splits.items(), stems, strict=True):
        has_sole_subdirectory = len(set(map(_get_label, subdirectories[name]))) == 1
        for subpath, label in labels[name].items():
            if has_class_stems and not training_labels:
                label = stem
            elif has_sole_subdirectory and len(training_labels) > 1 and label not in training_labels:
                # A sole leaf directory, such as test/unknown/, is a class only if the training split has it.
                if _get_label(subpath) in training_labels:
                    label = _get_label(subpath)
                elif len(subpath) <= 1:
                    label = None
            annotations[name, *subpath] = label, split
    return annotations


def _strip_split_keywords(name: str) -> str:
    """Return the stem of a split directory's name: `cars` for `cars_train_images`."""
    return " ".join(word for word in extract_split_name(name)[1] if word not in _DIRECTORY_STOP_WORDS)


def _find_split_directories(subdirectories: SubdirectoryMap) -> dict[str, str]:
    """Return the split of each top-level directory that is one.

    A name that only contains a split name, such as `seg_train`, needs a sibling of another split that has the same stem
    or, if all top-level names contain a split name, at least two subdirectories in common with it.
    """
    candidates = {name: split for name in subdirectories if (split := extract_split_name(name)[0])}

    def is_split_pair(first: str, second: str) -> bool:
        common = {path[:1] for path in subdirectories[first] if path} & {path[:1] for path in subdirectories[second]}
        has_same_classes = len(common) > 1 and len(candidates) == len(subdirectories)
        has_same_stem = _strip_split_keywords(first) == _strip_split_keywords(second)
        return candidates[first] != candidates[second] and (has_same_stem or has_same_classes)

    return {
        name: split
        for name, split in candidates.items()
        if parse_split_name(name) or any(is_split_pair(name, sibling) for sibling in candidates)
    }


def _should_treat_as_classes(splits: dict[str, str], subdirectories: SubdirectoryMap, root_split: str | None) -> bool:
    """Return whether the apparent `splits` are classes, as in `bus/ car/ train/` or `valid/ invalid/`."""
    siblings = {name for name in subdirectories if name not in splits and _get_label((name,))}
    children = {path[:1] for name in splits for path in subdirectories[name]}
    has_direct_images = () in children
    distinct_splits = set(splits.values())
    if root_split and len(distinct_splits) == 1:
        return bool(siblings) or (has_direct_images and root_split not in distinct_splits)
    if not siblings or any((name,) in children for name in siblings):
        return False
    if "train" not in distinct_splits:
        return True
    if len(distinct_splits) > 1:
        return children == {()} and len(siblings) > len(splits)
    return has_direct_images or len(children) == 1 or all(parse_split_name(name) for (name,) in children)


def _parse_class_first_layout(paths: Collection[PathComponents]) -> Annotations | None:
    """Annotate a layout such as `cat/train/`, or return None if the second level does not consist of splits."""
    splits = {path: parse_split_name(path[1]) if len(path) > 1 else None for path in paths}
    distinct_splits = {split for path, split in splits.items() if path}
    # If other directories have no split, a single split name such as cat/test/ is insufficient evidence.
    if len(distinct_splits - {None}) < (2 if None in distinct_splits else 1):
        return None
    # A sole directory above the splits is the data set rather than a class, as in pets/train/cat/ next to cover.jpg.
    class_depth = 2 if len({path[0] for path, split in splits.items() if split}) == 1 else 0
    return {path: (_get_label(path[class_depth:] or path), split) for path, split in splits.items()}
