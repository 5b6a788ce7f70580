"""Word tables that another program has written, concatenated or edited."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vwlda
from tests.io.support import FORMAT_1
from tests.report.support import copy_parquet_with_columns, read_parquet_column
from tests.support import read_csv, write_parquet
from vwlda import VwldaError

# Valid columns for two images with one token each.
POSITION_COLUMNS = {"word": [[0], [1]], "x": [[1.0], [1.0]], "y": [[1.0], [1.0]], "width": [9, 9], "height": [9, 9]}


@pytest.fixture(scope="module")
def other_codebook_table(finished_run, tmp_path_factory):
    """A word table of the images of `finished_run`, next to the different codebook that encoded it."""
    directory = tmp_path_factory.mktemp("other")
    vwlda.learn_codebook(finished_run / "features", directory / "codebook.npz", words=200, seed=1)
    vwlda.words(finished_run / "features", directory / "codebook.npz", directory / "words.parquet")
    return directory / "words.parquet"


def concatenate_tables(output_path, *paths, has_metadata=True):
    table = pa.concat_tables(map(pq.read_table, paths), promote_options="permissive")
    pq.write_table(table if has_metadata else table.replace_schema_metadata(), output_path)
    return output_path


@pytest.mark.parametrize("has_metadata", [True, False])
def test_rows_of_different_codebooks_are_rejected(has_metadata, finished_run, other_codebook_table, tmp_path):
    paths = finished_run / "words.parquet", other_codebook_table
    table = concatenate_tables(tmp_path / "both.parquet", *paths, has_metadata=has_metadata)
    with pytest.raises(VwldaError, match=r"both\.parquet joins rows .* different codebooks"):
        vwlda.fit(table, tmp_path / "model.npz")


def test_tables_of_the_same_codebook_can_be_concatenated(finished_run, tmp_path):
    table = concatenate_tables(tmp_path / "both.parquet", *[finished_run / "words.parquet"] * 2)
    assert vwlda.classify(finished_run / "model.npz", table)["n_images"] == 90


def test_table_without_metadata_accepts_only_its_codebook(finished_run, other_codebook_table, scenes, tmp_path, caplog):
    table = concatenate_tables(tmp_path / "bare.parquet", finished_run / "words.parquet", has_metadata=False)
    model_path = tmp_path / "model.npz"
    vwlda.fit(table, model_path, model="bag")
    assert "cannot read images" in caplog.text
    with pytest.raises(VwldaError, match="another codebook"):
        vwlda.fit(table, model_path, model="bag", codebook=other_codebook_table.with_name("codebook.npz"))
    vwlda.fit(table, model_path, model="bag", codebook=finished_run / "codebook.npz")
    assert vwlda.load(model_path).predict(scenes / "forest" / "forest_000.jpg").tolist() == ["forest"]


def test_null_fisher_vector_is_rejected(finished_run, tmp_path):
    fisher_vectors = read_parquet_column(finished_run / "words.parquet", "moments")
    fisher_vectors[read_parquet_column(finished_run / "words.parquet", "split").index("train")] = None
    table = copy_parquet_with_columns(finished_run / "words.parquet", tmp_path / "w.parquet", moments=fisher_vectors)
    with pytest.raises(VwldaError, match="`moments` must hold bytes in every row"):
        vwlda.fit(table, tmp_path / "model.npz", parts=4)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"word": [[0], [-1]]}, "word -1"),
        ({"word": [[0], [999]]}, "word 999"),
        ({"word": [[0], [1.5]]}, "whole numbers"),
        ({"word": [[0], [1, None]]}, "no missing value"),
        ({"word": [["a"], ["b"]]}, "whole numbers"),
        ({"word": [0, 1]}, "a list for each image"),
        ({"words": [[0], [1]]}, "no column `word`"),
        ({"word": [[0], [1]], "split": ["train", "dev-2"]}, "dev-2"),
        (POSITION_COLUMNS | {"x": [[1.0], []]}, "as long as"),
        (POSITION_COLUMNS | {"x": [[1.0], [np.nan]]}, "finite"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(columns, message, tmp_path):
    with pytest.raises(VwldaError, match=message):
        vwlda.classify(FORMAT_1 / "lda.npz", write_parquet(tmp_path / "t.parquet", image=["a", "b"], **columns))


def test_external_table_may_use_any_compatible_types(tmp_path):
    table = write_parquet(
        tmp_path / "t.parquet",
        image=[7, 8, 9, 10],
        word=pa.array([[0, 0, 1], [4, 3], None, [0, 1]], pa.large_list(pa.uint8())),
        label=[1.0, 2.0, np.nan, 1.0],
        split=pa.array(["Train", None, "train", "TEST "]).dictionary_encode(),
    )
    assert vwlda.fit(table, tmp_path / "m.npz", parts=2)["n_words"] == 5
    vwlda.classify(tmp_path / "m.npz", table, tmp_path / "p.csv")
    rows = [(row["image"], row["split"], row["label"], row["predicted"]) for row in read_csv(tmp_path / "p.csv")]
    assert rows == [
        ("7", "train", "1", "1"),
        ("8", "train", "2", "2"),
        ("9", "train", "", ""),
        ("10", "test", "1", "1"),
    ]
