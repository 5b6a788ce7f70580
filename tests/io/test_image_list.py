"""`find_images` without a labels file: the directory scan and the inference of labels and splits."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vwlda.errors import SettingError, VwldaError
from vwlda.images.ids import escape_file_name, path_of
from vwlda.io.datasets.image_list import ImageEntry, find_images
from vwlda.io.datasets.layout import infer_directory_annotations
from vwlda.options.extraction import LabelOptions

JPEG_SIGNATURE = b"\xff\xd8\xff\xe0"


def create_files(root, *names, content=JPEG_SIGNATURE):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def get_annotations(root, **options):
    return {entry.id: (entry.label, entry.split) for entry in find_images(root, LabelOptions(**options)).entries}


LAYOUTS = {
    "no directories": {"a.jpg": (None, None), "b.jpg": (None, None)},
    "classes": {"cat/1.jpg": ("cat", None), "dog/1.jpg": ("dog", None), "dog/2023/may/1.jpg": ("dog", None)},
    "one class": {"cat/1.jpg": ("cat", None), "cat/indoors/1.jpg": ("cat", None)},
    "splits": {
        "Train/cat/1.jpg": ("cat", "train"),
        "TEST/cat/1.jpg": ("cat", "test"),
        "TEST/2.jpg": (None, "test"),
        "validation/dog/x/1.jpg": ("dog", "val"),
        "extra/1.jpg": (None, None),
    },
    "longer names": {"training_set/cat/1.jpg": ("cat", "train"), "test set/cat/1.jpg": ("cat", "test")},
    "only train": {"train/cat/1.jpg": ("cat", "train"), "train/dog/1.jpg": ("dog", "train")},
    "splits in classes": {
        "cat/train/1.jpg": ("cat", "train"),
        "cat/test/1.jpg": ("cat", "test"),
        "cat/2.jpg": ("cat", None),
        "dog/train/1.jpg": ("dog", "train"),
    },
    "a stray test directory": {"cat/1.jpg": ("cat", None), "cat/test/1.jpg": ("cat", None)},
    "unpacked next to a cover": {
        "pets/train/cat/1.jpg": ("cat", "train"),
        "pets/test/cat/1.jpg": ("cat", "test"),
        "cover.jpg": (None, None),
    },
    "vehicles": {"bus/1.jpg": ("bus", None), "train/1.jpg": ("train", None), "test_tube/1.jpg": ("test_tube", None)},
    "vehicles in splits": {
        "train/bus/1.jpg": ("bus", "train"),
        "train/train/1.jpg": ("train", "train"),
        "test/train/1.jpg": ("train", "test"),
    },
    "splits in vehicles": {
        "bus/train/1.jpg": ("bus", "train"),
        "train/train/1.jpg": ("train", "train"),
        "train/test/1.jpg": ("train", "test"),
    },
    "classes next to a test directory": {"cat/1.jpg": ("cat", None), "test/cat/1.jpg": ("cat", "test")},
    "unpacked classes": {"pets/v1/cat/1.jpg": ("cat", None), "pets/v1/dog/1.jpg": ("dog", None)},
    "unpacked splits": {"pets/train/train/cat/1.jpg": ("cat", "train"), "pets/test/test/1.jpg": (None, "test")},
    "unlabelled directory": {"cat/1.jpg": ("cat", None), "Unlabeled/1.jpg": (None, None), "1.jpg": (None, None)},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_determines_labels_and_splits(tmp_path, name):
    assert get_annotations(create_files(tmp_path, *LAYOUTS[name])) == LAYOUTS[name]


@pytest.mark.parametrize(
    "layout",
    [
        "seg_train/a=a,train seg_train/b=b,train seg_test/a=a,test seg_pred=,",
        "seg_train/seg_train/a=a,train seg_train/seg_train/b=b,train seg_test/seg_test/b=b,test",
        "images/train2017=,train images/val2017=,val images/unlabeled2017=,",
        "cars_train=,train cars_test=,test",
        "train_imgs/a=a,train test/a=a,test",
        "train=,train test1=,test",
        "TrainImages/a=a,train dev/a=a,val",
        "fruit_train/a=a,train fruit_train/b=b,train final_test/a=a,test final_test/b=b,test",
        "cats_train=cats,train cats_test=cats,test dogs_train=dogs,train dogs_test=dogs,test",
        "train/a/images=a,train train/b/images=b,train val/images=,val test/unknown=,test",
        "train/images=,train valid/images=,val",
        "train/images/a=a,train train/images/b=b,train test/images/a=a,test test/images/b=b,test",
        "train/a=a,train train/b=b,train test/images/a=a,test",
        "train/photos=photos,train train/drawings=drawings,train test/photos=photos,test",
        "train/good=good,train test/broken=broken,test",
        "train/valid=valid,train train/invalid=invalid,train test/valid=valid,test",
        "val/a=a,val test/a=a,test",
        "images=,",
    ],
)
def test_split_directories_are_recognized_by_their_contents(tmp_path, layout):
    """Each entry is DIRECTORY=LABEL,SPLIT."""
    entries = (entry.split("=") for entry in layout.split())
    expected = {
        f"{directory}/1.jpg": tuple(name or None for name in annotation.split(",")) for directory, annotation in entries
    }
    assert get_annotations(create_files(tmp_path, *expected)) == expected


@pytest.mark.parametrize(
    "layout",
    [
        "valid invalid",
        "control test",
        "training match",
        "control treated test",
        "valid invalid test",
        "valid/may valid/june invalid/may invalid/june",
        "training/day training/night training match/day",
        "freight_train passenger_train",
        "test_tube train_station",
        "match training test interview crowd",
        "photos drawings",
    ],
)
def test_classes_may_be_named_like_splits(tmp_path, layout):
    expected = {f"{directory}/1.jpg": (directory.split("/")[0], None) for directory in layout.split()}
    assert get_annotations(create_files(tmp_path, *expected)) == expected


def test_class_named_like_a_split_gives_a_warning(tmp_path):
    (warning,) = find_images(create_files(tmp_path, "cat/1.jpg", "dog/1.jpg", "test/1.jpg")).warnings
    assert warning.startswith("Used as classes") and warning.endswith("(1): test")


def test_root_named_like_a_split_assigns_that_split(tmp_path, monkeypatch):
    create_files(tmp_path, "Test/cat/1.jpg", "Test/train/1.jpg")
    monkeypatch.chdir(tmp_path / "Test")
    assert get_annotations(Path()) == {"cat/1.jpg": ("cat", "test"), "train/1.jpg": ("train", "test")}


def test_root_named_like_a_split_may_contain_a_class_named_train(tmp_path):
    create_files(tmp_path, "test/train/1.jpg", "val/bus/1.jpg", "val/train/steam/1.jpg", "val/train/diesel/1.jpg")
    assert get_annotations(tmp_path / "test") == {"train/1.jpg": ("train", "test")}
    assert set(get_annotations(tmp_path / "val").values()) == {("bus", "val"), ("train", "val")}


@given(
    st.sets(st.lists(st.sampled_from(["train", "test", "a", "b"]), max_size=4).map(tuple), min_size=1),
    st.sampled_from(["photos", "test"]),
)
def test_label_and_split_come_from_the_path_of_the_directory(directories, root_name):
    annotations = infer_directory_annotations(directories, root_name)
    assert annotations.keys() == directories
    for directory, (label, split) in annotations.items():
        assert label in (None, *directory)
        assert split in (None, root_name, *directory)


def test_disabling_labels_preserves_the_splits(tmp_path):
    create_files(tmp_path, "train/cat/1.jpg", "test/cat/1.jpg")
    assert get_annotations(tmp_path, no_labels=True) == {
        "test/cat/1.jpg": (None, "test"),
        "train/cat/1.jpg": (None, "train"),
    }
    with pytest.raises(SettingError, match="--no-labels"):
        find_images(tmp_path, LabelOptions(labels=tmp_path / "labels.csv", no_labels=True))


def test_root_may_be_a_single_image(tmp_path):
    image_list = find_images(create_files(tmp_path, "test/1.jpg", "test/2.jpg") / "test/1.jpg")
    assert image_list.root == tmp_path / "test"
    assert image_list.entries == [ImageEntry("1.jpg", None, None, None)]


def test_images_are_recognized_by_suffix_or_signature(tmp_path):
    create_files(tmp_path, "no suffix", "wrong.txt", ".hidden.jpg", ".git/1.jpg", "__MACOSX/1.jpg", "Thumbs.db")
    create_files(tmp_path, "out/.vwlda", "out/figures/1.png")
    create_files(tmp_path, "EMPTY.JPG", "jpg", content=b"")
    create_files(tmp_path, "cars.txt", content=b"BMW and other makes that we photographed")
    create_files(tmp_path, "plan", content=b"P1 comes first")
    create_files(tmp_path, "clip.mp4", content=b"\0\0\0\x18ftypmp42")
    create_files(tmp_path, "raw.NEF", content=b"MM\0*")
    image_list = find_images(tmp_path)
    assert [entry.id for entry in image_list.entries] == ["EMPTY.JPG", "no suffix", "wrong.txt"]
    assert image_list.warnings == ["Images in unsupported formats; export them as JPEG, PNG or TIFF (1): raw.NEF"]


def test_unicode_names_are_preserved_and_labels_are_normalized(tmp_path):
    names = ["train/cafe\u0301/a b.jpg", "test/caf\xe9/[1] 'x' 100%E9.jpg", "train/山/=SUM(A1).jpg"]
    image_list = find_images(create_files(tmp_path, *names))
    expected = [(names[1], "café"), (names[0], "café"), (names[2], "山")]
    assert [(entry.id, entry.label) for entry in image_list.entries] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_non_utf8_names_are_escaped(tmp_path):
    names = [r"b/\xff.jpg", os.fsdecode(b"caf\xe9/\xff.jpg")]
    entries = find_images(create_files(tmp_path, *names)).entries
    assert entries == [ImageEntry(r"b/\x5cxff.jpg", "b"), ImageEntry(r"caf\xe9/\xff.jpg", r"caf\xe9")]
    assert [path_of(tmp_path, entry.id) for entry in entries] == [tmp_path / name for name in names]


@pytest.mark.skipif(sys.platform == "win32", reason="names there are not bytes")
@given(st.lists(st.sampled_from([b"\\", b"\\x", b"x", b"5c", b"e9", b"41", b"\xe9", b"\xc3", b"\xa9"]), min_size=1))
def test_file_name_escaping_round_trips(fragments):
    name = os.fsdecode(b"".join(fragments))
    assert path_of(Path("root"), escape_file_name(name).encode().decode()) == Path("root", name)


def test_symbolic_links_are_followed_and_cycles_are_skipped(tmp_path):
    root = create_files(tmp_path, "images/cat/1.jpg", "elsewhere/1.jpg") / "images"
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "alias").symlink_to(root / "cat")
    (root / "cat/2.jpg").symlink_to(tmp_path / "elsewhere/1.jpg")
    (root / "cat/loop").symlink_to(root)
    (root / "cat/up").symlink_to(tmp_path)
    (root / "cat/broken.jpg").symlink_to(root / "missing")
    (root / "cat/self").symlink_to(root / "cat/self")
    image_list = find_images(root)
    assert [entry.id for entry in image_list.entries] == ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg"]
    assert image_list.warnings == [
        "Broken links (2): cat/broken.jpg, cat/self",
        "Skipped, as a link cycle or a second path to a directory (3): alias/, cat/loop/, cat/up/",
    ]


def test_link_in_a_split_has_priority_over_its_target(tmp_path):
    create_files(tmp_path, "all/a/1.jpg", "all/b/1.jpg")
    for split, target in (("train", "a"), ("test", "b")):
        (tmp_path / split).mkdir()
        (tmp_path / split / "cat").symlink_to(tmp_path / "all" / target)
    assert get_annotations(tmp_path) == {"test/cat/1.jpg": ("cat", "test"), "train/cat/1.jpg": ("cat", "train")}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_named_pipe_is_not_opened(tmp_path):
    os.mkfifo(create_files(tmp_path, "1.jpg") / "pipe.jpg")
    assert list(get_annotations(tmp_path)) == ["1.jpg"]


def test_warnings_list_unreadable_directories_unlabelled_images_and_case_conflicts(tmp_path, monkeypatch):
    create_files(tmp_path, "train/Cat/1.jpg", "test/cat/1.jpg", "test/private/1.jpg", "cover.jpg")
    scandir = os.scandir

    def scan_unless_private(directory):
        if directory.endswith("private"):
            raise PermissionError(13, "Permission denied")
        return scandir(directory)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_private)
        assert find_images(tmp_path).warnings == [
            "Directories that cannot be read (1): test/private/",
            "Images in no class directory, left unlabelled (1): cover.jpg",
            "Labels that differ only in case, kept as separate classes (1): Cat and cat",
        ]


def test_missing_or_empty_root_gives_a_one_line_error(tmp_path):
    with pytest.raises(VwldaError, match=r"two\\nlines does not exist"):
        find_images(tmp_path / "two\nlines")
    with pytest.raises(VwldaError, match="holds no images"):
        find_images(create_files(tmp_path, "notes.txt", content=b"none yet"))
