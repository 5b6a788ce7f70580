"""`check` on collections with many similar failures, with mostly copies, and with objects that are not aligned."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import vwlda
from tests.conftest import SAMPLES, copy_scenes
from tests.io.support import FORMAT_2
from tests.support import read_csv
from vwlda.io.formats.model_file import ModelFile

FIT_OPTIONS = {"words": 200, "parts": 2, "start": "random", "iterations": 2}


def run_check(images, tmp_path):
    """Fit a model to `images`, and return the rows of the checks table by image id."""
    vwlda.fit(images, tmp_path / "model.npz", **FIT_OPTIONS)
    vwlda.check(tmp_path / "model.npz", images, tmp_path / "checks.csv")
    return {row["image"]: row for row in read_csv(tmp_path / "checks.csv")}


def write_noise_images(directory, count, mean, std):
    directory.mkdir(exist_ok=True)
    for index, pixels in enumerate(np.random.default_rng(0).normal(mean, std, (count, 160, 192, 3))):
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"failed_{index}.png", compress_level=0)


@pytest.mark.parametrize(("mean", "std"), [(3, 2), (128, 50)])
def test_similar_failures_do_not_mask_each_other(tmp_path, mean, std):
    images = copy_scenes(tmp_path / "images", 17)
    write_noise_images(images / "street", 9, mean, std)
    outliers = {image for image, row in run_check(images, tmp_path).items() if row["odd"] == "true"}
    failures = {f"street/failed_{index}.png" for index in range(9)}
    assert failures <= outliers
    assert len(outliers - failures) <= 1


def test_small_class_is_not_an_outlier(tmp_path):
    images = copy_scenes(tmp_path / "images", 17)
    write_noise_images(images / "night", 10, 3, 2)
    assert sum(row["odd"] == "true" for row in run_check(images, tmp_path).values()) <= 2


def test_dominant_copies_stay_in_one_split(tmp_path):
    images, original = copy_scenes(tmp_path / "images", 10, ("forest",)), Image.open(SAMPLES / "coast/coast_000.jpg")
    (images / "coast").mkdir()
    for index in range(40):
        original.point(lambda level, index=index: level * (0.9 + index / 500)).save(images / f"coast/{index}.jpg")
    vwlda.run(images, tmp_path / "run", **FIT_OPTIONS)
    rows = [row for row in read_csv(tmp_path / "run/checks.csv") if row["label"] == "coast"]
    assert [(row["split"], row["copies"]) for row in rows] == [("train", "0")] * 40


def test_defect_on_a_moving_object_is_flagged_and_localized(tmp_path):
    rng = np.random.default_rng(0)

    def write_item(name, has_defect=False):
        """Draw a ring at a random position, and return the position of its defect."""
        image, (x, y) = Image.new("L", (192, 192), 90), rng.integers(45, 147, 2).tolist()
        draw = ImageDraw.Draw(image)
        draw.ellipse((x - 36, y - 36, x + 36, y + 36), outline=190, width=22)
        if has_defect:
            draw.line((x + 17, y - 9, x + 33, y + 9, x + 19, y + 6), 40, 3)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(rng.normal(np.asarray(image), 1).astype(np.uint8)).save(tmp_path / name, compress_level=0)
        return x + 25, y

    for index in range(70):
        write_item(f"{'train' if index < 60 else 'test'}/{index}.png")
    defect_centers = {name: write_item(f"test/{name}", has_defect=True) for name in ("a.png", "b.png", "c.png")}
    model_path = tmp_path / "model.npz"
    vwlda.fit(tmp_path / "train", model_path, **FIT_OPTIONS)
    assert ModelFile.from_file(model_path).reference.outlier_detector.position_weight < 0.3
    vwlda.check(model_path, tmp_path / "test", tmp_path / "checks.csv", maps=tmp_path / "maps")
    rows = sorted(read_csv(tmp_path / "checks.csv"), key=lambda row: -float(row["oddness"]))
    assert {(row["image"], row["odd"], row["odd_in"]) for row in rows[:3]} == {
        (name, "true", "spot") for name in defect_centers
    }
    assert float(rows[2]["oddness"]) > 3 * float(rows[3]["oddness"])
    for name, (x, y) in defect_centers.items():
        anomaly_map = np.asarray(Image.open(tmp_path / f"maps/{name}.oddness.png"))
        assert np.abs(np.argwhere(anomaly_map == anomaly_map.max()).mean(axis=0) - (y, x)).max() < 16


def test_format_2_model_keeps_its_anomaly_scores(tmp_path):
    vwlda.check(FORMAT_2 / "lda.npz", FORMAT_2 / "words.parquet", tmp_path / "checks.csv")
    scores = [float(row["oddness"]) for row in read_csv(tmp_path / "checks.csv")]
    assert scores == pytest.approx([0.0025, 0.6129, 0.0696, 0.0058, 0.043, 0.1398, 0.0897, 0.1298], abs=1e-4)
