"""Maps directories track the source image of each map, and link directories keep the user's deletions."""

import json
import shutil

import pytest

import vwlda
from vwlda.errors import VwldaError
from vwlda.io.formats.map_directory import open_map_output_directory
from vwlda.io.formats.output_manifest import OUTPUT_MANIFEST_FILENAME


def list_overlays(directory):
    return sorted(path.name for path in directory.glob("*overlay.jpg"))


def copy_image(scenes, path, class_name="coast"):
    path.parent.mkdir(exist_ok=True)
    return shutil.copy(scenes / class_name / f"{class_name}_000.jpg", path)


@pytest.mark.parametrize(("input_name", "is_format_2"), [("photos", False), ("photos", True), ("photos/a.jpg", False)])
def test_maps_of_a_deleted_image_are_removed_for_all_commands(scenes, finished_run, tmp_path, input_name, is_format_2):
    model_path, maps = finished_run / "model.npz", tmp_path / "maps"
    for name in ("a.jpg", "private.jpg"):
        copy_image(scenes, tmp_path / "photos" / name)
    for command in (vwlda.infer, vwlda.classify):
        command(model_path, tmp_path / "photos", maps=maps)
    manifest_path = maps / OUTPUT_MANIFEST_FILENAME
    if is_format_2:
        entries = map(json.loads, manifest_path.read_text().strip().splitlines())
        manifest_path.write_text("".join(f"\n{json.dumps(entry[:6])}" for entry in entries))
    (tmp_path / "photos/private.jpg").unlink()
    vwlda.infer(model_path, tmp_path / input_name, maps=maps)
    assert list_overlays(maps) == ["a.jpg.classes-overlay.jpg", "a.jpg.overlay.jpg"]
    assert list(maps.glob("private*")) == [] and "private" not in manifest_path.read_text()


def test_equally_named_images_keep_separate_maps(scenes, finished_run, tmp_path):
    def write_maps(image_path):
        vwlda.infer(finished_run / "model.npz", image_path, maps=maps)
        return {name: (maps / name).read_bytes() for name in list_overlays(maps)}

    maps = tmp_path / "maps"
    first_path = copy_image(scenes, tmp_path / "2023/scene.jpg")
    second_path = copy_image(scenes, tmp_path / "2024/scene.jpg", "forest")
    first_overlays, both_overlays = write_maps(first_path), write_maps(second_path)
    assert list(both_overlays) == ["scene.jpg.overlay.jpg", "scene.jpg~2.overlay.jpg"]
    assert first_overlays.items() < both_overlays.items()
    assert write_maps(second_path) == write_maps(first_path) == both_overlays
    (tmp_path / "2023").rename(tmp_path / "unmounted")
    assert write_maps(second_path) == both_overlays
    (tmp_path / "2023").mkdir()
    assert list(write_maps(second_path)) == ["scene.jpg~2.overlay.jpg"]


def test_directory_named_like_a_map_does_not_collide_with_it(tmp_path):
    with open_map_output_directory(tmp_path, "maps") as writer:
        for image_id in ("a.jpg", "a.jpg.classes-overlay.jpg/b.jpg"):
            writer.write_file(writer.allocate_unique_stem(image_id) + ".classes-overlay.jpg", b"overlay")
    assert len([path for path in tmp_path.rglob("[!.]*") if path.is_file()]) == 2


def write_links(directory, image_path, names=("group_0/1.jpg", "group_0/2.jpg", "group_1/1.jpg")):
    with open_map_output_directory(directory, "links") as writer:
        for name in names:
            writer.link_image(name, image_path)
        writer.remove_stale_files()


@pytest.mark.parametrize(
    "edit_links",
    [
        lambda directory: (directory / "group_0/2.jpg").unlink(),
        lambda directory: shutil.rmtree(directory / "group_1"),
        lambda directory: (directory / "group_0/2.jpg").rename(directory / "2.jpg"),
    ],
    ids=["link", "cluster", "moved"],
)
def test_deleted_links_are_not_restored(scenes, tmp_path, edit_links):
    write_links(tmp_path, scenes / "coast/coast_000.jpg")
    edit_links(tmp_path)
    expected_paths = sorted(tmp_path.rglob("*.jpg"))
    for _ in range(2):
        with pytest.raises(VwldaError, match="rearranged"):
            write_links(tmp_path, scenes / "coast/coast_000.jpg")
    assert sorted(tmp_path.rglob("*.jpg")) == expected_paths


def test_links_are_rewritten_after_an_interruption_or_if_all_are_deleted(scenes, tmp_path):
    image_path = scenes / "coast/coast_000.jpg"
    write_links(tmp_path, image_path)
    with pytest.raises(KeyboardInterrupt), open_map_output_directory(tmp_path, "links") as writer:
        writer.link_image("group_2/1.jpg", image_path)
        writer.remove_stale_files()
        raise KeyboardInterrupt
    for _ in range(2):
        write_links(tmp_path, image_path)
        assert len(list(tmp_path.rglob("*.jpg"))) == 3
        for name in ("group_0", "group_1"):
            shutil.rmtree(tmp_path / name)
