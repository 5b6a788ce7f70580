"""The JSON content and the size of the report, tested without a browser."""

import base64
import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

import vwlda
from tests.report.support import copy_parquet_with_columns, decode_run_lengths, read_parquet_column, read_report_content
from tests.support import read_csv, read_numeric_columns, write_parquet
from vwlda.errors import VwldaError
from vwlda.io.formats.file_types import REPORT_GENERATOR_TAG
from vwlda.io.formats.model_file import ModelFile
from vwlda.report import budget
from vwlda.report.image_encoding import encode_preview_jpeg
from vwlda.segmentation.rendering.palette import get_part_colors, simulate_color_vision


@pytest.fixture(scope="module")
def run_content(finished_run):
    """Return the content of the report that `run` wrote."""
    return read_report_content(finished_run / "report.html")


@pytest.fixture
def build_report(finished_run, tmp_path):
    """Return a function that writes `tmp_path`/report.html and returns its content, with the command's `summary`."""

    def write_and_read(input_path=finished_run / "words.parquet", model_path=finished_run / "model.npz", **options):
        summary = vwlda.write_report(model_path, input_path, tmp_path / "report.html", **options)
        return read_report_content(tmp_path / "report.html") | {"summary": summary}

    return write_and_read


@pytest.mark.parametrize("jobs", [1, 3])
def test_report_is_independent_of_job_count(build_report, finished_run, tmp_path, jobs):
    build_report(jobs=jobs)
    assert (tmp_path / "report.html").read_bytes() == (finished_run / "report.html").read_bytes()


def test_report_has_generator_tag_and_no_absolute_path(finished_run, scenes):
    html = (finished_run / "report.html").read_bytes()
    assert REPORT_GENERATOR_TAG.encode() in html[:400]
    assert str(scenes.parent).encode() not in html


def test_metrics_match_metrics_file_and_score_command(run_content, finished_run):
    metrics = json.loads((finished_run / "metrics.json").read_text())
    perplexity = vwlda.score(finished_run / "model.npz", finished_run / "words.parquet")["perplexity"]
    assert run_content["runStats"]["accuracy"] == metrics["accuracy"]
    assert run_content["runStats"]["perplexity"] == pytest.approx(perplexity, rel=1e-4)
    confusion_matrix = np.zeros((3, 3), int)
    for cell in run_content["confusionCells"]:
        confusion_matrix[cell["label"], cell["predicted"]] = cell["count"]
    assert confusion_matrix.tolist() == metrics["confusion_matrix"]


def test_proportions_match_parts_table(run_content, finished_run):
    proportions = read_numeric_columns(finished_run / "parts.csv", "part_")
    assert [part["proportion"] for part in run_content["parts"]] == pytest.approx(proportions.mean(0), abs=1e-4)
    assert [part["topImages"][0][0] for part in run_content["parts"]] == proportions.argmax(0).tolist()
    assert run_content["images"]["topParts"]["values"][:, 0] == pytest.approx(100 * proportions.max(1), abs=0.51)


def test_predictions_and_anomaly_scores_match_their_tables(run_content, finished_run):
    images = run_content["images"]
    predictions = [run_content["classes"][index]["name"] for index in images["predictions"]["indices"][:, 0]]
    assert predictions == [row["predicted"] for row in read_csv(finished_run / "predictions.csv")]
    expected_scores = [float(row["oddness"]) for row in read_csv(finished_run / "checks.csv")]
    assert images["anomalyScore"] / 100 == pytest.approx(expected_scores, abs=0.011)


def test_class_profiles_approximate_class_means(run_content, finished_run):
    proportions = read_numeric_columns(finished_run / "parts.csv", "part_")
    profiles = run_content["classProfiles"]
    assert len(profiles["indices"]) == 3
    for class_index, (parts, values) in enumerate(zip(profiles["indices"], profiles["values"], strict=True)):
        class_means = proportions[run_content["images"]["label"] == class_index].mean(0)
        assert values / 10_000 == pytest.approx(class_means[parts], abs=0.06)


