"""The `words` command, the third stage: descriptors quantized by a codebook, written as a Parquet word table."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.io.formats.file_types import detect_input_type
from vwlda.io.formats.header import create_header
from vwlda.io.formats.outputs import create_temp_directory, require_writable_output
from vwlda.io.formats.word_table import to_arrow_table, write_word_table
from vwlda.io.loaders.word_cache import reuse_cached_words
from vwlda.io.loaders.word_dataset import WordDataset, open_dataset, open_feature_dataset
from vwlda.options.pipeline import WordsOptions
from vwlda.pipeline import Summary, declare_command


@declare_command(WordsOptions)
def words(options: WordsOptions) -> Summary:
    require_writable_output(options.output, "words", options.features, options.codebook)
    store = FeatureStore.from_directory(options.features)
    return encode_and_write_words(store, CodebookFile.from_file(options.codebook), options.output)


def encode_and_write_words(
    store: FeatureStore, codebook_file: CodebookFile, output: Path, previous_table: Path | None = None
) -> Summary:
    """Quantize the descriptors in `store`, write the word table `output`, and return its summary.

    `previous_table` is an unmodified output of this function, whose rows are reused where they are still valid.
    """
    dataset = open_feature_dataset(store, codebook_file)
    if previous_table:
        dataset = reuse_cached_words(dataset, previous_table)
    tables = dataset.map_batches(to_arrow_table, progress_label="Finding words")
    return write_dataset_table(output, dataset, tables, made_from=store.header["fingerprint"])


def write_dataset_table(output: Path, dataset: WordDataset, tables: Iterator[pa.Table], **fields: Any) -> Summary:
    """Write `tables` as one word table with the vocabulary and the image root of `dataset`, and return its summary.

    `fields` are added to the header.
    """
    header = create_header(
        "words",
        n_words=dataset.n_words,
        codebook=dataset.codebook and dataset.codebook.fingerprint,
        extraction=dataset.codebook and dataset.codebook.codebook.settings.to_header(),
        images=dataset.image_root and str(dataset.image_root),
        **fields,
    )
    token_counts: list[int] = []

    def record_token_counts(table: pa.Table) -> pa.Table:
        token_counts.extend(pc.list_value_length(table["word"]).to_pylist())
        return table

    write_word_table(output, header, dataset.codebook, map(record_token_counts, tables))
    return {**header, "n_images": len(token_counts), "n_tokens": sum(token_counts), "n_empty": token_counts.count(0)}


@contextmanager
def open_as_word_table(dataset: WordDataset) -> Iterator[WordDataset]:
    """Yield `dataset` for repeated passes. Images and features are quantized once, into a temporary word table."""
    if detect_input_type(dataset.path) in ("words", "lda-c"):
        yield dataset
        return
    with create_temp_directory(None) as temp_directory:
        table_path = temp_directory / "words.parquet"
        write_dataset_table(table_path, dataset, dataset.map_batches(to_arrow_table, progress_label="Finding words"))
        yield replace(open_dataset(table_path), skip_reasons=dataset.skip_reasons)
