"""The `check` command: outliers, near-duplicates, label errors and anomaly maps."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw, ImageFilter

import vwlda
from tests.analysis.support import NEAR_DUPLICATE_TRANSFORMS
from tests.conftest import SAMPLES, copy_scenes
from tests.support import read_csv, run_cli, write_parquet
from vwlda.errors import VwldaError

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "1"
OUTLIERS = {"coast/noise.png", "forest/dark.png", "street/blurred.png", "street/blank.png"}
# The transform by which each of these images is duplicated.
DUPLICATED = {
    "coast/coast_001.jpg": "cropped",
    "forest/forest_002.jpg": "mirrored",
    "street/street_003.jpg": "brightened",
}
# The true label of each image.
MISLABELLED = {"coast/forest_020.jpg": "forest", "forest/street_021.jpg": "street"}


def make_noise_image(mean, std):
    return Image.fromarray(np.random.default_rng(0).normal(mean, std, (160, 192, 3)).clip(0, 255).astype(np.uint8))


def get_column(rows, name):
    return {row["image"]: row[name] for row in rows}


def get_anomaly_scores(rows):
    return {row["image"]: float(row["oddness"]) for row in rows}


def find_top_images(rows, column, count):
    return {row["image"] for row in sorted(rows, key=lambda row: -float(row[column] or "-inf"))[:count]}


def read_inlier_rows(path):
    return [row for row in read_csv(path) if row["image"] not in OUTLIERS]


@pytest.fixture(scope="module")
def noisy_run(tmp_path_factory):
    """The output directory of `run` for training images with outliers, near-duplicates and label errors."""
    image_root = copy_scenes(tmp_path_factory.mktemp("noisy") / "images", 34)
    make_noise_image(128, 60).save(image_root / "coast/noise.png")
    make_noise_image(8, 3).save(image_root / "forest/dark.png")
    blurred = Image.open(SAMPLES / "highway/highway_000.jpg").filter(ImageFilter.GaussianBlur(8))
    blurred.save(image_root / "street/blurred.png")
    Image.new("RGB", (192, 160), "white").save(image_root / "street/blank.png")
    for image_id, transform in DUPLICATED.items():
        NEAR_DUPLICATE_TRANSFORMS[transform](Image.open(image_root / image_id)).save(image_root / f"{image_id}.png")
    for image_id, true_label in MISLABELLED.items():
        (image_root / true_label / Path(image_id).name).rename(image_root / image_id)
    vwlda.run(image_root, image_root.with_name("run"), words=300, parts=8, test_fraction=0)
    return image_root.with_name("run")


def test_outliers_in_the_training_set_have_the_highest_anomaly_scores(noisy_run):
    rows = read_csv(noisy_run / "checks.csv")
    assert list(rows[0])[:8] == ["image", "split", "label", "oddness", "odd", "copies", "doubt", "suggested"]
    assert find_top_images(rows, "oddness", 4) == OUTLIERS
    flagged = {row["image"] for row in rows if row["odd"] == "true"}
    assert flagged >= OUTLIERS
    assert len(flagged - OUTLIERS) <= 2


def test_only_near_duplicates_share_a_set_id(noisy_run):
    set_ids = {row["image"]: row["copies"] for row in read_csv(noisy_run / "checks.csv") if row["copies"]}
    assert set_ids == {name + suffix: str(index) for index, name in enumerate(DUPLICATED) for suffix in ("", ".png")}


def test_mislabelled_training_images_have_the_highest_label_error_scores(noisy_run):
    rows = read_inlier_rows(noisy_run / "checks.csv")
    assert find_top_images(rows, "doubt", 2) == set(MISLABELLED)
    assert {row["image"]: row["suggested"] for row in rows if row["suggested"] != row["label"]} == MISLABELLED


@pytest.mark.parametrize("input_name", ["run/words.parquet", "run/features", "images"])
def test_result_is_independent_of_the_input_type(noisy_run, tmp_path, input_name):
    summary = vwlda.check(noisy_run / "model.npz", noisy_run.parent / input_name, tmp_path / "checks.csv")
    assert summary["n_sets_of_copies"] == len(DUPLICATED)
    rows, expected = read_csv(tmp_path / "checks.csv"), read_csv(noisy_run / "checks.csv")
    assert [row["image"] for row in rows] == [row["image"] for row in expected]
    for name in ("split", "odd", "copies", "suggested"):
        assert get_column(rows, name) == get_column(expected, name)
    assert get_anomaly_scores(rows) == pytest.approx(get_anomaly_scores(expected), abs=1e-3)


def test_cli_lists_outliers_duplicates_and_label_errors(noisy_run):
    stdout = run_cli("check", noisy_run / "model.npz", noisy_run / "words.parquet").stdout
    assert all(image_id in stdout for image_id in (*OUTLIERS, *DUPLICATED, *MISLABELLED))


def test_model_without_classifier_detects_label_errors(noisy_run, tmp_path):
    model_path, unlabelled_table, output = tmp_path / "model.npz", tmp_path / "words.parquet", tmp_path / "checks.csv"
    pq.write_table(pq.read_table(noisy_run / "words.parquet").drop_columns("label"), unlabelled_table)
    vwlda.fit(unlabelled_table, model_path, parts=4, start="random", iterations=2)
    summary = vwlda.check(model_path, unlabelled_table, output)
    assert {(row["doubt"], row["suggested"]) for row in read_csv(output)} == {("", "")}
    assert json.loads(json.dumps(summary)) == summary
    vwlda.check(model_path, noisy_run / "words.parquet", output)
    assert find_top_images(read_inlier_rows(output), "doubt", 2) == set(MISLABELLED)


def test_small_defect_is_flagged_and_localized_by_the_anomaly_map(tmp_path):
    template, rng = Image.open(SAMPLES / "street/street_000.jpg").resize((288, 240)), np.random.default_rng(0)

    def write_jittered_image(name, defect_center=None):
        translation = (1, 0, rng.normal(), 0, 1, rng.normal())
        image = template.transform(template.size, Image.Transform.AFFINE, translation, Image.Resampling.BILINEAR)
        if defect_center:
            x, y = defect_center
            ImageDraw.Draw(image).line((x - 12, y - 6, x + 12, y + 6), "black", 3)
        pixels = np.asarray(image) * rng.normal(1, 0.02) + rng.normal(0, 3, (240, 288, 1))
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / name, compress_level=0)

    defect_centers = {"a.png": (140, 25), "b.png": (105, 50)}
    for index in range(50):
        write_jittered_image(f"{'train' if index < 40 else 'test'}/{index}.png")
    for name, center in defect_centers.items():
        write_jittered_image(f"test/{name}", center)
    vwlda.fit(tmp_path / "train", tmp_path / "model.npz", words=300, parts=4, start="random", iterations=2)
    vwlda.check(tmp_path / "model.npz", tmp_path / "test", tmp_path / "checks.csv", maps=tmp_path / "maps")
    assert {row["image"] for row in read_csv(tmp_path / "checks.csv") if row["odd"] == "true"} == set(defect_centers)
    for name, (x, y) in defect_centers.items():
        anomaly_map = np.asarray(Image.open(tmp_path / f"maps/{name}.oddness.png"))
        assert anomaly_map.shape == (240, 288)
        assert np.abs(np.argwhere(anomaly_map == anomaly_map.max()).mean(axis=0) - (y, x)).max() < 20


def test_false_positive_rate_is_low_with_few_training_images(tmp_path):
    """Training descriptors have a lower quantization error than new ones, which must not make new images outliers."""
    vwlda.extract(copy_scenes(tmp_path / "training", 5), tmp_path / "features", no_labels=True)
    vwlda.fit(tmp_path / "features", tmp_path / "model.npz", parts=4)
    # The bound is loose, because 15 training images cannot estimate the 99th percentile.
    assert vwlda.check(tmp_path / "model.npz", copy_scenes(tmp_path / "new", 25))["n_odd"] <= 6


def test_table_with_only_words_can_be_checked_and_clustered(tmp_path):
    rng, model_path = np.random.default_rng(0), tmp_path / "model.npz"
    words = [rng.integers(10 * (index % 2), 10 * (index % 2) + 12, 200).tolist() for index in range(60)]
    words += [words[5], rng.integers(30, 40, 200).tolist()]
    table = write_parquet(tmp_path / "words.parquet", image=list(map(str, range(62))), word=words)
    vwlda.fit(table, model_path, parts=2)
    summary = vwlda.check(model_path, table)
    assert (summary["oddest"][0]["image"], summary["n_odd"], summary["copies"]) == ("61", 1, [["5", "60"]])
    cluster_sizes = [cluster["n_images"] for cluster in vwlda.group(model_path, table, groups=2)["groups"]]
    assert cluster_sizes in ([32, 30], [31, 31])
    with pytest.raises(VwldaError, match="--maps needs positions"):
        vwlda.check(model_path, table, maps=tmp_path / "maps")


@pytest.mark.parametrize("input_name", ["words.parquet", "features", "images"])
def test_format_1_model_scores_anomalies_against_the_training_images_of_the_input(input_name, tmp_path, caplog):
    directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "format-1")
    old_model, input_path = directory / "lda.npz", directory / input_name
    summary = vwlda.check(old_model, input_path, tmp_path / "checks.csv", maps=tmp_path / "maps")
    assert "Fit again" in caplog.text
    assert len(list(tmp_path.glob("maps/**/*.oddness.png"))) == summary["n_images"] == 8

    # A format 1 model has no outlier detector, so the scores must equal those of a model that is fitted to the input.
    new_model, table = tmp_path / "model.npz", tmp_path / "words.parquet"
    vwlda.infer(old_model, input_path, tokens=table)
    vwlda.fit(table, new_model, model="bag")
    caplog.clear()
    vwlda.check(new_model, input_path, tmp_path / "expected.csv")
    assert "Fit again" not in caplog.text
    scores = get_anomaly_scores(read_csv(tmp_path / "checks.csv"))
    assert scores == pytest.approx(get_anomaly_scores(read_csv(tmp_path / "expected.csv")), rel=1e-5)
    assert len(set(scores.values())) == 8

    assert vwlda.group(old_model, input_path, groups=2)["n_groups"] == 2
    assert vwlda.similar(old_model, input_path, tmp_path / "neighbors.csv")["n_queries"] == 8


def test_format_1_model_flags_an_outlier_in_the_input(tmp_path):
    image_root = copy_scenes(tmp_path / "images", 12, ("coast", "street"))
    make_noise_image(128, 60).save(image_root / "coast/noise.png")
    vwlda.check(FORMAT_1_DIRECTORY / "lda.npz", image_root, tmp_path / "checks.csv")
    assert [row["image"] for row in read_csv(tmp_path / "checks.csv") if row["odd"] == "true"] == ["coast/noise.png"]


def test_windows_of_one_raster_do_not_make_the_image_majority_outliers(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    texture = cv2.resize(rng.integers(120, 256, (96, 96, 3), np.uint8), (384, 384))
    Image.fromarray(texture).save(tmp_path / "images/large.png")
    for index in range(3):
        Image.fromarray(rng.integers(0, 30, (64, 64), np.uint8)).save(tmp_path / f"images/small_{index}.png")
    vwlda.run(tmp_path / "images", tmp_path / "out", window=64, words=60, parts=4)
    assert [row["odd"] for row in read_csv(tmp_path / "out/checks.csv")][1:] == ["false"] * 3
