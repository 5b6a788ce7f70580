"""The keys and columns that the code writes equal those of the files in tests/formats/3.

A failure means that the file format has changed. Restore the key, or add a format version with its own directory.
"""

import importlib
import json
import pkgutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vwlda
from tests.io.support import FORMAT_1, FORMAT_2, FORMAT_3

ARCHIVE_NAMES = ("codebook.npz", "lda.npz", "scene.npz", "pictures/codebook.npz")
# Values of STORED_KEYS that no file in tests/formats has: optional settings and arrays, and checkpoint state.
KEYS_WITHOUT_RELEASED_FILE = {
    "word_sums",
    "image_sums",
    *("window", "bands", "summary_rows", "band_counts", "band_names", "windows_for_scenes_only"),
    *(
        "pixel_size",
        "model_pixel_size",
        "model_image_side",
        "resample",
        "plane",
        "full_depth_texture",
        "accepted_scales",
    ),
    *("axes/directions", "axes/scales", "axes/centre"),
    *("by_image", "by_word", "image_logs", "word_logs", "run", "bound"),
}
PACKAGES_WITH_STORED_KEYS = ("analysis", "classifier", "encoding", "io", "models", "options", "segmentation")


@pytest.fixture(scope="module")
def written_files(tmp_path_factory):
    """A directory with the layout of FORMAT_3, written by the current code from the same images and options."""
    root, images = tmp_path_factory.mktemp("written"), FORMAT_1 / "images"
    vwlda.extract(
        images, root / "features", descriptors=["dense-sift", "colour"], max_side=64, orientation="any", test_fraction=0
    )
    vwlda.learn_codebook(root / "features", root / "codebook.npz", words=40)
    vwlda.words(root / "features", root / "codebook.npz", root / "words.parquet")
    for model_name in ("lda", "scene"):
        vwlda.fit(root / "words.parquet", root / f"{model_name}.npz", model=model_name, parts=8, iterations=3)
    vwlda.learn_codebook(FORMAT_2 / "pictures/features", root / "pictures/codebook.npz", words=200)
    # `run` stores preprocessed pixels instead of descriptors.
    vwlda.run(images, root / "run", words=40, parts=2, test_fraction=0)
    (root / "run/features").rename(root / "pictures/features")
    return root


def flatten_keys(header, prefix=""):
    """Return the keys of nested dicts as paths, such as `extraction/max_side`."""
    keys = {prefix + key for key in header}
    for key, value in header.items():
        if isinstance(value, dict):
            keys |= flatten_keys(value, f"{prefix}{key}/")
    return keys


def read_archive_keys(path):
    """Return the array keys and the header keys."""
    with np.load(path) as archive:
        return set(archive), flatten_keys(json.loads(archive[archive.files[0]].item()))


def read_manifest(directory):
    return json.loads((directory / "manifest.json").read_bytes())


def read_shard_schema(directory):
    return pa.ipc.open_file(next(directory.glob("shard-*.arrow")).read_bytes()).schema


@pytest.mark.parametrize("name", ARCHIVE_NAMES)
def test_archive_keys_match_format_3(name, written_files):
    array_keys, header_keys = read_archive_keys(written_files / name)
    expected_array_keys, expected_header_keys = read_archive_keys(FORMAT_3 / name)
    assert array_keys == expected_array_keys
    assert header_keys == expected_header_keys


@pytest.mark.parametrize("name", ["features", "pictures/features"])
def test_manifest_keys_and_columns_match_format_3(name, written_files):
    manifest, expected = read_manifest(written_files / name), read_manifest(FORMAT_3 / name)
    assert manifest["columns"] == expected["columns"]
    assert flatten_keys(manifest) == flatten_keys(expected)


def test_manifest_records_match_format_3(written_files):
    """Records are stored by position. The shard name, in column 7, depends on the version."""
    actual, expected = (
        [record[:7] + record[8:] for record in read_manifest(root / "features")["records"]]
        for root in (written_files, FORMAT_3)
    )
    assert actual == expected


@pytest.mark.parametrize("name", ["features", "pictures/features"])
def test_shard_columns_and_header_keys_match_format_3(name, written_files):
    schema, expected = read_shard_schema(written_files / name), read_shard_schema(FORMAT_3 / name)
    assert schema.remove_metadata() == expected.remove_metadata()
    assert json.loads(schema.metadata[b"vwlda"]).keys() == json.loads(expected.metadata[b"vwlda"]).keys()


def test_word_table_columns_and_header_keys_match_format_3(written_files):
    footer, expected = (pq.read_metadata(root / "words.parquet") for root in (written_files, FORMAT_3))
    assert footer.schema.equals(expected.schema)
    assert footer.metadata.keys() == expected.metadata.keys()
    assert flatten_keys(json.loads(footer.metadata[b"vwlda"])) == flatten_keys(json.loads(expected.metadata[b"vwlda"]))


def test_every_stored_key_is_in_a_released_file_or_listed():
    paths = set(read_shard_schema(FORMAT_3 / "features").names)
    for archive_path in [
        *(FORMAT_3 / name for name in ARCHIVE_NAMES),
        *FORMAT_1.glob("*.npz"),
        *(FORMAT_2 / name for name in ARCHIVE_NAMES),
    ]:
        paths = paths.union(*read_archive_keys(archive_path))
    modules = [
        importlib.import_module(module_info.name)
        for package in (importlib.import_module(f"vwlda.{name}") for name in PACKAGES_WITH_STORED_KEYS)
        for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    stored_keys = {key for cls in classes for key in vars(cls).get("STORED_KEYS", {}).values()}
    unreleased_keys = {key for key in stored_keys if not any(f"/{path}".endswith(f"/{key}") for path in paths)}
    assert unreleased_keys == KEYS_WITHOUT_RELEASED_FILE
