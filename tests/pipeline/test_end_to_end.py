"""Properties of the pipeline as a whole, tested through the Python API."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

import vwlda
from tests.conftest import copy_scenes
from tests.support import SMALL_MODEL_OPTIONS, find_differing_files, read_csv, read_numeric_columns, write_parquet
from vwlda import SettingError, VwldaError


def read_probabilities(path):
    return read_numeric_columns(path, "p_")


def test_run_writes_the_documented_files(scenes, finished_run):
    rows = pq.read_table(finished_run / "words.parquet").to_pylist()
    assert [row["image"] for row in rows] == sorted(path.relative_to(scenes).as_posix() for path in scenes.glob("*/*"))
    for row in rows:
        assert (row["label"], row["width"], row["height"]) == (row["image"].split("/")[0], 192, 160)
        assert len(row["word"]) == len(row["x"]) == len(row["y"]) > 500
        assert (min(row["x"]), max(row["x"]), max(row["y"])) == (8, 184, 152)
    assert {word for row in rows if row["split"] == "train" for word in row["word"]} == set(range(200))
    with np.load(finished_run / "model.npz", allow_pickle=False) as arrays:
        assert (arrays["word_given_part"].shape, arrays["alpha"].shape) == ((8, 200), (8,))
        np.testing.assert_allclose(arrays["word_given_part"].sum(axis=1), 1)
    assert list(read_csv(finished_run / "predictions.csv")[0]) == [
        *("image", "split", "label", "predicted", "confidence"),
        *("p_coast", "p_forest", "p_street"),
        *("unknown_score", "unknown", "out_of_fold"),
    ]
    np.testing.assert_allclose(read_probabilities(finished_run / "predictions.csv").sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(read_numeric_columns(finished_run / "parts.csv", "part_").sum(axis=1), 1, atol=1e-6)
    metrics = json.loads((finished_run / "metrics.json").read_text())
    assert (metrics["n_images"], metrics["n_seen"], metrics["accuracy"]) == (9, 36, 1)
    assert metrics["confusion_matrix"] == [[3, 0, 0], [0, 3, 0], [0, 0, 3]]


def test_info_lists_the_released_names_of_optional_columns(finished_run):
    assert vwlda.info(finished_run / "words.parquet")["holds"] == ["miniatures", "misfits", "moments", "positions"]


@pytest.mark.parametrize(
    ("jobs", "store_descriptors", "min_kilobytes", "max_kilobytes"),
    [(1, None, 90, 120), (5, False, 0, 20), (5, True, 150, 400)],
)
def test_outputs_are_independent_of_jobs_and_storage_mode(
    scenes, finished_run, tmp_path, jobs, store_descriptors, min_kilobytes, max_kilobytes
):
    summary = vwlda.run(scenes, tmp_path, words=200, parts=8, jobs=jobs, store_descriptors=store_descriptors)
    assert find_differing_files(finished_run, tmp_path) == []
    kilobytes_per_image = summary["features"]["bytes"] / 45 / 1000
    assert min_kilobytes < kilobytes_per_image < max_kilobytes


def test_stored_images_replace_the_originals_and_corruption_is_detected(tmp_path):
    image_root, output = copy_scenes(tmp_path / "images", 3), tmp_path / "run"
    vwlda.run(image_root, output, **SMALL_MODEL_OPTIONS)
    shutil.rmtree(image_root)
    vwlda.words(output / "features", output / "codebook.npz", tmp_path / "words.parquet")
    assert find_differing_files(output, tmp_path, ["words.parquet"]) == []
    (shard,) = output.glob("features/shard-*")
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(VwldaError, match="Delete that file"):
        vwlda.words(output / "features", output / "codebook.npz", tmp_path / "words.parquet")


def test_missing_stages_run_implicitly(scenes, finished_run, tmp_path):
    vwlda.fit(finished_run / "features", tmp_path / "model.npz", codebook=finished_run / "codebook.npz", parts=8)
    assert find_differing_files(finished_run, tmp_path, ["model.npz"]) == []
    vwlda.fit(scenes, tmp_path / "model.npz", words=200, parts=8)
    assert find_differing_files(finished_run, tmp_path, ["model.npz"]) == []
    expected = read_probabilities(finished_run / "predictions.csv")
    for input_path in (finished_run / "features", scenes):
        vwlda.classify(tmp_path / "model.npz", input_path, tmp_path / "predictions.csv")
        np.testing.assert_allclose(read_probabilities(tmp_path / "predictions.csv"), expected, atol=1e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".vwlda-written", "model.npz", "predictions.csv"]


@pytest.mark.parametrize("model_name", ["lda", "bag", "author-topic", "constellation", "scene"])
def test_every_model_supports_every_stage(model_name, scenes, finished_run, tmp_path):
    table, model_path = finished_run / "words.parquet", tmp_path / "model.npz"
    n_parts = vwlda.fit(table, model_path, model=model_name, parts=None if model_name == "bag" else 6)["n_parts"]
    assert vwlda.classify(model_path, table, tmp_path / "all.csv")["metrics"]["accuracy"] > 0.85
    vwlda.classify(model_path, scenes / "coast" / "coast_000.jpg", tmp_path / "first.csv")
    expected = read_probabilities(tmp_path / "all.csv")[0]
    np.testing.assert_allclose(read_probabilities(tmp_path / "first.csv")[0], expected, atol=1e-4)

    vwlda.infer(model_path, table, tmp_path / "parts.parquet", tokens=tmp_path / "tokens.parquet")
    assert pq.read_table(tmp_path / "parts.parquet").shape == (45, 3 + n_parts)
    tokens, original = pq.read_table(tmp_path / "tokens.parquet"), pq.read_table(table)
    assert tokens.select(original.column_names).equals(original)
    new_columns = set(tokens.column_names) - set(original.column_names)
    assert new_columns == ({"part", "object"} if model_name == "scene" else {"part"})

    scores = vwlda.score(model_path, table, tmp_path / "scores.csv")
    assert scores["perplexity"] < scores["baseline_perplexity"]
    assert (scores["n_images"], len(read_csv(tmp_path / "scores.csv"))) == (9, 45)

    synthetic_table = tmp_path / "synthetic.parquet"
    vwlda.sample(model_path, synthetic_table, images=30, length=300)
    summary = vwlda.classify(model_path, synthetic_table)
    assert summary["n_images"] == 30
    assert summary["metrics"] is None if model_name == "lda" else summary["metrics"]["accuracy"] > 0.9
    assert vwlda.fit(synthetic_table, tmp_path / "refitted.npz", model=model_name, iterations=3)["n_words"] == 200


def test_observed_parts_give_the_closed_form_estimate_and_log_probabilities(tmp_path):
    table = write_parquet(tmp_path / "words.parquet", image=["a", "b"], word=[[0, 0, 1], [2]], part=[[0, 0, 1], [1]])
    vwlda.fit(table, tmp_path / "model.npz", method="known", alpha=1, beta=1)
    np.testing.assert_allclose(vwlda.load(tmp_path / "model.npz").word_given_part, [[0.6, 0.2, 0.2], [0.2, 0.4, 0.4]])
    scores = vwlda.score(tmp_path / "model.npz", table)
    # The expected values follow from the chain rule, with one factor per token.
    assert scores["log_likelihood"] == pytest.approx(np.log(1 / 3 * 2 / 4 * 1 / 3 * 1 / 4))
    assert scores["log_prior"] == pytest.approx(np.log(1 / 2 * 2 / 3 * 1 / 4 * 1 / 2))
    assert scores["log_joint"] == scores["log_likelihood"] + scores["log_prior"]


@pytest.mark.parametrize("method", ["variational", "gibbs"])
def test_unsupervised_methods_ignore_the_true_parts(method, tmp_path):
    vwlda.sample(None, tmp_path / "with.parquet", images=30, words=20, parts=3, length=40)
    pq.write_table(pq.read_table(tmp_path / "with.parquet").drop_columns("part"), tmp_path / "without.parquet")
    estimates = []
    for name in ("with", "without"):
        vwlda.fit(tmp_path / f"{name}.parquet", tmp_path / f"{name}.npz", parts=3, method=method, iterations=20)
        estimates.append(vwlda.load(tmp_path / f"{name}.npz").word_given_part)
    np.testing.assert_array_equal(*estimates)


def test_model_is_independent_of_test_images(tmp_path):
    copy_scenes(tmp_path / "images" / "train", 5)
    for name, classes in (("a", ["highway", "mountain"]), ("b", ["mountain", "waterfront"])):
        shutil.rmtree(tmp_path / "images" / "test", ignore_errors=True)
        copy_scenes(tmp_path / "images" / "test", 2, classes)
        summary = vwlda.run(tmp_path / "images", tmp_path / name, max_side=96, **SMALL_MODEL_OPTIONS)["predictions"]
        assert (summary["unknown_classes"], summary["metrics"]["accuracy"]) == (classes, 0)
    first, second = (dict(np.load(tmp_path / name / "model.npz")) for name in "ab")
    assert [key for key in first if not np.array_equal(first[key], second[key])] == ["vwlda-model"]


def test_accuracy_excludes_training_images_under_any_name_or_format(scenes, finished_run, tmp_path):
    (tmp_path / "renamed" / "coast").mkdir(parents=True)
    for index, path in enumerate(sorted((scenes / "coast").iterdir())):
        Image.open(path).save(tmp_path / "renamed" / "coast" / f"{index}.png", compress_level=0)
    metrics = vwlda.classify(finished_run / "model.npz", tmp_path / "renamed")["metrics"]
    assert (metrics["n_images"], metrics["n_seen"]) == (3, 12)
    assert [row["split"] for row in read_csv(finished_run / "parts.csv") if row["label"] == "coast"].count("test") == 3

    words_only = pq.read_table(finished_run / "words.parquet").select(["image", "label", "word"])
    pq.write_table(words_only.replace_schema_metadata(), tmp_path / "words.parquet")
    assert vwlda.classify(finished_run / "model.npz", tmp_path / "words.parquet")["metrics"]["n_seen"] == 36
    vwlda.fit(finished_run / "words.parquet", tmp_path / "all.npz", parts=4, all=True, start="random", iterations=2)
    assert vwlda.classify(tmp_path / "all.npz", scenes)["metrics"] is None


def test_input_with_another_codebook_or_other_settings_is_rejected(scenes, finished_run, tmp_path):
    vwlda.learn_codebook(finished_run / "features", tmp_path / "codebook.npz", words=200, seed=1)
    vwlda.words(finished_run / "features", tmp_path / "codebook.npz", tmp_path / "words.parquet")
    with pytest.raises(VwldaError, match="another codebook"):
        vwlda.classify(finished_run / "model.npz", tmp_path / "words.parquet")
    with pytest.raises(VwldaError, match="another codebook"):
        vwlda.fit(tmp_path / "words.parquet", tmp_path / "model.npz", codebook=finished_run / "codebook.npz")
    vwlda.extract(scenes / "coast" / "coast_000.jpg", tmp_path / "features", max_side=128)
    with pytest.raises(VwldaError, match=r"other settings .*--max-side 128"):
        vwlda.infer(finished_run / "model.npz", tmp_path / "features", tmp_path / "parts.csv")


@pytest.mark.parametrize("descriptors", [None, "sift", "orb", "texture", "colour", ["orb", "colour"]])
def test_blank_and_unreadable_images_keep_labels_aligned(descriptors, tmp_path, caplog):
    image_root = copy_scenes(tmp_path / "images", 6, ("forest", "street"))
    Image.new("RGB", (100, 80), "gray").save(image_root / "forest/a_blank.png")
    (image_root / "forest/b_truncated.jpg").write_bytes((image_root / "forest/forest_000.jpg").read_bytes()[:3000])
    summary = vwlda.run(image_root, tmp_path / "run", descriptors=descriptors, **SMALL_MODEL_OPTIONS)
    assert list(summary["features"]["skipped"]) == ["forest/b_truncated.jpg"]
    assert "Skipped forest/b_truncated.jpg" in caplog.text
    blank_row, *rows = read_csv(tmp_path / "run" / "predictions.csv")
    assert (blank_row["image"], blank_row["predicted"], blank_row["confidence"]) == ("forest/a_blank.png", "", "0.5")
    assert [row["label"] for row in rows] == ["forest"] * 6 + ["street"] * 6
    assert all(row["predicted"] == row["label"] for row in rows if row["split"] == "train")
    with pytest.raises(VwldaError, match=r"b_truncated\.jpg"):
        vwlda.extract(image_root, tmp_path / "strict", descriptors=descriptors, strict=True)


def test_positions_are_in_pixels_of_the_oriented_original(scenes, finished_run, tmp_path):
    (tmp_path / "images").mkdir()
    image = Image.open(scenes / "street" / "street_000.jpg").resize((1536, 1280))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "images" / "original.png", compress_level=0)
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "images" / "rotated.png", exif=exif, compress_level=0)
    vwlda.infer(finished_run / "model.npz", tmp_path / "images", tokens=tmp_path / "tokens.parquet")
    original, rotated = (
        pq.read_table(tmp_path / "tokens.parquet").select(["width", "height", "word", "x", "y"]).to_pylist()
    )
    assert original == rotated
    assert original["width"] == 1536
    assert (min(original["x"]), max(original["x"])) == pytest.approx((32, 1504))


@pytest.mark.parametrize("descriptors", [None, "dense-sift", "texture"])
def test_mirror_image_classes_are_distinguished(tmp_path, descriptors):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:96, :96]
    for label, slope in (("rising", 1), ("falling", -1)):
        (tmp_path / "images" / label).mkdir(parents=True)
        for index in range(15):
            stripes = 128 + 60 * np.sin((x + slope * y) / rng.uniform(2, 4) + rng.uniform(0, 6))
            pixels = (stripes + rng.normal(0, 15, x.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "images" / label / f"{index}.png")
    vwlda.extract(tmp_path / "images", tmp_path / "features", descriptors=descriptors, test_fraction=0.5)
    vwlda.fit(tmp_path / "features", tmp_path / "model.npz", **SMALL_MODEL_OPTIONS)
    assert vwlda.classify(tmp_path / "model.npz", tmp_path / "features")["metrics"]["accuracy"] == 1


def test_fewer_than_two_classes_give_parts_but_no_classifier(tmp_path):
    image_root, output = copy_scenes(tmp_path / "images", 5, ("coast", "forest")), tmp_path / "run"
    vwlda.run(image_root, output, max_side=96, **SMALL_MODEL_OPTIONS)
    assert {row["split"] for row in read_csv(output / "predictions.csv")} == {"train", "test"}
    vwlda.run(image_root, output, max_side=96, no_labels=True, **SMALL_MODEL_OPTIONS)
    assert not (output / "predictions.csv").exists()
    assert {row["split"] for row in read_csv(output / "parts.csv")} == {"train"}
    with pytest.raises(VwldaError, match="needs labels"):
        vwlda.classify(output / "model.npz", image_root)
    with pytest.raises(VwldaError, match="only one class, 'coast'"):
        vwlda.run(copy_scenes(tmp_path / "one-class", 3, ["coast"]), output, model="bag", words=20)


def test_one_image_per_class_gives_a_classifier_with_low_confidence(scenes, tmp_path):
    vwlda.run(copy_scenes(tmp_path / "images", 1), tmp_path / "run")
    summary = vwlda.classify(tmp_path / "run" / "model.npz", scenes)
    assert summary["metrics"]["accuracy"] > 0.6
    assert max(confidence for _, _, confidence in summary["answers"]) < 0.9


def test_unlabelled_images_contribute_to_the_parts(finished_run, tmp_path):
    """All street images are unlabelled, so only unlabelled images can lower the perplexity of new street images."""
    table, model_path = pq.read_table(finished_run / "words.parquet"), tmp_path / "model.npz"
    is_street = np.array(table["label"].to_pylist()) == "street"
    is_test = np.array(table["split"].to_pylist()) == "test"
    labels = pa.array(table["label"].to_pylist(), mask=is_street)
    table = table.set_column(table.column_names.index("label"), "label", labels)
    for name, row_mask in (("with", ~is_test), ("without", ~is_test & ~is_street), ("test", is_test & is_street)):
        pq.write_table(table.filter(row_mask), tmp_path / f"{name}.parquet")
    perplexities = {}
    for name in ("with", "without"):
        assert vwlda.fit(tmp_path / f"{name}.parquet", model_path, parts=8)["classes"] == ["coast", "forest"]
        perplexities[name] = vwlda.score(model_path, tmp_path / "test.parquet")["perplexity"]
    assert perplexities["with"] < 0.8 * perplexities["without"]


def test_fit_names_the_missing_column(tmp_path):
    table = write_parquet(tmp_path / "words.parquet", image=["a", "b"], word=[[0, 1], [2]], label=["x", "y"])
    with pytest.raises(VwldaError, match="needs positions"):
        vwlda.fit(table, tmp_path / "model.npz", model="scene")
    with pytest.raises(VwldaError, match="`part` column"):
        vwlda.fit(table, tmp_path / "model.npz", method="known")
    with pytest.raises(SettingError, match="for bag, give variational"):
        vwlda.fit(table, tmp_path / "model.npz", model="bag", method="known")


def test_imported_vectors_pass_through_the_pipeline(scenes, tmp_path):
    rng, vector_root = np.random.default_rng(0), tmp_path / "vectors"
    for class_index, label in enumerate(("coast", "forest", "street")):
        (vector_root / label).mkdir(parents=True)
        for path in (scenes / label).iterdir():
            vectors = 1e-3 * (rng.normal(size=(40, 5)) + 3 * np.eye(5)[class_index]) + 7
            np.savez(vector_root / label / path.stem, positions=rng.uniform(0, 160, (40, 2)), vectors=vectors)
    np.savez(vector_root / "coast" / "coast_001", positions=np.zeros((2, 2)), vectors=np.full((2, 5), np.nan))
    summary = vwlda.run(scenes, tmp_path / "run", vectors=vector_root, words=12, parts=3)
    assert summary["predictions"]["metrics"]["accuracy"] == 1
    assert "NaN" in summary["features"]["skipped"]["coast/coast_001.jpg"]
    first_row = pq.read_table(tmp_path / "run" / "words.parquet").to_pylist()[0]
    expected_x = np.load(vector_root / "coast/coast_000.npz")["positions"][:, 0]
    np.testing.assert_allclose(first_row["x"], expected_x, rtol=1e-5)
    with pytest.raises(VwldaError, match="--vectors"):
        vwlda.classify(tmp_path / "run" / "model.npz", scenes)


def test_evaluate_reports_accuracy_per_model_and_head(scenes):
    options = {"max_side": 96, **SMALL_MODEL_OPTIONS}
    results = vwlda.evaluate(scenes, train_per_class=5, repeats=2, models=["lda", "bag"], **options)["models"]
    assert list(results) == ["lda", "lda, parts alone", "lda, words alone", "bag"]
    assert results["lda"]["mean"] > 0.9


def test_evaluate_gives_chance_accuracy_for_arbitrary_labels(scenes, tmp_path):
    image_ids = sorted(path.relative_to(scenes) for path in scenes.glob("*/*"))
    lines = ["image,label", *(f"{image_id},{index % 3}" for index, image_id in enumerate(image_ids))]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    options = {"labels": tmp_path / "labels.csv", "max_side": 64, **SMALL_MODEL_OPTIONS}
    result = vwlda.evaluate(scenes, train_per_class=7, repeats=3, **options)["models"]["lda"]
    assert result["mean"] < 0.5
    assert result["std"] == pytest.approx(np.std(result["splits"], ddof=1))


def test_exported_lda_c_text_gives_the_same_parts(finished_run, tmp_path):
    for _ in range(2):  # The second export overwrites the first.
        vwlda.export(finished_run / "words.parquet", tmp_path / "words.ldac")
    assert len((tmp_path / "words.ldac.vocab").read_text().splitlines()) == 200
    vwlda.fit(tmp_path / "words.ldac", tmp_path / "text.npz", parts=4)
    vwlda.fit(finished_run / "words.parquet", tmp_path / "table.npz", parts=4, all=True)
    np.testing.assert_array_equal(*(vwlda.load(tmp_path / name).word_given_part for name in ("text.npz", "table.npz")))
    assert vwlda.score(finished_run / "model.npz", tmp_path / "words.ldac")["n_images"] == 9


def test_distinct_images_with_identical_words_are_not_counted_as_seen(tmp_path):
    summary = vwlda.run(copy_scenes(tmp_path / "images", 5), tmp_path / "run", words=1, parts=1)
    assert summary["predictions"]["metrics"]["n_images"] == 3


def test_score_omits_log_probabilities_if_the_table_has_more_parts(tmp_path):
    table, model_path = tmp_path / "words.parquet", tmp_path / "model.npz"
    vwlda.sample(None, table, images=np.int64(20), words=20, parts=5, length=30.5)
    vwlda.fit(table, model_path, parts=np.int64(2), alpha=np.array([0.5, 1]))
    assert {"perplexity", "log_joint"} & set(vwlda.score(model_path, table)) == {"perplexity"}
    with pytest.raises(SettingError, match="whole number"):
        vwlda.fit(table, model_path, parts=2.5)
