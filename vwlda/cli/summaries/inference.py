"""Summaries of the commands that apply a fitted model: `classify`, `infer`, `similar`, `group` and `check`."""

from pathlib import Path

from vwlda.cli.summaries.common import (
    MAX_LISTED_ITEMS,
    Lines,
    Summary,
    format_count,
    format_list,
    format_metric,
    format_skipped_and_empty,
    format_table,
)
from vwlda.options.analysis import CheckOptions, GroupOptions, SimilarOptions
from vwlda.options.inference import ClassifyOptions, InferOptions


def format_classify_summary(summary: Summary, options: ClassifyOptions) -> Lines:
    """Yield the predictions that the summary lists, the metrics and the location of the class maps."""
    if summary["answers"]:
        unknown_images, rows = set(summary["unknown"]), []
        shares = summary["maps"]["unknown_shares"] if summary["maps"] else {}
        for image, label, confidence in summary["answers"]:
            suffix = " (unknown)" if image in unknown_images else ""
            share_cells = [f"{shares[image]:.1%}" if image in shares else ""] if shares else []
            rows.append((image, label + suffix if label else "(no words)", f"{confidence:.3f}", *share_cells))
        header = "image", "predicted", "confidence", *(["unknown in map"] if shares else [])
        yield from format_table(header, rows, n_left_aligned=2)
    yield from format_predictions(summary, options.output, should_list_classes=True)
    if options.maps and (maps := summary["maps"]):
        yield f"Class maps of {format_count(maps['n_maps'], 'image')} in {options.maps}, with a legend in classes.csv"
        yield f"  Unknown: {maps['unknown_share']:.1%} of the mapped pixels resemble none of the classes"
        if maps["chip"]:
            yield f"  Images much larger than the training images are classified in {maps['chip']:,}-pixel windows"
        if maps["not_drawn"]:
            yield f"  No map for: {format_list(maps['not_drawn'])}"


def format_predictions(summary: Summary, output: Path | None, should_list_classes: bool) -> Lines:
    """Yield the location of the predictions and the held-out metrics, optionally with a table of the classes."""
    if output:
        yield f"Predictions for {format_count(summary['n_images'], 'image')} in {output}"
    yield from format_skipped_and_empty(summary)
    if summary["n_unknown"]:
        yield f"  Unknown class: {format_count(summary['n_unknown'], 'image')} (expected false positive rate 2%)"
    if metrics := summary["metrics"]:
        if summary["unknown_classes"]:
            yield f"  Classes without training images, counted as errors: {format_list(summary['unknown_classes'])}"
        if should_list_classes:
            yield from _format_per_class_table(metrics)
        yield from _format_accuracy(metrics)
    elif summary["n_labelled"]:
        yield "  No held-out accuracy: every labelled image was used for training"


def _format_per_class_table(metrics: Summary) -> Lines:
    """Yield the metrics of each class, with its row of the confusion matrix unless there are too many classes."""
    n_classes = len(metrics["classes"])
    has_matrix = n_classes <= MAX_LISTED_ITEMS
    header = ["class", "images", "accuracy", "precision", *(map(str, range(n_classes)) if has_matrix else ())]
    rows = []
    for index, (name, scores) in enumerate(metrics["per_class"].items()):
        rates = format_metric(scores["accuracy"]), format_metric(scores["precision"])
        counts = metrics["confusion_matrix"][index] if has_matrix else ()
        rows.append((f"{index:2} {name}", scores["n_images"], *rates, *(count or "." for count in counts)))
    note = "Numbered columns are the predicted classes." if has_matrix else "--metrics writes the confusion matrix."
    yield from ("", *format_table(header, rows, n_left_aligned=1), note, "")


def _format_accuracy(metrics: Summary) -> Lines:
    """Yield the accuracy of each feature subset and image subset, and then the overall "Accuracy" line."""
    yield f"On {format_count(metrics['n_images'], 'held-out image')} ({metrics['n_seen']:,} used in training, omitted):"
    subsets = {"from parts alone": metrics.get("parts_alone"), "from words alone": metrics.get("words_alone")}
    if n_duplicates := metrics.get("n_near_copies"):
        subsets[f"without near-duplicates of training images ({n_duplicates:,})"] = metrics["without_near_copies"]
    if len(metrics["by_split"]) > 1:
        subsets |= {f"{split} split": scores for split, scores in metrics["by_split"].items()}
    for name, scores in subsets.items():
        if scores:
            yield f"  {name}: accuracy {scores['accuracy']:.1%}, mean per class {scores['mean_class_accuracy']:.1%}"
    yield f"Accuracy {metrics['accuracy']:.1%}; mean per-class accuracy {metrics['mean_class_accuracy']:.1%}"