def test_maps_match_infer_and_coarse_maps_approximate_it(build_report, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "MAX_REPORT_MAPS", 20)
    content = build_report()
    vwlda.infer(finished_run / "model.npz", finished_run / "words.parquet", maps=tmp_path / "maps")
    full_agreements, coarse_agreements = [], []
    for preview in content["previews"]:
        with Image.open(tmp_path / "maps" / f"{content['ids'][preview['image']]}.parts.png") as map_image:
            expected_map = np.asarray(map_image.resize(preview["map"]["size"], Image.Resampling.NEAREST))
        agreements = coarse_agreements if preview["map"]["isCoarse"] else full_agreements
        agreements.append(np.mean(expected_map == decode_run_lengths(preview["map"])))
    assert len(full_agreements) + len(coarse_agreements) == 45
    assert 10 <= len(full_agreements) <= 20
    assert min(full_agreements) > 0.93
    assert np.mean(coarse_agreements) > 0.7


@pytest.mark.parametrize("input_type", ["images", "features"])
def test_previews_are_independent_of_input_type(build_report, run_content, finished_run, scenes, input_type):
    def index_previews(content):
        return {
            content["ids"][preview["image"]]: (preview["jpeg"], decode_run_lengths(preview["map"]).tolist())
            for preview in content["previews"]
        }

    input_path = scenes if input_type == "images" else finished_run / "features"
    assert index_previews(build_report(input_path)) == index_previews(run_content)


def test_indices_stay_consistent_when_only_a_subset_is_listed(build_report, run_content, monkeypatch):
    for limit_name in ("MAX_ITEMS_FULLY_PREVIEWED", "MAX_PREVIEWS", "MAX_PRIORITY_ITEMS", "MAX_REPORT_MAPS"):
        monkeypatch.setattr(budget, limit_name, 12)
    monkeypatch.setattr("vwlda.report.content.MAX_LISTED_IMAGES", 30)
    content = build_report()
    full_indices = np.array([run_content["ids"].index(image_id) for image_id in content["ids"]])
    assert (len(full_indices), content["runStats"]["imageCount"]) == (30, 45)
    assert [part["proportion"] for part in content["parts"]] == [part["proportion"] for part in run_content["parts"]]
    full_jpegs = {preview["image"]: preview["jpeg"] for preview in run_content["previews"]}
    assert sum(preview["jpeg"] == full_jpegs[full_indices[preview["image"]]] for preview in content["previews"]) == 12
    neighbors = content["images"]["neighbors"]["indices"]
    expected_neighbors = run_content["images"]["neighbors"]["indices"][full_indices]
    assert np.array_equal(full_indices[neighbors[neighbors >= 0]], expected_neighbors[neighbors >= 0])


def test_changed_and_missing_images_get_a_warning_and_no_jpeg(build_report, scenes, tmp_path, caplog):
    image_root = shutil.copytree(scenes, tmp_path / "moved")
    shutil.copy(image_root / "street/street_000.jpg", image_root / "coast/coast_000.jpg")
    (image_root / "coast/coast_001.jpg").unlink()
    previews = sorted(build_report(images=image_root)["previews"], key=lambda preview: preview["image"])[:3]
    assert [preview["error"] for preview in previews] == ["changed since extraction", "not found", None]
    assert [bool(preview["jpeg"]) for preview in previews] == [False, False, True]
    assert "coast/coast_000.jpg" in caplog.text
    assert "--images" in caplog.text


@pytest.mark.parametrize("directory_name", [".", "absent"])
def test_image_root_without_the_images_raises(build_report, tmp_path, directory_name):
    with pytest.raises(VwldaError, match="--images"):
        build_report(images=tmp_path / directory_name)
    assert not (tmp_path / "report.html").exists()


