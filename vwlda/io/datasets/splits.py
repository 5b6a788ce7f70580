"""Seeded, stratified and grouped train/test splits, for the holdout set of `extract` and for `evaluate`.

Each row has a group key, which it shares with its near-duplicates and with the other windows of its image. Groups are
ranked by a hash of the seed and that key, which is derived from the pixels. A split is therefore independent of file
names and order, and adding an image reassigns few others.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np

from vwlda.core.hashing import rank_by_seeded_hash
from vwlda.core.messages import format_examples
from vwlda.errors import VwldaError
from vwlda.io.datasets.split_names import SPLITS
from vwlda.options.declaration import require_range
from vwlda.options.extraction import DEFAULT_TEST_FRACTION, require_test_fraction

# If most images are unlabelled, a default test set below this size is not held out, to keep the labels for training.
_MIN_TEST_IMAGES = 20

logger = logging.getLogger(__name__)


def assign_holdout_splits(
    labels: Sequence[str | None], splits: Sequence[str | None], groups: Sequence[str], fraction: float | None, seed: int
) -> list[str]:
    """Return `splits` with every None replaced, holding out about `fraction` of each class as the test set.

    The rows of a group get the same split, unless `splits` already separates them. Nothing is held out if `splits` has
    a labelled test set. A `fraction` of None means DEFAULT_TEST_FRACTION, and never reassigns a row of `splits`.
    """
    if fraction is not None:
        require_test_fraction(fraction)
        splits = _clear_overridden_splits(fraction, labels, splits)
    # A group that spans several splits counts as the first in SPLITS, since training has then seen its image.
    rows = list(zip(groups, splits, strict=True))
    group_splits = {group: name for name in reversed(SPLITS) for group, split in rows if split == name}
    labelled_splits = [split for label, split in zip(labels, splits, strict=True) if label is not None]
    if fraction != 0 and None in labelled_splits and "test" not in labelled_splits:
        classes = _rank_groups_by_class(labels, groups, seed).values()
        test_groups = _sample_test_groups(classes, group_splits, fraction or DEFAULT_TEST_FRACTION)
        n_test_rows = sum(size for sizes in classes for group, size in sizes.items() if group in test_groups)
        has_few_labels = fraction is None and 2 * len(labelled_splits) < len(labels)
        if n_test_rows >= max(len(classes), _MIN_TEST_IMAGES if has_few_labels else 0):
            group_splits |= dict.fromkeys(test_groups, "test")
        else:
            logger.info("Too few distinct labelled images to hold out a test set, so all are used for training.")
    return [split or group_splits.get(group, "train") for group, split in rows]


def _clear_overridden_splits(
    fraction: float, labels: Sequence[str | None], splits: Sequence[str | None]
) -> Sequence[str | None]:
    """Replace with None the split that an explicit `fraction` divides: the only labelled one, or else "train"."""
    labelled_splits = {split for label, split in zip(labels, splits, strict=True) if label is not None}
    if not labelled_splits or ("test" in labelled_splits and len(labelled_splits) > 1):
        reason = "the data set already has a test split" if labelled_splits else "no image has a label"
        logger.warning("--test-fraction %g is not used: %s.", fraction, reason)
        return splits
    overridden_splits = labelled_splits if len(labelled_splits) == 1 else {"train"}
    return [None if split in overridden_splits else split for split in splits]


def _sample_test_groups(classes: Collection[dict[str, int]], fixed_splits: dict[str, str], fraction: float) -> set[str]:
    """Greedily select the test groups of each class, in rank order, and reserve one group per class for training.

    Each of `classes` maps groups to row counts. The groups in `fixed_splits` keep their splits.
    """
    group_splits = dict(fixed_splits)
    for sizes in classes:
        unassigned_groups = [group for group in sizes if group not in group_splits]
        if unassigned_groups and all(group_splits.get(group) != "train" for group in sizes):
            group_splits[unassigned_groups[-1]] = "train"
    for sizes in classes:
        quota = fraction * sum(sizes.values())
        if quota < 1:
            continue
        remaining = quota - sum(size for group, size in sizes.items() if group_splits.get(group) == "test")
        # The first pass adds the groups that fit. The second adds one that overshoots by no more than the shortfall.
        for max_ratio in (1, 2):
            for group, size in sizes.items():
                if group not in group_splits and size <= max_ratio * remaining:
                    group_splits[group] = "test"
                    remaining -= size
    return {group for group, split in group_splits.items() if split == "test"}


def sample_training_mask(labels: Sequence[str | None], groups: Sequence[str], per_class: int, seed: int) -> np.ndarray:
    """Return a boolean mask of the labelled rows of `per_class` groups of each class.

    Raise VwldaError if that leaves a class without a test group.
    """
    require_range("--train-per-class", per_class, 1)
    classes = _rank_groups_by_class(labels, groups, seed)
    if not classes:
        raise VwldaError("No image has a label. Put the images in class directories, or pass --labels.")
    selected = {group for sizes in classes.values() for group in islice(sizes, per_class)}
    exhausted_classes = sorted((len(sizes), label) for label, sizes in classes.items() if selected.issuperset(sizes))
    if exhausted_classes:
        counts = format_examples([f"{label} has {count:,}" for count, label in exhausted_classes])
        raise VwldaError(
            f"--train-per-class {per_class:,} leaves a class with no test image; of distinct images, {counts}. "
            "Lower it, or add images."
        )
    return np.array([label is not None and group in selected for label, group in zip(labels, groups, strict=True)])


def _rank_groups_by_class(labels: Sequence[str | None], groups: Sequence[str], seed: int) -> dict[str, dict[str, int]]:
    """Return the row count of each group of each class. Classes are sorted by label, and groups by seeded hash."""
    classes: dict[str, Counter[str]] = defaultdict(Counter)
    for index in rank_by_seeded_hash(groups, seed, "split"):
        if (label := labels[index]) is not None:
            classes[label][groups[index]] += 1
    return {label: dict(sizes) for label, sizes in sorted(classes.items())}
