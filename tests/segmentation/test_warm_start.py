"""`fit --like`: a warm start preserves the part indices of a previous model."""

import shutil

import numpy as np
import pytest
from PIL import Image

import vwlda
from tests.conftest import SAMPLES
from tests.support import read_numeric_columns, write_parquet
from vwlda.errors import VwldaError
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.loaders.word_dataset import open_dataset
from vwlda.options.fitting import TrainingOptions
from vwlda.pipeline.fit.command import should_warm_start


@pytest.fixture(scope="module")
def extended_run(scenes, tmp_path_factory):
    """An independent run on `scenes` and two more images. Its seed differs, and so does its codebook."""
    directory = tmp_path_factory.mktemp("extended_run")
    image_directory = shutil.copytree(scenes, directory / "images")
    for name in ("coast/coast_020.jpg", "street/street_020.jpg"):
        shutil.copy(SAMPLES / name, image_directory / name)
    vwlda.run(image_directory, directory / "out", words=200, parts=8, seed=1)
    return directory


@pytest.fixture(scope="module")
def baseline_maps(scenes, finished_run, tmp_path_factory):
    """The part maps of `scenes` under the model of `finished_run`."""
    return compute_part_maps(finished_run / "model.npz", scenes, tmp_path_factory.mktemp("baseline") / "maps")


def compute_part_maps(model_path, image_directory, output_directory):
    """Return the (n_images, height, width) part maps, in the order of their file names."""
    vwlda.infer(model_path, image_directory, maps=output_directory)
    return np.array([np.asarray(Image.open(path)) for path in sorted(output_directory.rglob("*.parts.png"))])


@pytest.mark.parametrize("input_name", ["images", "out/words.parquet"])
def test_warm_start_preserves_pixel_labels(scenes, finished_run, extended_run, baseline_maps, tmp_path, input_name):
    old_path, new_path = finished_run / "model.npz", tmp_path / "model.npz"
    assert vwlda.fit(extended_run / input_name, new_path, like=old_path)["n_parts"] == 8
    old, new, independent = map(ModelFile.from_file, (old_path, new_path, extended_run / "out/model.npz"))
    assert (old.codebook.fingerprint == new.codebook.fingerprint) == (input_name == "images")
    assert new.model_family_id == old.model_family_id != independent.model_family_id
    assert np.array_equal(old.dendrogram.part_to_object, new.dendrogram.part_to_object)
    assert not np.array_equal(old.prototypes.centroids, new.prototypes.centroids)
    assert np.mean(compute_part_maps(new_path, scenes, tmp_path / "maps") == baseline_maps) > 0.85


def test_independent_fit_has_different_part_indices(scenes, extended_run, baseline_maps, tmp_path):
    street_maps = compute_part_maps(extended_run / "out/model.npz", scenes / "street", tmp_path / "maps")
    assert np.mean(street_maps == baseline_maps[-len(street_maps) :]) < 0.85


def test_warm_start_on_the_same_images_preserves_parameters(finished_run, tmp_path):
    model_path = shutil.copy(finished_run / "model.npz", tmp_path)
    vwlda.fit(finished_run / "words.parquet", model_path, like=model_path, objects=2)
    old, new = ModelFile.from_file(finished_run / "model.npz"), ModelFile.from_file(tmp_path / "model.npz")
    assert np.array_equal(old.prototypes.centroids, new.prototypes.centroids)
    assert np.array_equal(old.model.word_given_part, new.model.word_given_part)
    assert new.dendrogram.n_objects == 2


def test_warm_start_preserves_pixel_labels_of_scene_model(scenes, finished_run, extended_run, tmp_path):
    old_path, new_path = tmp_path / "old.npz", tmp_path / "new.npz"
    vwlda.fit(finished_run / "words.parquet", old_path, model="scene", parts=12)
    vwlda.fit(extended_run / "images", new_path, model="scene", like=old_path)
    old_maps = compute_part_maps(old_path, scenes / "street", tmp_path / "old_maps")
    new_maps = compute_part_maps(new_path, scenes / "street", tmp_path / "new_maps")
    assert np.mean(old_maps == new_maps) > 0.85


def test_warm_start_preserves_topic_indices_without_positions(tmp_path):
    rng = np.random.default_rng(0)
    words = [(10 * (index % 6) + rng.integers(0, 10, 40)).tolist() for index in range(124)]
    ids = list(map(str, range(124)))
    old_table = write_parquet(tmp_path / "old.parquet", image=ids[:120], word=words[:120])
    new_table = write_parquet(tmp_path / "new.parquet", image=ids, word=words)
    vwlda.fit(old_table, tmp_path / "old.npz", parts=6)
    vwlda.fit(new_table, tmp_path / "new.npz", like=tmp_path / "old.npz", seed=5)
    proportions = {}
    for name in ("old", "new"):
        vwlda.infer(tmp_path / f"{name}.npz", old_table, tmp_path / f"{name}.csv")
        proportions[name] = read_numeric_columns(tmp_path / f"{name}.csv", "part_")
    np.testing.assert_allclose(proportions["old"], proportions["new"], atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"parts": 9}, "--parts is 9, but .* has 8"), ({"model": "bag"}, "--like is for"), ({"objects": 9}, "8 parts")],
)
def test_incompatible_options_are_rejected(finished_run, tmp_path, options, message):
    with pytest.raises(VwldaError, match=message):
        vwlda.fit(finished_run / "words.parquet", tmp_path / "model.npz", like=finished_run / "model.npz", **options)


def test_new_vocabulary_without_shared_images_is_rejected(finished_run, tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    for path in sorted((SAMPLES / "mountain").glob("*.jpg"))[:5]:
        shutil.copy(path, image_directory)
    vwlda.extract(image_directory, tmp_path / "features")
    with pytest.raises(VwldaError, match="another vocabulary"):
        vwlda.fit(tmp_path / "features", tmp_path / "model.npz", words=50, like=finished_run / "model.npz")


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, True), ({"objects": 3}, True), ({"parts": 9}, False), ({"seed": 1}, False), ({"tiles": 1}, False)],
)
def test_automatic_warm_start_requires_matching_options(finished_run, extended_run, options, expected):
    model_file = ModelFile.from_file(finished_run / "model.npz")
    dataset = open_dataset(extended_run / "out/words.parquet")
    assert should_warm_start(model_file, dataset, TrainingOptions(**{"parts": 8} | options)) == expected
