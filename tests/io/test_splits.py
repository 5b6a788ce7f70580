"""Holdout splits, and the training samples of `evaluate`."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vwlda.errors import SettingError, VwldaError
from vwlda.io.datasets.splits import assign_holdout_splits, sample_training_mask

LABELS = ["a"] * 50 + ["b"] * 10 + ["c"] * 2 + ["d", None]
GROUPS = [f"image {index}" for index in range(len(LABELS))]


def sample_test_set(labels=LABELS, groups=GROUPS, fraction=0.2, seed=0):
    splits = assign_holdout_splits(labels, [None] * len(labels), groups, fraction, seed)
    return {group: label for group, label, split in zip(groups, labels, splits, strict=True) if split == "test"}


@pytest.mark.parametrize(
    ("fraction", "expected_counts"), [(0.2, {"a": 10, "b": 2}), (0.99, {"a": 49, "b": 9, "c": 1}), (0, {})]
)
def test_holdout_is_stratified_and_leaves_a_training_image_per_class(fraction, expected_counts):
    assert Counter(sample_test_set(fraction=fraction).values()) == expected_counts


def test_holdout_depends_on_the_seed_and_not_on_row_order():
    assert sample_test_set() == sample_test_set(LABELS[::-1], GROUPS[::-1])
    assert sample_test_set() != sample_test_set(seed=1)


def test_adding_an_image_reassigns_no_more_than_one_other():
    for index in range(30):
        test_set = sample_test_set([*LABELS, "a"], [*GROUPS, f"new {index}"])
        assert len((sample_test_set().keys() ^ test_set.keys()) - {f"new {index}"}) <= 1


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "c", None]), st.sampled_from("uvwxyz"))), st.floats(0, 0.99))
def test_groups_stay_together_and_every_class_has_training_rows(rows, fraction):
    labels, groups = [label for label, _ in rows], [group for _, group in rows]
    splits = assign_holdout_splits(labels, [None] * len(rows), groups, fraction, 0)
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups))
    assert {label for label, split in zip(labels, splits, strict=True) if split == "train"} >= set(labels) - {None}


def test_predefined_test_set_gains_only_its_duplicates():
    splits = assign_holdout_splits(["a"] * 4, ["test", None, None, None], "xxyz", 0.5, 0)
    assert splits == ["test", "test", "train", "train"]


def test_predefined_splits_are_preserved():
    assert assign_holdout_splits(["a"] * 9, ["train"] * 8 + ["val"], "stuvwxyz1", None, 0) == ["train"] * 8 + ["val"]
    assert assign_holdout_splits(["a"] * 2, ["train", "test"], "xx", 0.5, 0) == ["train", "test"]


def test_unlabelled_test_set_does_not_prevent_a_holdout():
    splits = assign_holdout_splits([None, *"aaaa"], ["test", None, None, None, None], "vwxyz", 0.25, 0)
    assert Counter(splits[1:]) == {"train": 3, "test": 1}


@pytest.mark.parametrize("fraction", [-0.1, 1, float("nan")])
def test_invalid_fraction_is_rejected(fraction):
    with pytest.raises(SettingError, match="--test-fraction"):
        sample_test_set(fraction=fraction)


def test_training_mask_selects_a_fixed_count_per_class():
    labels, groups = [*LABELS[:60], None], GROUPS[:61]
    mask = sample_training_mask(labels, groups, 9, 0)
    assert (mask.dtype, mask[:50].sum(), mask[50:60].sum(), mask[60]) == (bool, 9, 9, False)
    assert sample_training_mask(labels[::-1], groups[::-1], 9, 0).tolist() == mask[::-1].tolist()
    assert sample_training_mask(labels, groups, 9, 1).tolist() != mask.tolist()
    assert sample_training_mask(labels * 2, groups * 2, 9, 0).tolist() == mask.tolist() * 2


def test_training_mask_error_names_the_classes_that_are_too_small():
    with pytest.raises(VwldaError, match=r"--train-per-class 10 .* d has 1, c has 2, b has 10"):
        sample_training_mask(LABELS, GROUPS, 10, 0)
    with pytest.raises(VwldaError, match="No image has a label"):
        sample_training_mask([None], ["x"], 1, 0)


@pytest.mark.parametrize("split", ["train", "test"])
def test_explicit_fraction_divides_the_only_split(split):
    splits = assign_holdout_splits(LABELS[:60], [split] * 60, GROUPS[:60], 0.3, 0)
    assert Counter(splits) == {"train": 42, "test": 18}


def test_fraction_is_ignored_with_a_warning_if_a_test_set_exists(caplog):
    assert assign_holdout_splits("aaaa", ["train"] * 3 + ["test"], "wxyz", 0.5, 0) == ["train"] * 3 + ["test"]
    assert "--test-fraction 0.5 is not used" in caplog.text


@pytest.mark.parametrize(
    ("per_class", "n_unlabelled", "n_test"), [(3, 200, 0), (3, 0, 0), (10, 200, 0), (10, 0, 12), (20, 200, 24)]
)
def test_default_holdout_is_skipped_when_labels_are_scarce(per_class, n_unlabelled, n_test):
    labels = [*"abcdef" * per_class, *[None] * n_unlabelled]
    assert len(sample_test_set(labels, list(map(str, range(len(labels)))), None)) == n_test


@pytest.mark.parametrize("seed", range(5))
def test_fraction_counts_rows_and_not_groups(seed):
    groups = ["long burst"] * 40 + [f"pair {index // 2}" for index in range(60)]
    assert assign_holdout_splits(["a"] * 100, [None] * 100, groups, None, seed).count("test") == 20
