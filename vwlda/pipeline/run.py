"""The `run` command: all stages from images to results, in one output directory.

Each output is recorded with a hash of its inputs and settings, and is rebuilt only if that hash changes.
"""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from vwlda.analysis.inference import InferenceResult
from vwlda.core.batch import parse_pixel_hashes
from vwlda.errors import VwldaError
from vwlda.io.datasets.image_list import find_images
from vwlda.io.formats import fingerprints
from vwlda.io.formats.checkpoint import delete_checkpoint
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.names_file import read_legend
from vwlda.io.formats.run_directory import RunDirectory, open_run_directory
from vwlda.io.loaders.word_dataset import open_dataset
from vwlda.models import get_model_class
from vwlda.options.pipeline import RunOptions
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.check import check_images, write_check_result
from vwlda.pipeline.classify import write_metrics, write_predictions
from vwlda.pipeline.codebook import compute_codebook_cache_key, fit_codebook_file
from vwlda.pipeline.extract import extract_feature_store
from vwlda.pipeline.fit.command import fit_and_write_model, should_warm_start
from vwlda.pipeline.group import write_clusters
from vwlda.pipeline.infer import write_part_proportions
from vwlda.pipeline.inference import open_dataset_for_model
from vwlda.pipeline.words import encode_and_write_words
from vwlda.report.content import write_html_report
from vwlda.report.data import ReportData
from vwlda.report.image_encoding import get_relative_path_parts


@declare_command(RunOptions)
def run(options: RunOptions) -> Summary:
    get_model_class(options.model).validate_settings(options)
    for path in (options.images, options.names, options.labels, options.like):
        if path and not path.exists():
            raise VwldaError(f"{path} does not exist. Check the path.")
    warm_start = ModelFile.from_file(options.like) if options.like else None
    with open_run_directory(options) as directory:
        _require_known_label_source(directory, options)
        options = directory.state.restore_options(options)
        deleted_ids = directory.find_deleted_image_ids(options.images)
        summary = extract_feature_store(options.images, directory.features_directory, options, is_single_pass=True)
        if options.labels:  # The previous labels file is only forgotten once its classifier has been replaced.
            directory.record_options(options)
        directory.remove_deleted_image_maps(deleted_ids)
        store = FeatureStore.from_directory(directory.features_directory)
        table_hash = _build_word_table(directory, store, _build_codebook(directory, store, options))
        model_hash = _build_model(directory, table_hash, options, warm_start)
        model_file = ModelFile.from_file(directory.output_paths["model"])
        directory.summaries["model"] = model_file.header
        directory.names.update_for_model(model_file, warm_start)
        directory.record_options(options)
        _build_result_files(directory, model_file, [model_hash, table_hash], options)
    return {"features": summary, "reused": directory.reused_outputs, **directory.summaries}


def _require_known_label_source(directory: RunDirectory, options: RunOptions) -> None:
    """Raise if the previous model was fitted to a labels file that neither the directory nor `options` name.

    Directories before format 3 do not record that file. It is inferred from stored labels that differ from those of
    the directory names.
    """
    if options.labels or options.no_labels or directory.state.options is not None or not directory.state.model_tags:
        return
    stored_labels = {}
    with suppress(VwldaError):
        records = FeatureStore.from_directory(directory.features_directory).records
        stored_labels = {record.id: record.label for record in records}
    labels = {entry.id: entry.label for entry in find_images(options.images).entries}
    is_relabelled = any(labels.get(image_id, label) != label for image_id, label in stored_labels.items())
    classes = previous.classes if (previous := directory.read_previous_model()) else []
    if (is_relabelled and any(stored_labels.values())) or (classes and set(classes).isdisjoint(labels.values())):
        raise VwldaError(
            f"{options.output} was made with labels other than the directory names of {options.images}, and does not "
            "record their file. Nothing was changed. Give --labels FILE once, or --no-labels to drop the classifier."
        )


