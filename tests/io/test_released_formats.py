"""Files of released formats still load and give the same results, and corrupt copies of them are detected."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vwlda
from tests.conftest import SAMPLES
from tests.io.support import FORMAT_1, FORMAT_2, FORMAT_3
from tests.support import read_csv, read_numeric_columns
from vwlda import VwldaError
from vwlda.io.formats.header import wrap_read_errors
from vwlda.options.fitting import MODEL_NAMES

SHARD_PATH = f"features/{next((FORMAT_1 / 'features').glob('shard-*'), FORMAT_1).name}"
IMAGE_PATHS = sorted(FORMAT_1.glob("images/*/*"))


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_format_1_model_reproduces_its_predictions(model_name, tmp_path):
    model_path = FORMAT_1 / f"{model_name}.npz"
    expected = json.loads((FORMAT_1 / "answers.json").read_text())[model_name]
    for input_name in ("words.parquet", "features"):
        vwlda.classify(model_path, FORMAT_1 / input_name, tmp_path / "p.csv")
        np.testing.assert_allclose(read_numeric_columns(tmp_path / "p.csv", "p_"), expected["probabilities"], atol=1e-3)
    # The same pixels must give the same words, because a change to a descriptor is a change of format.
    model = vwlda.load(model_path)
    np.testing.assert_allclose(model.predict_proba(IMAGE_PATHS), expected["probabilities"], atol=1e-3)
    np.testing.assert_allclose(model.transform(IMAGE_PATHS), expected["parts"], atol=1e-3)


@pytest.mark.parametrize("directory", [FORMAT_2, FORMAT_3], ids=["2", "3"])
@pytest.mark.parametrize("model_name", ["lda", "scene"])
def test_model_reproduces_its_predictions(directory, model_name):
    expected = json.loads((directory / "answers.json").read_text())[model_name]
    model = vwlda.load(directory / f"{model_name}.npz")
    # The images are cropped, because a training image would get its stored out-of-fold prediction.
    images = [np.asarray(Image.open(path))[3:, 5:] for path in IMAGE_PATHS]
    np.testing.assert_allclose(model.predict_proba(images), expected["probabilities"], atol=1e-3)
    np.testing.assert_allclose(model.transform(images), expected["parts"], atol=1e-3)


@pytest.mark.parametrize("directory", [FORMAT_2, FORMAT_3], ids=["2", "3"])
@pytest.mark.parametrize("model_name", ["lda", "scene"])
def test_model_reproduces_its_maps(directory, model_name, tmp_path):
    """`maps.npz` has every fourth row and column of the maps that the version of the model wrote."""
    vwlda.infer(directory / f"{model_name}.npz", FORMAT_1 / "images", maps=tmp_path)
    actual = np.stack([np.asarray(Image.open(path))[::4, ::4] for path in sorted(tmp_path.rglob("*.parts.png"))])
    assert np.mean(actual == np.load(directory / "maps.npz")[model_name]) > 0.97


@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_2, FORMAT_3], ids=["1", "2", "3"])
def test_codebook_reproduces_its_words(directory, tmp_path):
    vwlda.words(directory / "features", directory / "codebook.npz", tmp_path / "w.parquet")
    assert pq.read_table(tmp_path / "w.parquet")["word"] == pq.read_table(directory / "words.parquet")["word"]


def test_stored_pixels_and_inverted_file_index_reproduce_their_words(tmp_path):
    directory = FORMAT_2 / "pictures"
    vwlda.words(directory / "features", directory / "codebook.npz", tmp_path / "w.parquet")
    words = np.concatenate(pq.read_table(tmp_path / "w.parquet")["word"].to_pylist())
    np.testing.assert_array_equal(words, np.load(directory / "words.npy"))


@pytest.mark.parametrize("model_name", ["lda", "scene"])
def test_group_check_and_infer_accept_format_1(model_name, tmp_path):
    inputs = FORMAT_1 / f"{model_name}.npz", FORMAT_1 / "words.parquet"
    vwlda.group(*inputs, tmp_path / "groups.csv", groups=2)
    assert {row["group"] for row in read_csv(tmp_path / "groups.csv")} == {"0", "1"}
    vwlda.check(*inputs, tmp_path / "checks.csv")
    assert np.isfinite(read_numeric_columns(tmp_path / "checks.csv", "oddness")).sum() == 8
    vwlda.infer(*inputs, areas=tmp_path / "areas.csv", images=FORMAT_1 / "images")
    np.testing.assert_allclose(read_numeric_columns(tmp_path / "areas.csv", "object_").sum(axis=1), 1, atol=1e-5)


def encode_features(directory):
    vwlda.words(directory / "features", directory / "codebook.npz", directory / "new.parquet", jobs=1)
    return pq.read_table(directory / "new.parquet").to_pylist()


def classify_table(directory):
    return vwlda.classify(directory / "lda.npz", directory / "words.parquet", jobs=1)["answers"]


@pytest.fixture(scope="module")
def format_1_copy(tmp_path_factory):
    """A writable copy of the format 1 files, and the result of each function that reads them."""
    directory = shutil.copytree(FORMAT_1, tmp_path_factory.mktemp("formats") / "1")
    return directory, {read_files: read_files(directory) for read_files in (encode_features, classify_table)}


@pytest.mark.parametrize(
    ("name", "read_files"),
    [
        ("codebook.npz", encode_features),
        ("features/manifest.json", encode_features),
        (SHARD_PATH, encode_features),
        ("lda.npz", classify_table),
        ("words.parquet", classify_table),
    ],
)
@given(position=st.floats(0, 1, exclude_max=True), xor_mask=st.integers(0, 255), is_in_footer=st.booleans())
def test_corruption_is_reported_or_has_no_effect(name, read_files, position, xor_mask, is_in_footer, format_1_copy):
    directory, expected_results = format_1_copy
    data = bytearray((FORMAT_1 / name).read_bytes())
    offset = len(data) - 1 - int(position * 1500) if is_in_footer else int(position * len(data))
    data[offset] ^= xor_mask
    (directory / name).unlink()
    (directory / name).write_bytes(data if xor_mask % 4 else data[:offset])  # One case in four truncates the file.
    try:
        assert read_files(directory) == expected_results[read_files]
    except VwldaError as error:
        assert str(directory) in str(error)
        assert "\n" not in str(error)
    finally:
        (directory / name).unlink()
        shutil.copy(FORMAT_1 / name, directory / name)


def write_modified_archive(path, members, header_fields=None, **arrays):
    """Save the archive `members` to `path`, with `header_fields` and `arrays` replaced."""
    header_key = next(iter(members))
    header = json.loads(members[header_key].item()) | (header_fields or {})
    np.savez(path, **{**members, header_key: np.array(json.dumps(header).encode()), **arrays})
    return path


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_wrong_shape_of_any_model_array_is_rejected(model_name, tmp_path):
    members = dict(np.load(FORMAT_1 / f"{model_name}.npz"))
    for key, array in members.items():
        if array.ndim and key not in ("trace", "seen", "codebook/seen"):
            with pytest.raises(VwldaError, match="damaged"):
                vwlda.load(write_modified_archive(tmp_path / "m.npz", members, **{key: array[..., 1:]}))


def test_newer_format_asks_for_an_upgrade(tmp_path):
    with pytest.raises(VwldaError, match=r"format 4.*Upgrade"):
        vwlda.load(write_modified_archive(tmp_path / "m.npz", np.load(FORMAT_1 / "lda.npz"), {"format": 4}))
    table = pq.read_table(FORMAT_1 / "words.parquet")
    pq.write_table(table.replace_schema_metadata({"vwlda": '{"kind": "words", "format": 4}'}), tmp_path / "w.parquet")
    with pytest.raises(VwldaError, match=r"format 4.*Upgrade"):
        vwlda.info(tmp_path / "w.parquet")


def test_wrong_file_type_is_named_in_the_error(tmp_path):
    with pytest.raises(VwldaError, match="is a codebook, not a model"):
        vwlda.load(FORMAT_1 / "codebook.npz")
    with pytest.raises(VwldaError, match="is a model, not a word table"):
        vwlda.fit(FORMAT_1 / "lda.npz", tmp_path / "new.npz")
    with pytest.raises(VwldaError, match="not a features directory"):
        vwlda.learn_codebook(SAMPLES, tmp_path / "new.npz")


def test_pickled_array_is_rejected(tmp_path):
    path = write_modified_archive(tmp_path / "m.npz", np.load(FORMAT_1 / "lda.npz"), alpha=np.array([{}], object))
    with pytest.raises(VwldaError, match="not a model"):
        vwlda.load(path)


def test_programming_error_is_not_reported_as_corruption(tmp_path):
    with pytest.raises(AttributeError), wrap_read_errors(tmp_path, "model"):
        tmp_path.no_such_method()
