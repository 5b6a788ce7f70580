"""The `group` command: the table of clusters and the directories of links."""

import shutil
from collections import defaultdict

import pytest
from PIL import Image

import vwlda
from tests.support import read_csv, run_cli
from vwlda.errors import SettingError, VwldaError


@pytest.fixture
def run_inputs(finished_run):
    return finished_run / "model.npz", finished_run / "words.parquet"


def test_default_clusters_match_the_scene_classes(finished_run, run_inputs, tmp_path):
    rows = read_csv(finished_run / "groups.csv")
    assert list(rows[0]) == ["image", "split", "label", "group", "rank"]
    clusters = defaultdict(list)
    for row in rows:
        clusters[row["group"]].append(row)
    assert sorted(clusters) == ["0", "1", "2"]
    for members in clusters.values():
        assert len({row["label"] for row in members}) == 1
        assert sorted(int(row["rank"]) for row in members) == list(range(1, 16))
    vwlda.group(*run_inputs, tmp_path / "groups.csv", jobs=1)
    assert read_csv(tmp_path / "groups.csv") == rows


@pytest.mark.parametrize("n_clusters", [1, 7, 45])
def test_requested_clusters_are_nonempty_and_sorted_by_size(run_inputs, n_clusters):
    sizes = [cluster["n_images"] for cluster in vwlda.group(*run_inputs, groups=n_clusters)["groups"]]
    assert (len(sizes), sum(sizes), sizes) == (n_clusters, 45, sorted(sizes, reverse=True))
    assert min(sizes) > 0


def test_more_clusters_than_images_are_rejected(run_inputs):
    with pytest.raises(SettingError, match="--groups is 46"):
        vwlda.group(*run_inputs, groups=46)


def test_renamed_link_directories_are_read_as_classes(run_inputs, scenes, tmp_path):
    link_root = tmp_path / "links"
    assert run_cli("group", *run_inputs, "--links", link_root).stdout.startswith("3 groups of 45 images")
    for directory in sorted(link_root.glob("group_*")):
        first_link = min(directory.iterdir())
        assert first_link.name.startswith("01_")
        label = first_link.name.split("_")[1]
        assert first_link.read_bytes() == (scenes / label / first_link.name[3:]).read_bytes()
        directory.rename(link_root / label)
    summary = vwlda.extract(link_root, tmp_path / "features", store_descriptors=False)
    assert summary["classes"] == {"coast": 15, "forest": 15, "street": 15}


def test_links_to_missing_images_are_rejected(run_inputs, tmp_path):
    with pytest.raises(VwldaError, match="--images"):
        vwlda.group(*run_inputs, links=tmp_path / "links", images=tmp_path)
    assert not (tmp_path / "links").exists()


def test_blank_image_has_no_cluster_and_corrupt_image_is_skipped(finished_run, scenes, tmp_path):
    image_root = tmp_path / "images"
    image_root.mkdir()
    Image.new("L", (64, 64)).save(image_root / "blank.png")
    (image_root / "corrupt.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(VwldaError, match="No image has any words"):
        vwlda.group(finished_run / "model.npz", image_root)
    shutil.copy(scenes / "coast/coast_000.jpg", image_root)
    summary = vwlda.group(finished_run / "model.npz", image_root, tmp_path / "groups.csv")
    assert [(row["group"], row["rank"]) for row in read_csv(tmp_path / "groups.csv")] == [("", ""), ("0", "1")]
    assert list(summary["skipped"]) == ["corrupt.jpg"]
