"""`WordDataset`, through which the commands that fit or apply a model read their INPUT argument.

Images, a features directory, a word table and an LDA-C file all become the same stream of `WordBatch` objects.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from vwlda import limits
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.corpus import compute_offsets
from vwlda.core.parallel import split_range
from vwlda.core.progress import track_progress
from vwlda.core.session import get_executor
from vwlda.errors import SettingError, VwldaError
from vwlda.features import compute_image_batch_size
from vwlda.io.datasets.image_list import DEFAULT_LABEL_OPTIONS, ImageEntry, ImageList, find_images
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.formats.feature_store import FeatureStore, build_image_table
from vwlda.io.formats.file_types import detect_input_type
from vwlda.io.formats.header import wrap_read_errors
from vwlda.io.formats.lda_c import read_lda_c
from vwlda.io.loaders.chunks import ALL_COLUMNS, BatchRequest, Chunk, FeatureChunk, ImageChunk, MemoryChunk, TableChunk
from vwlda.io.loaders.dataset_stats import split_into_windows
from vwlda.io.loaders.extractor import FeatureExtractor, ImageRef, make_all_unreadable_error, report_skipped_images
from vwlda.io.loaders.input_settings import apply_table_options, replace_codebook_settings
from vwlda.io.loaders.partial_images import drop_partial_images, group_refs_into_chunks
from vwlda.options.acquisition import DEFAULT_ACQUISITION_OPTIONS, AcquisitionOptions
from vwlda.options.extraction import ExtractSettings, LabelOptions

logger = logging.getLogger(__name__)
ResultT = TypeVar("ResultT")

# Limits on a batch in `map_batches`: its rows, and the entries of its dense (n_rows, n_words) count matrix.
_MAX_BATCH_IMAGES = 256
_MAX_BATCH_COUNT_ENTRIES = 1 << 20


@dataclass(frozen=True)
class WordDataset:
    """A chunked data set of visual words, which is loaded and encoded lazily. A row is an image or a window."""

    path: Path
    chunks: Sequence[Chunk]
    chunk_sizes: Sequence[int]  # The row count of each chunk.
    n_words: int
    codebook: CodebookFile | None = None
    image_root: Path | None = None  # The directory that image ids are relative to, if known.
    image_table_loader: Callable[[], ImageTable] | None = None  # None for image files, since some may be unreadable.
    columns: frozenset[str] = ALL_COLUMNS  # The optional columns that are available.
    row_mask: np.ndarray | None = None  # The rows that `map_batches` visits. None selects all.
    is_strict: bool = False  # Whether an unreadable image is an error rather than a warning.
    skip_reasons: dict[str, str] = field(default_factory=dict)  # By image id. `map_batches` adds to it.

    def load_image_table(self) -> ImageTable:
        """Return the metadata of all rows, regardless of `row_mask`."""
        assert self.image_table_loader is not None
        return self.image_table_loader()

    @property
    def has_source_images(self) -> bool:
        """Whether the tokens have positions in known image files, unlike those of sampled or external tables."""
        return self.image_root is not None and "positions" in self.columns

    @property
    def window_side(self) -> int:
        """The side of a window in original pixels, or 0 if it is unknown, varies by image, or there are no windows."""
        settings = self.codebook.codebook.settings if self.codebook else None
        return settings.window_side if settings and not settings.should_resample else 0

    @property
    def is_selected(self) -> np.ndarray:
        """A boolean mask of the rows that `map_batches` visits."""
        return np.ones(sum(self.chunk_sizes), bool) if self.row_mask is None else self.row_mask

    def with_row_mask(self, mask: np.ndarray) -> Self:
        return replace(self, row_mask=mask)

    def map_batches(
        self,
        function: Callable[..., ResultT],
        *shared_args: Any,
        progress_label: str,
        columns: frozenset[str] = ALL_COLUMNS,
        is_local: bool = False,
    ) -> Iterator[ResultT]:
        """Yield `function(batch, *shared_args)` for batches of the selected rows, in row order.

        Chunks are processed in parallel, and `shared_args` are broadcast to the workers once. `columns` are the
        optional columns that `function` needs. `is_local` keeps the work in this process, as a closure requires.
        """
        executor = get_executor().local_executor if is_local else get_executor()
        row_mask = self.is_selected
        all_masks = np.split(row_mask, compute_offsets(self.chunk_sizes)[1:-1])
        chunks = [chunk for chunk, mask in zip(self.chunks, all_masks, strict=True) if mask.any()]
        masks = [mask for mask in all_masks if mask.any()]
        executor.require_shared_paths(self.path.absolute())
        request = BatchRequest(self.n_words, self.codebook.codebook if self.codebook else None, columns)
        constant_args = map(repeat, (function, *map(executor.broadcast_value, (request, *shared_args))))
        has_results = False
        with track_progress(progress_label, int(row_mask.sum())) as advance:
            chunk_outputs = drop_partial_images(
                chunks, executor.map_tasks(_process_chunk, chunks, masks, *constant_args)
            )
            for mask, (results, reasons) in zip(masks, chunk_outputs, strict=True):
                if len(reasons) < len(row_mask):  # Otherwise, the error below reports it, without a repeated warning.
                    new_reasons = {key: reason for key, reason in reasons.items() if key not in self.skip_reasons}
                    report_skipped_images(self.image_root or self.path, new_reasons, self.is_strict)
                self.skip_reasons.update(reasons)
                has_results |= bool(results)
                yield from results
                advance(int(mask.sum()))
        if chunks and not has_results:
            raise make_all_unreadable_error(self.image_root or self.path, self.skip_reasons)

    def require_positions(self, consumer: str) -> None:
        """Raise unless the tokens have positions. `consumer` names the model or option that needs them."""
        if "positions" not in self.columns:
            raise VwldaError(f"{consumer} needs positions, and {self.path} lacks the columns x, y, width and height.")


def _process_chunk(
    chunk: Chunk, mask: np.ndarray, function: Callable[..., ResultT], request: BatchRequest, *shared_args: Any
) -> tuple[list[ResultT], dict[str, str]]:
    """Load `chunk`, and return the results of `function` on its rows in `mask`, and the skip reasons."""
    batch, skip_reasons = chunk.load_batch(request)
    rows = np.arange(len(batch)) if mask.all() else np.flatnonzero(mask)
    batch_size = max(1, min(_MAX_BATCH_IMAGES, _MAX_BATCH_COUNT_ENTRIES // request.n_words))
    row_blocks = [rows[block] for block in split_range(len(rows), batch_size)]
    sub_batches = (batch if len(indices) == len(batch) else batch.select_rows(indices) for indices in row_blocks)
    return [function(sub_batch, *shared_args) for sub_batch in sub_batches], skip_reasons


def open_dataset(
    path: Path,
    codebook: CodebookFile | None = None,
    n_words: int | None = None,
    *,
    label_options: LabelOptions = DEFAULT_LABEL_OPTIONS,
    acquisition: AcquisitionOptions = DEFAULT_ACQUISITION_OPTIONS,
    is_strict: bool = False,
) -> WordDataset:
    """Open an input of any type.

    `codebook` and `n_words` specify the expected vocabulary. Images and features are encoded with `codebook`, and a
    table with another vocabulary is rejected. `label_options` and `is_strict` only apply to images. The values set in
    `acquisition` replace those of the codebook in the result.
    """
    input_type = detect_input_type(path)
    if input_type != "images" and (label_options.labels or label_options.no_labels):
        raise SettingError(f"--labels and --no-labels apply to images; {path} already stores its labels.")
    n_words = codebook.codebook.n_words if codebook else n_words
    if input_type == "words":
        dataset = _resolve_vocabulary(*_open_table_dataset(path), codebook, n_words)
        return replace(dataset, codebook=dataset.codebook and apply_table_options(dataset.codebook, acquisition, path))
    if input_type == "lda-c":
        return _resolve_vocabulary(_open_lda_c_dataset(path, n_words), None, codebook, n_words)
    if codebook is None:
        raise VwldaError(
            f"Encoding {path} needs a codebook, and the model was fitted on a table without one. "
            "Pass a word table with the same vocabulary."
        )
    if input_type == "features":
        return open_feature_dataset(FeatureStore.from_directory(path), codebook, acquisition)
    if "imported" in codebook.codebook.settings.descriptors:
        raise VwldaError(f"This codebook is for imported vectors. Run `vwlda extract {path}` with --vectors first.")
    image_list = load_image_list(path, label_options)
    codebook = replace_codebook_settings(codebook, codebook.codebook.settings.apply_input_options(acquisition))
    extractor = FeatureExtractor(image_list.root.absolute(), codebook.codebook.settings)
    return replace(_open_image_dataset(path, extractor, image_list.entries, codebook), is_strict=is_strict)


def load_image_list(path: Path, options: LabelOptions) -> ImageList:
    """Call `find_images` with the label `options` of a command, and log its warnings."""
    image_list = find_images(path, options)
    for warning in image_list.warnings:
        logger.warning("%s", warning)
    return image_list


def _open_image_dataset(
    path: Path, extractor: FeatureExtractor, entries: Sequence[ImageEntry], codebook: CodebookFile
) -> WordDataset:
    """Return a data set that decodes the images of `entries`. Entries with the same id count once."""
    entries_by_id = {entry.id: entry for entry in entries}
    image_refs = split_into_windows(extractor, list(map(ImageRef, entries_by_id)))
    groups = group_refs_into_chunks(image_refs, compute_image_batch_size(extractor.settings))
    chunks = [ImageChunk(extractor, refs, {ref.id: entries_by_id[ref.id] for ref in refs}) for refs in groups]
    return WordDataset(path, chunks, list(map(len, groups)), codebook.codebook.n_words, codebook, extractor.root)


def open_feature_dataset(
    store: FeatureStore, codebook: CodebookFile, acquisition: AcquisitionOptions = DEFAULT_ACQUISITION_OPTIONS
) -> WordDataset:
    """Return a data set that encodes the features in `store` with `codebook`.

    If their extraction settings differ only in fields that are inferred from the data, the source images are decoded
    again with the codebook's settings. Any other difference is an error. The acquisition options of `store`, and then
    `acquisition`, replace those of the codebook.
    """
    actual = store.settings
    expected = codebook.codebook.settings.apply_input_options(actual).apply_input_options(acquisition)
    image_root = Path(store.header["images"])
    if actual.reset_inferred_fields() != expected.reset_inferred_fields():
        raise VwldaError(
            f"{store.directory} was extracted with other settings ({actual}) than the codebook ({expected}). "
            "Extract again with the codebook's settings, or learn a new codebook."
        )
    if actual != expected or (expected.n_global_embedding_rows and not actual.n_global_embedding_rows):
        cause = "with other bands, windows, pixel sizes or intensities than the codebook"
        mismatch = f"{store.directory} was extracted {cause if actual != expected else 'by version 0.1'}"
        if not image_root.is_dir():
            raise VwldaError(f"{mismatch}, and {image_root} does not exist. Pass the images instead.")
        logger.info("%s, so its images are read again.", mismatch)
        entries = [ImageEntry(record.id, record.label, record.split, record.duplicate_of) for record in store.records]
        extractor = FeatureExtractor.from_store(store, expected)
        return _open_image_dataset(store.directory, extractor, entries, replace_codebook_settings(codebook, expected))
    codebook = replace_codebook_settings(codebook, replace(expected, should_verify_intensities=False))
    chunks = FeatureChunk.split_records(store, store.records)
    sizes = [len(chunk.records) for chunk in chunks]
    loader = partial(build_image_table, store.records)
    columns = ALL_COLUMNS - {"thumbnails"} if actual.is_format_1 else ALL_COLUMNS
    return WordDataset(store.directory, chunks, sizes, codebook.codebook.n_words, codebook, image_root, loader, columns)


def _open_table_dataset(path: Path) -> tuple[WordDataset, str | None]:
    """Return the data set of a word table, and the codebook fingerprint that the table records, if any."""
    from vwlda.io.formats.word_table import WordTable

    table = WordTable.from_file(path.absolute())
    header, sizes, codebook = table.read_header(), table.row_group_sizes, table.read_codebook()
    if codebook and header.get("extraction"):  # It has the acquisition options with which the images were read.
        with wrap_read_errors(path, "words"):
            codebook = replace_codebook_settings(codebook, ExtractSettings.from_header(header["extraction"]))
    dataset = WordDataset(
        path,
        chunks=[TableChunk(table, row_group) for row_group in range(len(sizes))],
        chunk_sizes=sizes,
        n_words=header.get("n_words", 0),
        codebook=codebook,
        image_root=Path(header["images"]) if header.get("images") else None,
        image_table_loader=cache(table.read_image_table),
        columns=table.optional_columns,
    )
    return dataset, table.read_codebook_fingerprint()


def _open_lda_c_dataset(path: Path, n_words: int | None) -> WordDataset:
    """Read an LDA-C file into memory. The id of a document is its index."""
    corpus = read_lda_c(path)
    if n_words and corpus.n_words > n_words:
        raise VwldaError(
            f"{path} has word {corpus.n_words - 1:,}, but words run from 0 to {n_words - 1:,}. "
            "Use one vocabulary, and pass its size to `vwlda fit --words`."
        )
    table = ImageTable.from_columns([str(index) for index in range(len(corpus))])
    groups = [np.arange(block.start, block.stop) for block in split_range(len(corpus), _MAX_BATCH_IMAGES)]
    chunks = [MemoryChunk(WordBatch(table.select_rows(rows), corpus.select_images(rows))) for rows in groups]
    return WordDataset(path, chunks, list(map(len, groups)), 0, image_table_loader=lambda: table, columns=frozenset())


def _resolve_vocabulary(
    dataset: WordDataset, fingerprint: str | None, codebook: CodebookFile | None, n_words: int | None
) -> WordDataset:
    """Check `dataset` and its recorded codebook `fingerprint` against the expected `codebook` and `n_words`.

    Return it with its vocabulary filled in. `dataset.n_words` is 0 if the input does not declare a vocabulary size;
    if `n_words` is None too, the largest word id determines it.
    """
    if fingerprint and codebook and fingerprint != codebook.fingerprint:
        raise VwldaError(
            f"{dataset.path} was encoded with another codebook ({fingerprint[:8]}, not {codebook.fingerprint[:8]}), "
            "so its word ids are incompatible. Pass the images or their features instead."
        )
    if dataset.n_words and n_words not in (None, dataset.n_words):
        mismatch = f"{dataset.path} has a vocabulary of {dataset.n_words:,} words, not {n_words:,}"
        raise VwldaError(f"{mismatch}. Use one vocabulary.")
    if codebook and not fingerprint:
        logger.warning("%s names no codebook, so its word ids cannot be verified.", dataset.path)
    n_words = dataset.n_words or n_words or _find_max_word_id(dataset) + 1
    return replace(dataset, n_words=n_words, codebook=dataset.codebook or codebook)


def _find_max_word_id(dataset: WordDataset) -> int:
    request = BatchRequest(limits.MAX_WORDS, None, frozenset())
    return max(int(chunk.load_batch(request).batch.tokens.words.max(initial=0)) for chunk in dataset.chunks)
