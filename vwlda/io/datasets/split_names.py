"""Recognition of the common spellings of the train, validation and test splits in directory names and table cells."""

import re

SPLITS = ("train", "val", "test")
_SPLIT_NAME_PATTERN = re.compile(r"(?:(train|test)(?:ing)?|(val)(?:id|idate|idation)?)(?:[ _-]?(?:set|data|images))?")
# Only `extract_split_name` accepts these, since its callers have other evidence that the name denotes a split.
_AMBIGUOUS_SPLIT_ALIASES = {"trainval": "train", "dev": "val", "eval": "test", "evaluation": "test", "holdout": "test"}


def parse_split_name(name: str) -> str | None:
    """Return the member of SPLITS that the whole of `name` spells, such as "val" for `Validation set`, or None."""
    match = _SPLIT_NAME_PATTERN.fullmatch(name.strip().lower())
    return (match[1] or match[2]) if match else None


def split_identifier(name: str) -> list[str]:
    """Split `name` into lowercase words without digits: `PublicTest_2017` gives ["public", "test"]."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def extract_split_name(name: str) -> tuple[str | None, list[str]]:
    """Return the split in a name such as `seg_train` or `val2017` (None unless it is unique), and the other words."""
    parsed = [(word, parse_split_name(word) or _AMBIGUOUS_SPLIT_ALIASES.get(word)) for word in split_identifier(name)]
    splits = {split for _, split in parsed if split}
    return splits.pop() if len(splits) == 1 else None, [word for word, split in parsed if not split]
