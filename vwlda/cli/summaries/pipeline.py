"""Summaries of `run`, of the stages before `fit` (`extract`, `codebook`, `words`), and of `export` and `info`."""

from pathlib import Path

from vwlda.cli.summaries.common import Lines, Summary, format_count, format_list, format_skipped_and_empty, get_row_noun
from vwlda.cli.summaries.inference import format_check_headline, format_group_headline, format_predictions
from vwlda.cli.summaries.learning import format_fit_summary
from vwlda.options.acquisition import Length
from vwlda.options.bands import RGB_BAND_COUNT


def format_run_summary(summary: Summary, output: Path) -> Lines:
    """Yield the summary of each stage. If there are held-out labels, the last line is the accuracy."""
    yield from format_extract_summary(summary["features"], output / "features")
    yield from format_codebook_summary(summary["codebook"], output / "codebook.npz")
    yield from format_words_summary(summary["words"], output / "words.parquet")
    yield from format_fit_summary(summary["model"], output / "model.npz")
    yield format_group_headline(summary["groups"], output / "groups.csv")
    yield format_check_headline(summary["checks"], output / "checks.csv")
    if summary["reused"]:
        yield f"Up to date, and not recomputed: {', '.join(summary['reused'])}"
    yield f"Report in {output / 'report.html'}"
    if "predictions" in summary:
        predictions = summary["predictions"] | {"n_empty": 0}  # The summary of `words` has reported the empty images.
        yield from format_predictions(predictions, output / "predictions.csv", should_list_classes=False)


def format_extract_summary(summary: Summary, output: Path) -> Lines:
    """Yield the numbers of images by class and split, and the preprocessing that was applied."""
    n_images, n_reused = summary["n_images"], summary["n_reused"]
    details = f"{n_images - n_reused:,} extracted, {n_reused:,} reused; {summary['bytes'] / 1e6:,.0f} MB"
    yield f"Features of {format_count(n_images, 'image')} ({details}) in {output}"
    if classes := summary["classes"]:
        class_sizes = format_list(f"{name} ({count:,})" for name, count in classes.items())
        yield f"  {format_count(len(classes), 'class')}: {class_sizes}"
    if summary["n_unlabelled"]:
        yield f"  {format_count(summary['n_unlabelled'], 'image')} with no label" if classes else "  No labels"
    splits = summary["splits"]
    yield f"  Split: {', '.join(f'{splits[name]:,} {name}' for name in ('train', 'val', 'test') if name in splits)}"
    yield from _format_preprocessing(summary)
    if summary["n_first_frames"]:
        yield f"  Used the first frame of {format_count(summary['n_first_frames'], 'animated or multi-page file')}"
    yield from format_skipped_and_empty(summary)


def _format_preprocessing(summary: Summary) -> Lines:
    """Yield the pixel size, windows, bands and intensity ranges of an extraction, where they apply."""
    settings = summary["extraction"]
    if pixel_size := settings.get("model_pixel_size"):
        yield f"  Pixel size: {Length(*pixel_size)}. Images with another pixel size are resampled to it"
    if summary["n_windows"]:
        window_side = settings.get("window") or settings["usual_side"]
        windows = f"{format_count(summary['n_windows'], 'window')} of {window_side:,} pixels"
        yield f"  Read {format_count(summary['n_in_windows'], 'large image')} as {windows} (--window)"
    if bands := settings.get("bands"):
        yield f"  Bands: {', '.join(map(str, bands))}"
    elif band_counts := settings.get("band_counts"):
        layouts = ["grayscale or RGB" if count == RGB_BAND_COUNT else f"all {count}" for count in band_counts]
        yield f"  Bands: {'; '.join(layouts)}. The first three are displayed (--bands)"
    for _, black_levels, white_levels in settings.get("scales", ()):
        ranges = [f"{low:g} to {high:g}" for low, high in zip(black_levels, white_levels, strict=True)]
        description = ranges[0] if len(set(ranges)) == 1 else f"{format_list(ranges)}, by band"
        yield f"  Intensity range for all images: {description}"


def format_codebook_summary(summary: Summary, output: Path) -> Lines:
    """Yield the size of the codebook and of its training sample, and the number of words per descriptor."""
    images = format_count(summary["n_images"], f"training {get_row_noun(summary)}")
    descriptors = format_count(summary["n_descriptors"], "descriptor")
    yield f"Codebook of {format_count(summary['n_words'], 'word')}, from {descriptors} of {images}, in {output}"
    yield f"  {', '.join(f'{name} ({count:,})' for name, count in summary['channels'].items())}"
    if summary.get("orientation") == "any":
        yield "  The words are invariant to 90-degree rotations and reflections (--orientation any)"


def format_words_summary(summary: Summary, output: Path) -> Lines:
    """Yield the size of the word table that `words` or `sample` wrote."""
    images = format_count(summary["n_images"], get_row_noun(summary))
    yield f"Words of {images} ({format_count(summary['n_tokens'], 'token')}) in {output}"
    yield from format_skipped_and_empty(summary)


def format_export_summary(summary: Summary, output: Path) -> Lines:
    """Yield the locations of the LDA-C file and its vocabulary file."""
    yield f"Exported {summary['n_images']:,} images to {output}, and the vocabulary to {summary['vocabulary']}."


def format_nested_dict(summary: Summary, indent: str = "") -> Lines:
    """Yield a "key: value" line for each non-empty entry of `summary`, indenting nested dicts."""
    for key, value in summary.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{key}:"
            yield from format_nested_dict(value, f"{indent}  ")
        elif isinstance(value, list | tuple) and value:
            yield f"{indent}{key}: {format_list(value)}"
        elif value not in (None, [], {}):
            yield f"{indent}{key}: {value}"
