"""The table of commands, which links each one to its options, its API function and its summary formatter."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from vwlda.cli.summaries import inference as inference_text
from vwlda.cli.summaries import learning as learning_text
from vwlda.cli.summaries import pipeline as pipeline_text
from vwlda.cli.summaries.common import Summary
from vwlda.options import analysis, evaluation, extraction, fitting, inference, pipeline
from vwlda.options.declaration import Options

SummaryFormatter = Callable[[Summary, Any], Iterable[str]]


class CommandSpec(NamedTuple):
    """The definition of one command."""

    options_class: type[Options]
    format_summary: SummaryFormatter  # Receives the result of the API function and an `options_class` instance.
    has_json_flag: bool = False
    function_name: str | None = None  # The name of the API function in `vwlda`, if it differs from the command's.


def _with_output(format_summary: Callable[[Summary, Path], Iterable[str]]) -> SummaryFormatter:
    """Adapt a formatter that takes only the output path."""
    return lambda summary, options: format_summary(summary, options.output)


COMMANDS = {
    "run": CommandSpec(pipeline.RunOptions, _with_output(pipeline_text.format_run_summary)),
    "extract": CommandSpec(extraction.ExtractOptions, _with_output(pipeline_text.format_extract_summary)),
    "codebook": CommandSpec(
        pipeline.CodebookOptions, _with_output(pipeline_text.format_codebook_summary), function_name="learn_codebook"
    ),
    "words": CommandSpec(pipeline.WordsOptions, _with_output(pipeline_text.format_words_summary)),
    "fit": CommandSpec(fitting.FitOptions, _with_output(learning_text.format_fit_summary)),
    "classify": CommandSpec(inference.ClassifyOptions, inference_text.format_classify_summary),
    "infer": CommandSpec(inference.InferOptions, inference_text.format_infer_summary),
    "report": CommandSpec(
        inference.ReportOptions, lambda _, options: [f"Report in {options.output}"], function_name="write_report"
    ),
    "similar": CommandSpec(analysis.SimilarOptions, inference_text.format_similar_summary, has_json_flag=True),
    "group": CommandSpec(analysis.GroupOptions, inference_text.format_group_summary, has_json_flag=True),
    "check": CommandSpec(analysis.CheckOptions, inference_text.format_check_summary, has_json_flag=True),
    "score": CommandSpec(evaluation.ScoreOptions, learning_text.format_score_summary, has_json_flag=True),
    "sample": CommandSpec(evaluation.SampleOptions, _with_output(pipeline_text.format_words_summary)),
    "tune": CommandSpec(evaluation.TuneOptions, learning_text.format_tune_summary, has_json_flag=True),
    "evaluate": CommandSpec(evaluation.EvaluateOptions, learning_text.format_evaluate_summary, has_json_flag=True),
    "export": CommandSpec(pipeline.ExportOptions, _with_output(pipeline_text.format_export_summary)),
    "info": CommandSpec(
        pipeline.InfoOptions, lambda summary, _: pipeline_text.format_nested_dict(summary), has_json_flag=True
    ),
}
