"""The `info` command: the contents and the provenance of any file or directory that vwlda writes."""

import json
from collections import Counter
from pathlib import Path

from vwlda.errors import VwldaError
from vwlda.io.formats import fingerprints
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.io.formats.file_types import RESULT_TABLE_LEADING_COLUMNS, detect_file_type
from vwlda.io.formats.header import wrap_read_errors
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.result_tables import summarize_result_table
from vwlda.io.loaders.word_dataset import open_dataset
from vwlda.options.pipeline import InfoOptions
from vwlda.pipeline import Summary, declare_command

# The names of optional columns in the summary, where they differ from those in `WordDataset.columns`.
_PUBLIC_COLUMN_NAMES = {"fisher_vectors": "moments", "quantization_errors": "misfits", "thumbnails": "miniatures"}


@declare_command(InfoOptions)
def info(options: InfoOptions) -> Summary:
    return _summarize_file(options.file)


def _summarize_file(path: Path) -> Summary:
    file_type = detect_file_type(path)
    if file_type in RESULT_TABLE_LEADING_COLUMNS:
        return {"kind": file_type, **summarize_result_table(path)}
    if file_type == "metrics":
        with wrap_read_errors(path, file_type, "Make it again with `vwlda classify`."):
            return {"kind": file_type, **json.loads(path.read_bytes())}
    if file_type == "run":
        names = ("features", "codebook.npz", "words.parquet", "model.npz")
        return {"kind": file_type, **{name: _summarize_file(path / name) for name in names if (path / name).exists()}}
    if file_type == "features":
        return FeatureStore.from_directory(path).header
    if file_type == "codebook":
        return CodebookFile.from_file(path).header
    if file_type == "model":
        return {**ModelFile.from_file(path).header, "fingerprint": fingerprints.hash_files(path)}
    if file_type in ("words", "lda-c"):
        return _summarize_word_table(path, file_type)
    if file_type in ("report", "plot", "vocabulary"):
        return {"kind": file_type, "bytes": path.stat().st_size}
    raise VwldaError(f"{path} is damaged, or is not a vwlda file. Give features, a codebook, a word table or a model.")


def _summarize_word_table(path: Path, file_type: str) -> Summary:
    from vwlda.io.formats.word_table import WordTable

    dataset = open_dataset(path)
    rows = dataset.load_image_table()
    token_counts = dataset.map_batches(
        lambda batch: len(batch.tokens.words), progress_label="Reading words", columns=frozenset()
    )
    return {
        "kind": file_type,
        **(WordTable.from_file(path).read_header() if file_type == "words" else {}),
        "fingerprint": fingerprints.hash_files(path),
        "n_images": len(rows),
        "n_words": dataset.n_words,
        "n_tokens": sum(token_counts),
        "holds": sorted(_PUBLIC_COLUMN_NAMES.get(column, column) for column in dataset.columns),
        "classes": dict(sorted(Counter(rows.labels[rows.is_labelled]).items())),
        "splits": dict(Counter(filter(None, rows.splits))),
    }
