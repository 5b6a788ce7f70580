"""Summaries of the commands that fit and measure models: `fit`, `score`, `tune` and `evaluate`."""

from pathlib import Path

from vwlda.cli.summaries.common import (
    MAX_LISTED_ITEMS,
    Lines,
    Summary,
    format_count,
    format_metric,
    format_skipped_and_empty,
    format_table,
    get_row_noun,
)
from vwlda.options.evaluation import EvaluateOptions, ScoreOptions, TuneOptions

_MAX_WORST_CLASSES = 3
# The summary key, header and format spec of each column that `tune` prints.
_TUNE_COLUMNS = (
    ("words", "words", "d"),
    ("parts", "parts", "d"),
    ("perplexity", "perplexity", ",.1f"),
    ("baseline_perplexity", "with one part", ",.1f"),
    ("stability", "stability", ".2f"),
    ("accuracy", "from parts", ".1%"),
    ("classifier_accuracy", "classifier", ".1%"),
)


def format_fit_summary(summary: Summary, output: Path) -> Lines:
    """Yield the size of the model, how its parts were obtained, and the cross-validation results."""
    settings, fit_stats = summary["settings"], summary["fit"]
    parts = format_count(summary["n_parts"], "part")
    images = format_count(summary["n_images"], get_row_noun(summary["codebook"] or {}))
    n_tiles = settings["tiles"] or 1
    tiling = f" in {n_tiles} x {n_tiles} tiles" if n_tiles > 1 else ""
    yield f"Model {settings['model']} with {parts}, from {images}{tiling}, in {output}"
    if fit_stats.get("from_regions"):
        yield f"  Parts seeded by superpixel clusters and merged into {format_count(summary['n_objects'], 'object')}"
    if fit_stats.get("like"):
        yield "  Parts and objects keep the indices of the warm-start model"
    yield from format_convergence(summary)
    yield from _format_cv_results(summary)


def format_convergence(summary: Summary) -> Lines:
    """Yield the iteration count of a fit with its convergence status, or with its multi-chain diagnostics."""
    settings, fit_stats = summary["settings"], summary["fit"]
    if not fit_stats.get("iterations"):
        return
    iterations = f"  {format_count(fit_stats['iterations'], 'iteration')} ({settings['method']})"
    if "chains_agree" in fit_stats:
        yield from _format_chain_diagnostics(fit_stats, f"{iterations}; the {fit_stats['chains']} chains")
    elif settings["iterations"] or fit_stats.get("converged") is None:
        yield iterations
    else:
        yield f"{iterations}, {'converged' if fit_stats['converged'] else 'not converged'}"


def _format_chain_diagnostics(fit_stats: Summary, subject: str) -> Lines:
    """Complete the sentence that starts with `subject` by whether the Gibbs chains agree, and add the remedy."""
    metrics = f"(R-hat {format_metric(fit_stats['r_hat'], '.2f')}, part similarity {fit_stats['part_similarity']:.0%})"
    if fit_stats["chains_agree"]:
        yield f"{subject} agree {metrics}"
    elif fit_stats.get("same_parts"):
        yield f"{subject} found the same parts, but are too short to show that they have mixed {metrics}"
        yield f"  The parts are usable. To confirm them, give --iterations {max(200, 4 * fit_stats['iterations'])}."
    else:
        yield f"{subject} do not agree: they found different parts {metrics}"
        yield "  The most probable chain was kept. For a stable solution, give fewer --parts or more --iterations."


def _format_cv_results(summary: Summary) -> Lines:
    """Yield the cross-validated accuracy of the classifier, and its least accurate classes."""
    n_classes = len(summary["classes"])
    if not n_classes:
        yield "  No classifier: it requires labels of at least two classes"
        return
    classifier = f"  Classifier for {format_count(n_classes, 'class')}, with a uniform class prior"
    # There is one entry per classifier head, and the first is the preferred head.
    cv_results: Summary = next(iter((summary["cross_validation"] or {}).values()), {})
    if cv_results.get("mean_class_accuracy") is None:
        yield f"{classifier}; too few images to cross-validate"
        return
    accuracy, mean_class_accuracy = (format_metric(cv_results[key]) for key in ("accuracy", "mean_class_accuracy"))
    yield f"{classifier}; cross-validated accuracy {accuracy}, mean per class {mean_class_accuracy}"
    per_class = cv_results["per_class"].items()
    tested = sorted((row["accuracy"], name, row["n_images"]) for name, row in per_class if row["n_images"])
    worst = [f"{name} {recall:.1%} of {count:,}" for recall, name, count in tested[:_MAX_WORST_CLASSES] if recall < 1]
    if worst:
        yield f"  Lowest cross-validated accuracy: {', '.join(worst)}"
    if n_untested := n_classes - len(tested):
        yield f"  Not cross-validated (fewer than two distinct images): {format_count(n_untested, 'class')}"


def format_score_summary(summary: Summary, options: ScoreOptions) -> Lines:
    """Yield the perplexity, then part recovery if the true parts are known, and otherwise the worst images."""
    scope = "held out from training" if summary["held_out"] else "used for training, so the estimate is optimistic"
    yield f"Perplexity {summary['perplexity']:,.2f}; with one part {summary['baseline_perplexity']:,.2f}"
    yield f"  On {format_count(summary['n_images'], 'image')} {scope}"
    yield from format_skipped_and_empty(summary)
    yield from (f"{key} {summary[key]:.6f}" for key in ("log_likelihood", "log_prior", "log_joint") if key in summary)
    if "recovery" in summary:
        yield f"Recovery {format_metric(summary['recovery'])}: tokens whose most probable part matches their true part"
        pairs = [(pair["part"], pair["true_part"], f"{pair['similarity']:.3f}") for pair in summary["pairing"]]
        yield from format_table(("part", "true part", "similarity"), pairs[:MAX_LISTED_ITEMS], n_left_aligned=0)
        if len(pairs) > MAX_LISTED_ITEMS:
            yield f"--json lists all {len(pairs):,} pairs."
    else:
        rows = [(row["image"], f"{row['perplexity']:,.1f}") for row in summary["worst"]]
        yield ""
        yield from format_table(("hardest to predict", "perplexity"), rows, n_left_aligned=1)
        yield "Cluttered images have high perplexity. To find outliers, use `vwlda check`."


def format_tune_summary(summary: Summary, options: TuneOptions) -> Lines:
    """Yield one row per candidate, and the recommended options."""
    rows = [[format_metric(row[key], spec) for key, _, spec in _TUNE_COLUMNS] for row in summary["rows"]]
    yield from format_table([header for _, header, _ in _TUNE_COLUMNS], rows, n_left_aligned=0)
    yield f"Recommended: --words {summary['recommended']['words']} --parts {summary['recommended']['parts']}"
    yield f"  {summary['reason']}"


def format_evaluate_summary(summary: Summary, options: EvaluateOptions) -> Lines:
    """Yield the protocol, and the statistics of each model's accuracy over the splits."""
    classes = format_count(summary["n_classes"], "class")
    images = format_count(summary["train_per_class"], "training image")
    yield f"Mean per-class accuracy on {classes}, {images} per class, {format_count(summary['repeats'], 'split')}"
    rows = [
        (name, *map(format_metric, (scores["mean"], scores["std"], min(scores["splits"]), max(scores["splits"]))))
        for name, scores in summary["models"].items()
    ]
    yield from format_table(("model", "mean", "std", "min", "max"), rows, n_left_aligned=1)
