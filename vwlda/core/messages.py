"""Formatting of one-line warnings that quote file names."""

from collections.abc import Sequence

_MAX_EXAMPLES = 3


def escape_control_chars(text: object) -> str:
    """Return `text` as one printable line. File names may contain newlines, terminal escapes and surrogates."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def format_examples(names: Sequence[str]) -> str:
    """Join the first few `names` with commas."""
    examples = ", ".join(map(escape_control_chars, names[:_MAX_EXAMPLES]))
    return f"{examples}, ..." if len(names) > _MAX_EXAMPLES else examples


def format_warning(subject: str, names: Sequence[str]) -> list[str]:
    """Return a list of one warning with the count and examples of `names`, or an empty list if there are none."""
    return [f"{subject} ({len(names):,}): {format_examples(names)}"] if names else []
