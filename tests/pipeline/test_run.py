"""Incremental builds: `run` and `extract` into a directory that has previous outputs."""

import shutil
from unittest.mock import Mock

import pyarrow.parquet as pq
from PIL import Image

import vwlda
from tests.conftest import SAMPLES, copy_scenes
from tests.support import SMALL_MODEL_OPTIONS
from vwlda.analysis.duplicates import find_near_duplicates
from vwlda.encoding.codebook import Codebook
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.io.formats.model_file import ModelFile
from vwlda.pipeline import manifest


def test_few_new_images_reuse_the_codebook_and_the_cached_words(tmp_path, monkeypatch):
    image_root, output = copy_scenes(tmp_path / "images", 30), tmp_path / "run"
    options = {**SMALL_MODEL_OPTIONS, "no_labels": True, "max_side": 64, "start": "random", "iterations": 2}
    vwlda.run(image_root, output, **options)
    shutil.copy(SAMPLES / "highway" / "highway_000.jpg", image_root / "coast" / "coast_010b.jpg")
    shutil.copy(SAMPLES / "highway" / "highway_001.jpg", image_root / "street" / "street_003.jpg")
    encoded_images, encode_images = [], Codebook.encode_images

    def record_encoding(codebook, images):
        encoded_images.extend(images)
        return encode_images(codebook, images)

    monkeypatch.setattr(Codebook, "encode_images", record_encoding)
    assert vwlda.run(image_root, output, **options)["reused"] == ["codebook"]
    assert len(encoded_images) == 2
    vwlda.words(output / "features", output / "codebook.npz", tmp_path / "expected.parquet")
    assert pq.read_table(output / "words.parquet").equals(pq.read_table(tmp_path / "expected.parquet"))

    copy_scenes(image_root, 6, ["mountain"])
    assert vwlda.run(image_root, output, **options)["reused"] == []


def test_names_persist_across_warm_starts_and_are_archived_when_part_ids_change(tmp_path, caplog):
    image_root, output, names_path = copy_scenes(tmp_path / "images", 4), tmp_path / "run", tmp_path / "names.csv"
    options = {"words": 60, "no_labels": True, "max_side": 96}
    names_path.write_text("0,sky\n")
    vwlda.run(image_root, output, parts=8, names=names_path, **options)
    shutil.copy(SAMPLES / "coast" / "coast_020.jpg", image_root / "coast")
    assert "model" not in vwlda.run(image_root, output, parts=8, **options)["reused"]
    assert "sky" in (output / "parts.csv").read_text()

    saved_model = shutil.copy(output / "model.npz", tmp_path / "saved.npz")
    vwlda.run(image_root, output, parts=9, **options)
    assert "sky" not in (output / "parts.csv").read_text()
    assert (output / "names-earlier-1.csv").read_text() == "0,sky\n"
    assert "names-earlier-1.csv" in caplog.text
    header = vwlda.run(image_root, tmp_path / "other", like=saved_model, **options)["model"]
    assert (header["n_parts"], header["lineage"]) == (8, ModelFile.from_file(saved_model).model_family_id)


def test_near_duplicate_search_repeats_only_when_images_change(tmp_path, monkeypatch):
    image_root, output = copy_scenes(tmp_path / "images", 6), tmp_path / "features"
    search = Mock(wraps=find_near_duplicates)
    monkeypatch.setattr(manifest, "find_near_duplicates", search)
    Image.open(image_root / "coast" / "coast_000.jpg").save(image_root / "coast" / "copy.jpg", quality=60)
    fingerprint = vwlda.extract(image_root, output)["fingerprint"]
    assert (vwlda.extract(image_root, output)["fingerprint"], search.call_count) == (fingerprint, 1)
    Image.open(image_root / "coast" / "coast_001.jpg").save(image_root / "coast" / "copy.jpg", quality=60)
    vwlda.extract(image_root, output)
    keys = {record.id: record.duplicate_of for record in FeatureStore.from_directory(output).records}
    assert keys["coast/coast_000.jpg"] != keys["coast/copy.jpg"] == keys["coast/coast_001.jpg"]