def _build_codebook(directory: RunDirectory, store: FeatureStore, options: RunOptions) -> str:
    """Build the codebook if it is stale, and return its file hash. A reused one loses the hashes of deleted images."""

    def write_codebook(path: Path) -> None:
        fit_codebook_file(store, options.words, options.seed).write_file(path)

    key = compute_codebook_cache_key(store, options.words, options.seed, directory.get_unmodified_path("codebook"))
    inputs = key, options.words, options.seed
    file_hash = directory.build_if_stale("codebook", write_codebook, *inputs, has_summary=False)
    codebook_file = CodebookFile.from_file(directory.output_paths["codebook"])
    directory.summaries["codebook"] = codebook_file.header
    pixel_hashes = codebook_file.training_pixel_hashes
    is_present = np.isin(pixel_hashes, parse_pixel_hashes(record.pixel_hash for record in store.records))
    if is_present.all():
        return file_hash
    codebook_file = replace(codebook_file, training_pixel_hashes=pixel_hashes[is_present])
    return directory.update_output("codebook", codebook_file.write_file)


def _build_word_table(directory: RunDirectory, store: FeatureStore, codebook_hash: str) -> str:
    """Build the word table if it is stale, and return its file hash."""

    def write_table(path: Path) -> Summary:
        codebook_file = CodebookFile.from_file(directory.output_paths["codebook"])
        return encode_and_write_words(store, codebook_file, path, directory.get_unmodified_path("words"))

    table_inputs = store.header["fingerprint"], store.header["images"], codebook_hash
    return directory.build_if_stale("words", write_table, *table_inputs)


def _build_model(directory: RunDirectory, table_hash: str, options: RunOptions, warm_start: ModelFile | None) -> str:
    """Build the model if it is stale, and return its file hash.

    Without `warm_start`, the fit starts from the previous model if that is compatible, which preserves the part ids.
    A second fit would therefore give another model, so the file must be up to date from the moment that it exists.
    """

    def write_model(path: Path) -> None:
        dataset = open_dataset(directory.output_paths["words"])
        previous = directory.read_previous_model()
        default_start = previous if previous and should_warm_start(previous, dataset, options) else None
        fit_and_write_model(dataset, path, options, warm_start or default_start)

    inputs = table_hash, options.to_header(), options.all, warm_start and warm_start.model_family_id
    file_hash = directory.build_if_stale("model", write_model, *inputs, has_summary=False)
    delete_checkpoint(directory.output_paths["model"])  # An interrupted fit to other images may have left one.
    return file_hash


def _build_result_files(directory: RunDirectory, model_file: ModelFile, hashes: list[str], options: RunOptions) -> None:
    """Build the stale result tables and the report. Each intermediate result is computed once, on first use.

    `hashes` are the file hashes of the model and of the word table.
    """
    dataset = open_dataset_for_model(model_file, directory.output_paths["words"])
    names_path = directory.names.existing_path
    names_hash = names_path and fingerprints.hash_files(names_path)  # First, so that a later edit makes outputs stale.
    legend = read_legend(names_path, model_file.segmenter.dendrogram, model_file.model_family_id)
    cluster_args = [options.groups, options.seed]
    get_checks = cache(lambda: check_images(model_file, dataset, should_run_inference=True))
    get_row_result = cache(lambda: cast(InferenceResult, get_checks().inference_result))
    get_result = cache(lambda: get_row_result().aggregate_by_image())
    get_clusters = cache(lambda: get_checks().collection.find_clusters(options.groups, options.seed))

    def write_report(path: Path) -> Summary:
        report_data = ReportData(model_file, get_row_result(), get_checks(), get_clusters())
        return write_html_report(path, report_data, dataset, legend)

    build = directory.build_if_stale
    build("parts", lambda path: write_part_proportions(path, get_result(), legend), hashes, names_hash)
    if model_file.classes:
        build("predictions", lambda path: write_predictions(path, get_result()), hashes)
        build("metrics", lambda path: write_metrics(path, get_result()), hashes)
    else:
        directory.remove_outputs("predictions", "metrics")
    build("groups", lambda path: write_clusters(path, get_checks().collection, get_clusters()), hashes, cluster_args)
    build("checks", lambda path: write_check_result(path, get_checks()), hashes)
    relative_image_root = get_relative_path_parts(directory.output_paths["report"], dataset.image_root)
    build("report", write_report, [hashes, names_hash, cluster_args, relative_image_root])
