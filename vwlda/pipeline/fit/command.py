"""The `fit` command, the fourth stage: a word table to a model file.

The model file holds the part model, its hierarchy of objects, a classifier if there are labels, and the reference
statistics of the training images.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vwlda import __version__, limits
from vwlda.core.batch import WordBatch, parse_pixel_hashes
from vwlda.core.corpus import Corpus
from vwlda.core.session import get_executor, run_in_background
from vwlda.errors import SettingError, VwldaError
from vwlda.io.formats import fingerprints
from vwlda.io.formats.checkpoint import FileCheckpoint, delete_checkpoint
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.io.formats.file_types import detect_input_type
from vwlda.io.formats.header import create_header
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.outputs import create_temp_directory, require_writable_output
from vwlda.io.loaders.word_dataset import WordDataset, open_dataset
from vwlda.models import get_model_class
from vwlda.models.base import PartModel, TrainingContext
from vwlda.models.iteration import Checkpoint
from vwlda.options.common import CodebookSizeOptions
from vwlda.options.extraction import FeatureExtractionOptions
from vwlda.options.fitting import FitOptions, FitSettings, TrainingOptions
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.codebook import fit_codebook_file
from vwlda.pipeline.extract import open_feature_store
from vwlda.pipeline.fit.classifier import open_classifier_trainer
from vwlda.pipeline.fit.initialization import has_same_vocabulary, initialize_parts, require_warm_start_compatible
from vwlda.pipeline.fit.reference import fit_reference
from vwlda.pipeline.words import encode_and_write_words
from vwlda.segmentation.dendrogram import Dendrogram
from vwlda.segmentation.segmenter import build_dendrogram_from_topics
from vwlda.segmentation.training import PartInitialization

logger = logging.getLogger(__name__)

# `run` warm-starts from its previous model if the two fits have at least this fraction of their images in common.
_MIN_WARM_START_OVERLAP = 0.5


@declare_command(FitOptions)
def fit(options: FitOptions) -> Summary:
    get_model_class(options.model).validate_settings(options)
    require_writable_output(options.output, "model", options.input, options.codebook)
    codebook_file = CodebookFile.from_file(options.codebook) if options.codebook else None
    warm_start = ModelFile.from_file(options.like) if options.like else None
    n_words = options.words
    if warm_start:
        require_warm_start_compatible(warm_start, options)
        if not (codebook_file or n_words):
            codebook_file, n_words = _get_warm_start_vocabulary(warm_start, options.input)
    with open_training_dataset(options.input, options.output, n_words, options.seed, codebook_file) as dataset:
        return fit_and_write_model(dataset, options.output, options, warm_start)


def _get_warm_start_vocabulary(warm_start: ModelFile, path: Path) -> tuple[CodebookFile | None, int | None]:
    """Return the codebook of `warm_start`, or else its vocabulary size, if it applies to the input at `path`."""
    input_type = detect_input_type(path)
    if not warm_start.codebook:
        return None, warm_start.model.n_words if input_type in ("words", "lda-c") else None
    settings = warm_start.codebook.codebook.settings
    has_same_features = input_type == "features" and FeatureStore.from_directory(path).settings == settings
    return warm_start.codebook if input_type == "images" or has_same_features else None, None


@contextmanager
def open_training_dataset(
    path: Path, temp_sibling_path: Path | None, n_words: int | None, seed: int, codebook: CodebookFile | None = None
) -> Iterator[WordDataset]:
    """Yield the input at `path` as a word table. Missing stages run with their defaults in a temporary directory."""
    input_type = detect_input_type(path)
    if codebook and n_words not in (None, codebook.codebook.n_words):
        mismatch = f"--words is {n_words:,}, but the codebook has {codebook.codebook.n_words:,}"
        raise SettingError(f"{mismatch}; give one of them.")
    if input_type in ("words", "lda-c"):
        dataset = open_dataset(path, codebook, n_words)
        if not dataset.codebook and _is_computed_from_images(dataset):
            logger.warning("%s has no codebook, so its model cannot read images. Give `fit` the --codebook.", path)
        yield dataset
        return
    n_words = CodebookSizeOptions(words=n_words).words  # Validate --words before extraction.
    options, settings = FeatureExtractionOptions(seed=seed), codebook.codebook.settings if codebook else None
    with (
        open_feature_store(path, options, settings, temp_sibling_path, is_single_pass=True) as store,
        create_temp_directory(temp_sibling_path) as temp_directory,
    ):
        table_path = temp_directory / "words.parquet"
        encode_and_write_words(store, codebook or fit_codebook_file(store, n_words, seed), table_path)
        yield open_dataset(table_path)


def _is_computed_from_images(dataset: WordDataset) -> bool:
    return "fisher_vectors" in dataset.columns or bool(dataset.load_image_table().pixel_hashes.any())


def fit_and_write_model(
    dataset: WordDataset, output: Path, options: TrainingOptions, warm_start: ModelFile | None = None
) -> Summary:
    """Fit a model and its training reference to `dataset`, write them to `output`, and return the header.

    An interrupted fit of the same table with the same options resumes from its checkpoint.
    """
    settings, table_hash = options.convert_to(FitSettings), fingerprints.hash_files(dataset.path)
    warm_start_hash = warm_start and fingerprints.hash_arrays(warm_start.model.to_arrays())
    fit_inputs = __version__, table_hash, dataset.n_words, settings.to_header(), options.all, warm_start_hash
    checkpoint = FileCheckpoint(output, fingerprints.hash_values(*fit_inputs))
    training_dataset = dataset.with_row_mask(dataset.load_image_table().is_training | options.all)
    with run_in_background(partial(fit_reference, training_dataset)) as wait_for_reference:
        model_file = fit_model_file(dataset, settings, options.all, checkpoint, output, warm_start)
        model_file = replace(model_file, reference=wait_for_reference())
    model_file.header["made_from"] = table_hash
    model_file.write_file(output)
    delete_checkpoint(output)
    return model_file.header


def fit_model_file(
    dataset: WordDataset,
    settings: FitSettings,
    should_use_all_splits: bool = False,
    checkpoint: Checkpoint | None = None,
    temp_sibling_path: Path | None = None,
    warm_start: ModelFile | None = None,
) -> ModelFile:
    """Fit the part model, its dendrogram and its classifier to the training rows of `dataset`."""
    model_class, rows = get_model_class(settings.model), dataset.load_image_table()
    row_mask = rows.is_training | should_use_all_splits
    if not row_mask.any():
        raise VwldaError("There are no training images: all are test or validation images. Add some, or give --all.")
    dataset, rows = dataset.with_row_mask(row_mask), rows.select_rows(row_mask)
    classes = _resolve_training_classes(rows.classes, model_class)
    with open_classifier_trainer(dataset, classes, model_class, settings.seed, temp_sibling_path) as trainer:
        initialization = initialize_parts(dataset, rows, classes, settings, warm_start)
        prototypes = initialization.prototypes if initialization else None
        if dataset.has_source_images and not prototypes:
            settings = model_class.resolve_image_settings(settings, len(rows))
        loader = _TrainingBatchLoader(dataset, classes, _resolve_training_columns(dataset, settings))
        context = TrainingContext(
            loader.iter_batches,
            dataset.n_words,
            len(classes),
            get_executor(),
            checkpoint or Checkpoint(),
            duplicate_groups=rows.split_group_ids,
            record_out_of_fold=trainer.record_out_of_fold,
        )
        model, fit_stats, dendrogram = _fit_model_and_dendrogram(context, settings, initialization)
        classifier, cv_results = trainer.train_classifier(model)
    codebook_file = dataset.codebook
    header = create_header(
        "model",
        settings={**settings.to_header(), "all": should_use_all_splits},
        n_words=model.n_words,
        n_parts=model.n_parts,
        n_objects=dendrogram.n_objects,
        n_images=len(rows),
        n_tokens=int(loader.word_counts.sum()),
        classes=classes if classifier else [],
        fit=fit_stats | {"from_regions": bool(prototypes), "like": bool(warm_start)},
        lineage=warm_start.model_family_id if warm_start else None,
        cross_validation=cv_results,
        codebook=codebook_file and codebook_file.header,
    )
    # An image that only the codebook was fitted to also counts as seen in training.
    keys = loader.image_keys
    seen_keys = np.union1d(keys, codebook_file.training_pixel_hashes) if codebook_file else np.unique(keys)
    frequencies = (loader.word_counts + 1) / (loader.word_counts + 1).sum()
    return ModelFile(
        header, model, frequencies, seen_keys, codebook_file, classifier, prototypes=prototypes, dendrogram=dendrogram
    )


def _resolve_training_classes(classes: list[str], model_class: type[PartModel]) -> list[str]:
    """Return `classes` if there are at least two. Otherwise return no classes, or raise if the model needs labels."""
    if len(classes) > limits.MAX_CLASSES:
        raise VwldaError(f"{len(classes):,} classes are over the limit of {limits.MAX_CLASSES:,}. Try --no-labels.")
    if len(classes) > 1:
        return classes
    reason = f"the training images have only one class, {classes[0]!r}" if classes else "the training images have none"
    if model_class.needs_labels:
        raise VwldaError(f"--model {model_class.name} needs labels of two classes, and {reason}. Use --model lda.")
    if classes:
        logger.warning("The model will not classify: %s.", reason)
    return []


def _resolve_training_columns(dataset: WordDataset, settings: FitSettings) -> frozenset[str]:
    """Return the optional columns that the fit reads. Raise if `dataset` lacks one."""
    model_class = get_model_class(settings.model)
    columns = model_class.get_required_columns(settings)
    if "positions" in columns:
        dataset.require_positions(f"The {model_class.name} model" if model_class.needs_positions else "--tiles")
    if "parts" in columns - dataset.columns:
        raise VwldaError(f"--method known needs a `part` column, and {dataset.path} has none. Use another method.")
    return columns


class _TrainingBatchLoader:
    """Streams the training corpus. The first complete pass records `image_keys` and `word_counts`."""

    def __init__(self, dataset: WordDataset, classes: list[str], columns: frozenset[str]) -> None:
        self._dataset, self._classes, self._columns = dataset, classes, columns
        self.image_keys = np.empty(0, np.uint64)
        self.word_counts = np.empty(0, np.int64)

    def iter_batches(self) -> Iterator[Corpus]:
        is_first_pass = not len(self.word_counts)
        key_chunks, word_counts = [], np.zeros(self._dataset.n_words, np.int64)

        def prepare_batch(batch: WordBatch) -> tuple[Corpus, np.ndarray, np.ndarray | int]:
            corpus = replace(batch.corpus, labels=batch.rows.encode_labels(self._classes))
            return corpus, batch.index_keys, np.bincount(corpus.words, minlength=corpus.n_words) if is_first_pass else 0

        for corpus, image_keys, batch_counts in self._dataset.map_batches(
            prepare_batch, progress_label="Reading words", columns=self._columns, is_local=True
        ):
            key_chunks.append(image_keys)
            word_counts += batch_counts
            yield corpus
        if is_first_pass:
            if not word_counts.any():
                raise VwldaError("The training images have no words. Add images, or choose another --descriptor.")
            self.image_keys, self.word_counts = np.concatenate(key_chunks), word_counts


def _fit_model_and_dendrogram(
    context: TrainingContext, settings: FitSettings, initialization: PartInitialization | None
) -> tuple[PartModel, dict[str, Any], Dendrogram]:
    """Return the model, its fit statistics and the dendrogram of `initialization`, or else of the fitted topics."""
    model_class = get_model_class(settings.model)
    if initialization:
        dendrogram = initialization.dendrogram
        settings = replace(settings, parts=len(dendrogram.part_to_object), objects=dendrogram.n_objects)
        context = replace(context, initial_assignments=initialization.assigned_corpus)
        return *model_class.fit(context, settings), dendrogram
    model, fit_stats = model_class.fit(context, settings)
    dendrogram = build_dendrogram_from_topics(model, settings.objects)
    if (settings.objects or 0) > dendrogram.n_objects and not model_class.has_part_per_class:
        logger.warning("There are only %d parts, and so as many objects. Raise --parts for more.", model.n_parts)
    return model, fit_stats, dendrogram


def should_warm_start(previous: ModelFile, dataset: WordDataset, options: TrainingOptions) -> bool:
    """Return whether a fit that replaces `previous` should start from it: same settings, and mostly the same images."""
    settings, model_class = options.convert_to(FitSettings), get_model_class(options.model)
    rows = dataset.load_image_table().select_rows(dataset.load_image_table().is_training | options.all)
    compared = {name: value for name, value in settings.to_header().items() if name not in ("objects", "tiles", "beta")}
    stored = previous.header["settings"]
    if any(json.dumps(value) != json.dumps(stored.get(name, value)) for name, value in compared.items()):
        return False
    if not model_class.can_use_initial_assignments(settings) or settings.tiles not in (None, stored["tiles"]):
        return False
    needs_prototypes = bool(model_class.choose_segmentation_sizes(settings, len(rows), len(rows.classes)))
    if needs_prototypes != bool(previous.prototypes) or (settings.objects or 0) > previous.model.n_parts:
        return False
    n_common = np.isin(parse_pixel_hashes(rows.pixel_hashes), previous.training_image_keys).sum()
    has_overlap = n_common >= _MIN_WARM_START_OVERLAP * max(len(rows), previous.header["n_images"])
    return has_overlap and (needs_prototypes or has_same_vocabulary(previous, dataset))