def test_ids_outside_image_root_are_neither_read_nor_revealed(build_report, finished_run, scenes, tmp_path):
    ids = read_parquet_column(finished_run / "words.parquet", "image")
    ids[0] = str(shutil.copy(scenes / ids[0], tmp_path))
    ids[1] = f"../{scenes.name}/../elsewhere.jpg"
    words_path = copy_parquet_with_columns(finished_run / "words.parquet", tmp_path / "words.parquet", image=ids)
    previews = build_report(words_path)["previews"]
    assert [preview["jpeg"] for preview in previews if preview["image"] < 2] == [None, None]
    assert str(tmp_path) not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_dead_and_duplicate_parts_are_flagged(build_report, finished_run, tmp_path):
    model_file = ModelFile.from_file(finished_run / "model.npz")
    topics = model_file.model.word_given_part
    # Part 8 is a copy of part 0, and part 9 emits only the rarest word.
    rare_word_topic = np.eye(topics.shape[1])[[model_file.word_frequencies.argmin()]]
    topics = np.vstack([topics, topics[:1], rare_word_topic])
    model = replace(model_file.model, word_given_part=topics, alpha=np.full(10, 0.1))
    header = model_file.header | {"classes": []}
    model_file = replace(model_file, model=model, classifier=None, prototypes=None, dendrogram=None, header=header)
    model_file.write_file(tmp_path / "model.npz")
    parts = build_report(model_path=tmp_path / "model.npz")["parts"]
    assert [part["duplicateOf"] for part in parts] == [8, *[None] * 7, 0, None]
    assert [index for index, part in enumerate(parts) if part["isDead"]] == [9]


def test_fewer_images_are_listed_to_meet_the_size_limit(build_report, tmp_path, monkeypatch):
    rng, n_images = np.random.default_rng(0), 3000
    labels = np.arange(n_images) % 100
    words_path = write_parquet(
        tmp_path / "words.parquet",
        word=np.column_stack([labels, rng.integers(0, 100, (n_images, 5))]).tolist(),
        image=[rng.bytes(20).hex() for _ in labels],
        label=list(map(str, labels)),
        split=["train"] * 900 + ["test"] * (n_images - 900),
    )
    vwlda.fit(words_path, tmp_path / "model.npz", model="bag")
    for max_bytes, should_list_all in ((1_800_000, False), (2_600_000, True)):
        monkeypatch.setattr("vwlda.report.content._MAX_CONTENT_BYTES", max_bytes)
        summary = build_report(words_path, tmp_path / "model.npz")["summary"]
        assert summary["bytes"] < max_bytes
        assert (summary["n_shown"] == n_images) == should_list_all


def test_previews_shrink_to_meet_the_size_limit(build_report, monkeypatch):
    monkeypatch.setattr("vwlda.report.content._MAX_CONTENT_BYTES", 500_000)
    summary = build_report()["summary"]
    assert 400_000 < summary["bytes"] < 650_000
    assert summary["n_pictures"] == 45


def test_preview_jpeg_meets_byte_limit_and_keeps_aspect_ratio():
    noise = np.random.default_rng(0).integers(0, 256, (900, 1200, 3), np.uint8)
    jpeg = encode_preview_jpeg(noise, max_side=768, max_bytes=9000)
    height, width = cv2.imdecode(np.frombuffer(base64.b64decode(jpeg), np.uint8), cv2.IMREAD_COLOR).shape[:2]
    assert len(jpeg) <= 9000
    assert width > 100
    assert width / height == pytest.approx(4 / 3, abs=0.02)


def test_palette_is_stable_and_distinguishable_with_color_vision_deficiency():
    assert np.array_equal(get_part_colors(300)[:12], get_part_colors(12))
    assert len(np.unique(get_part_colors(256), axis=0)) == 256
    simulated_colors = simulate_color_vision(get_part_colors(16))
    distances = np.linalg.norm(simulated_colors[:, :, None] - simulated_colors[:, None], axis=3)
    assert distances[:, ~np.eye(16, dtype=bool)].min() > 15


def test_report_does_not_overwrite_a_foreign_file(build_report, tmp_path):
    (tmp_path / "report.html").write_text("<p>user content")
    with pytest.raises(VwldaError, match="exists"):
        build_report()
    assert (tmp_path / "report.html").read_text() == "<p>user content"