def format_infer_summary(summary: Summary, options: InferOptions) -> Lines:
    """Yield the numbers of parts and images, and the location of each output."""
    parts, images = format_count(summary["n_parts"], "part"), format_count(summary["n_images"], "image")
    objects = f", merged into {format_count(summary['n_objects'], 'object')}" if summary["maps"] else ""
    yield f"Inferred {parts} in {images}{objects}"
    outputs = {"Proportions": options.output, "Tokens": options.tokens, "Maps": options.maps, "Areas": options.areas}
    yield from (f"  {name} in {path}" for name, path in outputs.items() if path)
    if summary["maps"] and summary["maps"]["not_drawn"]:
        yield f"  No map for: {format_list(summary['maps']['not_drawn'])}"
    yield from format_skipped_and_empty(summary)


def format_similar_summary(summary: Summary, options: SimilarOptions) -> Lines:
    """Yield the location of the neighbor table, or the matches if no table was written."""
    if options.output:
        queries = format_count(summary["n_queries"], "image")
        yield f"Neighbors of {queries}, among {format_count(summary['n_images'], 'image')}, in {options.output}"
    else:
        rows = [(match["image"], match["label"] or "", f"{match['score']:.3f}") for match in summary["matches"]]
        yield from format_table(("image", "label", "score"), rows, n_left_aligned=2)
    yield from format_skipped_and_empty(summary)


def format_group_headline(summary: Summary, output: Path | None) -> str:
    """Return the first line of the summary of `group`, which `run` also prints."""
    location = f" in {output}" if output else ""
    return f"{format_count(summary['n_groups'], 'group')} of {format_count(summary['n_images'], 'image')}{location}"


def format_group_summary(summary: Summary, options: GroupOptions) -> Lines:
    """Yield the size and most typical image of each cluster. The list is truncated if a table was written."""
    yield format_group_headline(summary, options.output)
    clusters = summary["groups"][: 2 * MAX_LISTED_ITEMS] if options.output else summary["groups"]
    rows = [(cluster["group"], cluster["typical"][0], cluster["n_images"]) for cluster in clusters]
    yield from format_table(("group", "most typical", "images"), rows, n_left_aligned=2, indent="  ")
    if options.links:
        yield f"Links in {options.links}: rename its subdirectories, and `vwlda run` uses them as classes"
    yield from format_skipped_and_empty(summary)


def format_check_headline(summary: Summary, output: Path | None) -> str:
    """Return the first line of the summary of `check`, which `run` also prints."""
    counts = [format_count(summary["n_odd"], "outlier"), f"{summary['n_copies']:,} with near-duplicates"]
    if summary["n_labelled"]:
        counts.append(format_count(summary["n_doubted"], "likely label error"))
    location = f" in {output}" if output else ""
    return f"Checks of {format_count(summary['n_images'], 'image')}{location}: {', '.join(counts)}"


def format_check_summary(summary: Summary, options: CheckOptions) -> Lines:
    """Yield the top outliers, near-duplicate sets and label errors. Table headers are the output's column names."""
    yield format_check_headline(summary, options.output)
    if outliers := [(row["image"], row["odd_in"], f"{row['oddness']:.2f}") for row in summary["oddest"]]:
        yield "Highest anomaly scores (oddness; above 1 is an outlier):"
        yield from format_table(("image", "odd_in", "oddness"), outliers, n_left_aligned=2, indent="  ")
    if summary["copies"]:
        yield f"Largest of {format_count(summary['n_sets_of_copies'], 'set')} of near-duplicates:"
        yield from (f"  {format_list(images)}" for images in summary["copies"])
    if errors := [(row["image"], row["label"], row["suggested"], f"{row['doubt']:.1f}") for row in summary["doubted"]]:
        yield "Highest label error scores (doubt):"
        yield from format_table(("image", "label", "suggested", "doubt"), errors, n_left_aligned=3, indent="  ")
    if options.maps:
        yield f"Anomaly maps in {options.maps}"
    yield from format_skipped_and_empty(summary)
