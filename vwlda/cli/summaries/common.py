"""Types and formatting functions that the summaries of several commands share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vwlda.core.messages import escape_control_chars

Summary = dict[str, Any]
Lines = Iterator[str]

MAX_LISTED_ITEMS = 20  # Longer lists are truncated.


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural, such as "1 class" or "1,200 images"."""
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def format_list(items: Iterable[object]) -> str:
    """Join the first `MAX_LISTED_ITEMS` of `items` with commas, and append an ellipsis if there are more."""
    texts = list(map(str, items))
    return ", ".join(texts[:MAX_LISTED_ITEMS]) + (", ..." if len(texts) > MAX_LISTED_ITEMS else "")


def format_metric(value: float | None, format_spec: str = ".1%") -> str:
    """Format `value`, by default as a percentage. None, an undefined metric, becomes a dash."""
    return "-" if value is None else format(value, format_spec)


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], n_left_aligned: int, indent: str = ""
) -> Lines:
    """Yield a table in which the first `n_left_aligned` columns are left-aligned and the others right-aligned."""
    table = [[escape_control_chars(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    format_specs = [f"{'<' if index < n_left_aligned else '>'}{width}" for index, width in enumerate(widths)]
    for row in table:
        yield indent + "  ".join(map(format, row, format_specs)).rstrip()


def get_row_noun(summary: Summary) -> str:
    """Return "window" if the extraction settings in `summary` split images into windows, and otherwise "image"."""
    return "window" if (summary.get("extraction") or {}).get("window") else "image"


def format_skipped_and_empty(summary: Summary) -> Lines:
    """Yield the unreadable files and the number of rows without visual words, if there are any."""
    if skipped := summary.get("skipped"):
        yield f"  Skipped {format_count(len(skipped), 'unreadable file')}: {format_list(skipped)}"
    if summary.get("n_empty"):
        yield f"  {get_row_noun(summary).title()}s with no words, which keep their rows: {summary['n_empty']:,}"
