"""The `similar` command: search by embedding, search by part proportions, and ranking by one part."""

import io
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vwlda
from tests.support import read_csv
from vwlda.analysis.embedding import EmbeddingPCA
from vwlda.errors import SettingError, VwldaError

QUERY = "forest/forest_003.jpg"


@pytest.fixture
def find_matches(finished_run):
    def run_similar(**options):
        return vwlda.similar(finished_run / "model.npz", finished_run / "words.parquet", **options)["matches"]

    return run_similar


@pytest.fixture
def proportions(finished_run):
    """The part proportions by image id."""
    rows = read_csv(finished_run / "parts.csv")
    return {row["image"]: np.array([row[name] for name in row if name.startswith("part_")], float) for row in rows}


def test_matches_are_sorted_and_the_best_share_the_query_class(find_matches):
    matches = find_matches(to=QUERY, top=100)
    assert len(matches) == 44
    assert matches == sorted(matches, key=lambda match: -match["score"])
    assert {match["label"] for match in matches[:14]} == {"forest"}


def test_score_by_parts_is_the_bhattacharyya_coefficient(find_matches, proportions):
    query_proportions = proportions.pop(QUERY)
    expected = {image_id: np.sqrt(query_proportions * values).sum() for image_id, values in proportions.items()}
    matches = find_matches(to=QUERY, top=100, by="parts")
    assert {match["image"]: match["score"] for match in matches} == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("by", ["look", "parts"])
def test_neighbor_table_matches_a_single_query(find_matches, tmp_path, by):
    find_matches(output=tmp_path / "all.csv", top=4, by=by)
    rows = read_csv(tmp_path / "all.csv")
    assert list(rows[0]) == ["image", "rank", "match", "score"]
    assert [row["rank"] for row in rows] == list("1234") * 45
    assert all(row["image"] != row["match"] for row in rows)
    expected = [match["image"] for match in find_matches(to=QUERY, top=4, by=by, output=tmp_path / "query.parquet")]
    assert [row["match"] for row in rows if row["image"] == QUERY] == expected
    assert pq.read_table(tmp_path / "query.parquet")["match"].to_pylist() == expected


def test_query_file_matches_its_duplicates_but_not_itself(find_matches, scenes, tmp_path):
    assert QUERY not in [match["image"] for match in find_matches(to=str(scenes / QUERY), top=100)]
    (best_match,) = find_matches(to=str(shutil.copy(scenes / QUERY, tmp_path)), top=1)
    assert best_match == {"image": QUERY, "label": "forest", "score": pytest.approx(1, abs=1e-3)}


@pytest.mark.parametrize("by", ["look", "parts"])
def test_in_memory_query_gives_the_matches_of_its_file(find_matches, scenes, tmp_path, by):
    image = Image.open(scenes / QUERY).crop((6, 4, 186, 156))
    image.save(path := tmp_path / "query.png")
    expected = find_matches(to=path, by=by)
    assert expected[0]["label"] == "forest"
    for query in (image, np.asarray(image), path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert find_matches(to=query, by=by, output=tmp_path / "matches.csv") == expected
    assert {row["image"] for row in read_csv(tmp_path / "matches.csv")} == {"<image>"}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (Image.new("L", (64, 64)), "no words"),
        (b"text", "not an image"),
        (np.zeros((2, 64, 64, 3), np.uint8), "stack of 2 images"),
        ([QUERY], "give one image"),
    ],
)
def test_invalid_in_memory_query_is_rejected(find_matches, query, message):
    with pytest.raises(VwldaError, match=message):
        find_matches(to=query)


def test_among_searches_another_collection(finished_run, scenes, tmp_path):
    query_root = tmp_path / "queries"
    query_root.mkdir()
    expected = {"0.png": "coast/coast_001.jpg", "1.png": QUERY, "2.png": "street/street_009.jpg"}
    for name, image_id in expected.items():
        Image.open(scenes / image_id).crop((6, 4, 186, 156)).save(query_root / name)
    Image.new("L", (64, 64)).save(query_root / "blank.png")
    model_path, table = finished_run / "model.npz", finished_run / "words.parquet"
    vwlda.similar(model_path, query_root, tmp_path / "neighbors.csv", among=table, top=1)
    assert {row["image"]: row["match"] for row in read_csv(tmp_path / "neighbors.csv")} == expected
    assert vwlda.similar(model_path, query_root, to="1.png", among=table)["matches"][0]["image"] == QUERY


def test_cached_embeddings_are_not_recomputed(finished_run, tmp_path, monkeypatch):
    table = finished_run / "words.parquet"
    vwlda.fit(table, tmp_path / "model.npz", model="bag", all=True)
    monkeypatch.delattr(EmbeddingPCA, "compute_embeddings")
    assert vwlda.similar(tmp_path / "model.npz", table, to=QUERY)["matches"][0]["label"] == "forest"


@pytest.mark.parametrize("dropped_columns", [["moments"], ["moments", "x", "y", "content", "copy_of"]])
def test_search_falls_back_to_words_without_fisher_vectors(finished_run, tmp_path, dropped_columns):
    table = tmp_path / "words.parquet"
    pq.write_table(pq.read_table(finished_run / "words.parquet").drop_columns(dropped_columns), table)
    matches = vwlda.similar(finished_run / "model.npz", table, to=QUERY)["matches"]
    assert {match["label"] for match in matches} == {"forest"}


def test_part_option_ranks_images_by_proportion(find_matches, proportions):
    expected = sorted(proportions, key=lambda image_id: -proportions[image_id][0])[:3]
    assert [match["image"] for match in find_matches(part=0, top=3)] == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"to": QUERY, "part": 1}, {"part": 8}, {"part": -1}, {"part": 1, "top": 0}, {"part": 1, "output": "a.csv"}],
)
def test_invalid_options_are_rejected(find_matches, options):
    with pytest.raises(SettingError, match=r"--part|--top"):
        find_matches(**options)


def test_invalid_queries_are_rejected(find_matches, finished_run, tmp_path):
    Image.new("L", (64, 64)).save(tmp_path / "blank.png")
    messages = {"absent.jpg": "neither", tmp_path / "blank.png": "no words", finished_run / "model.npz": "not an image"}
    for query, message in messages.items():
        with pytest.raises(VwldaError, match=message):
            find_matches(to=str(query))
