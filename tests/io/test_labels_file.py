"""The `--labels` file: CSV parsing, column detection, and matching rows to images."""

import csv
import io
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vwlda.errors import VwldaError
from vwlda.io.datasets.image_list import ImageEntry, find_images
from vwlda.io.datasets.labels_file import read_labels_file
from vwlda.io.datasets.text_table import read_csv_table
from vwlda.options.extraction import LabelOptions

IMAGE_IDS = ["a/1.jpg", "a/café 2.jpg", "b/1.jpg", "b/3.png"]


@pytest.fixture
def apply_labels(tmp_path):
    """A function that applies a labels file to a directory named photos, and returns annotations and warnings."""

    def apply_labels_file(text, image_ids=IMAGE_IDS, **columns):
        for image_id in image_ids:
            (tmp_path / "photos" / image_id).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "photos" / image_id).touch()
        (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        image_list = find_images(tmp_path / "photos", LabelOptions(labels=tmp_path / "labels.csv", **columns))
        annotations = {
            entry.id: (entry.label, entry.split) for entry in image_list.entries if entry.label or entry.split
        }
        return annotations, image_list.warnings

    return apply_labels_file


@pytest.mark.parametrize(
    "text",
    [
        "image,label\na/1.jpg,sea\nb/3.png,007",
        "\ufeffImage;LABEL\r\na\\1.jpg;sea\r\n;\r\n\r\n.\\b\\3.png;007\r\n",
        'My "best photos, 2024\n\nlabel\tnotes\timage\nsea\tx;y,z\ta/1.jpg\n007\t\tb/3.png\n',
        'sep=;\r File Name ; Class \r a/1.jpg ; "sea"\r b/3.png ; 007 \r',
        ",image,label,,\n0,a/1.jpg,sea,,\n,image,label,,\n1,b/3.png,007,,\n2,b/3.png,007,,\n",
        'image,label,notes\na/1.jpg,sea,"two,\nlines"\nb/3.png,007\n',
        "image,label\na/1.jpg,sea\0\n\ufeffimage,label\nb/3.png,\u200b007\xa0\n",
        "image,label\nphotos/a/1.jpg,sea\n3.png,007\n",
        "image\tlabel\r\na/1.jpg\tsea\r\nb/3.png\t007".encode("utf-16"),
        "id,label\na/1,sea\n3,007\n",
        "Filenames,labels\na/1.jpg,sea\nb/3.png,007\nb/1.jpg,NA\n",
        "Name,My survey\n\nimage,label\na/1.jpg,sea\nb/3.png,007\n",
        "filename, sea, 007, Unlabeled\na/1.jpg, 1, 0, 0\nb/3.png, 0, 1, 0\nb/1.jpg, 0, 0, 1\n",
        "image,sea,007,remarks\na/1.jpg,1E+00,,calm\nb/3.png,,1,\n",
        "image,label,is_valid\na/1.jpg,sea,\nb/3.png,007,\n",
        ",image,007,sea\n0,a/1.jpg,0.0,1.0\n1,b/3.png,TRUE,FALSE\n2,b/1.jpg,0,0\n",
        "image,label,vehicle,status\na/1.jpg,sea,train,valid\nb/3.png,007,bus,valid\n",
        "image,label\nA/1.JPG,sea\n3,007\n",
        "image,label\nC:\\Users\\me\\pics\\a\\1.jpg,sea\nC:\\Users\\me\\pics\\b\\3.png,007\n",
    ],
)
def test_equivalent_files_give_the_same_labels(apply_labels, text):
    assert apply_labels(text)[0] == {"a/1.jpg": ("sea", None), "b/3.png": ("007", None)}


def test_absolute_paths_and_decomposed_accents_match(apply_labels, tmp_path):
    text = f"image,label\n{tmp_path}/photos/a/1.jpg,caf\xe9\na/cafe\u0301 2.jpg,cafe\u0301\n"
    assert apply_labels(text)[0] == {"a/1.jpg": ("café", None), "a/café 2.jpg": ("café", None)}


def test_split_column_overrides_the_directory_layout(apply_labels):
    image_ids = ["train/x/1.jpg", "train/x/2.jpg", "test/x/3.jpg"]
    assert apply_labels("image,label,split\n1.jpg,sea,Validation\n2.jpg,sky,\n", image_ids)[0] == {
        "train/x/1.jpg": ("sea", "val"),
        "train/x/2.jpg": ("sky", "train"),
        "test/x/3.jpg": (None, "test"),
    }


@pytest.mark.parametrize(
    ("column", "cells", "splits"),
    [
        ("set", "train test NA", ["train", "test", None]),
        ("Usage", "Training PublicTest dev", ["train", "test", "val"]),
        ("group", "train test train", ["train", "test", "train"]),
        ("is_valid", "False True False", ["train", "val", "train"]),
        ("is_training_image", "1 0 NA", ["train", "test", None]),
        ("is_train,is_valid", "1,0 0,1 0,0", ["train", "val", "test"]),
    ],
)
def test_split_column_is_recognized_under_other_names(apply_labels, column, cells, splits):
    rows = [f"{image_id},sea,{cell}" for image_id, cell in zip(IMAGE_IDS, cells.split(), strict=False)]
    annotations, warnings = apply_labels("\n".join([f"image,label,{column}", *rows]))
    assert [split for _, split in annotations.values()] == splits
    assert column.split(",")[0] in warnings[0]


def test_ambiguous_column_without_split_values_gives_a_warning(apply_labels):
    annotations, warnings = apply_labels("image,label,fold\na/1.jpg,sea,3\n")
    assert (annotations, warnings[0][-9:]) == ({"a/1.jpg": ("sea", None)}, "(1): fold")


def test_column_overrides_select_the_columns(apply_labels):
    text = "Foto;Art;label;Test\na/1.jpg;sea;x;yes\nb/3.png;sky;x;no\n"
    annotations, _ = apply_labels(text, image_column="foto", label_column="Art", split_column="Test")
    assert annotations == {"a/1.jpg": ("sea", "test"), "b/3.png": ("sky", "train")}
    with pytest.raises(VwldaError, match=r"no column 'Sorte' among 'Foto', 'Art'.*--label-column"):
        apply_labels(text, image_column="Foto", label_column="Sorte")


def test_percent_encoded_upload_urls_match(apply_labels):
    text = "choice,id,image\nsea,1,/data/upload/4/99aa00ff-caf%C3%A9%202.jpg\nsky,2,/data/upload/4/0a1b2c3d-3.png\n"
    assert apply_labels(text)[0] == {"a/café 2.jpg": ("sea", None), "b/3.png": ("sky", None)}


@pytest.mark.parametrize(
    "names", [("Paris, France", "Lyon, France"), ("1,000 trees", "0,5"), ("sea lion", "sea"), ("None", "scratch")]
)
def test_labels_that_resemble_lists_or_missing_values_are_preserved(apply_labels, names):
    annotations, _ = apply_labels('image,label\na/1.jpg,"{}"\nb/1.jpg,"{}"\n'.format(*names))
    assert tuple(name for name, _ in annotations.values()) == names


def test_unmatched_rows_and_images_give_warnings(apply_labels):
    assert apply_labels("image,label\na/1.jpg,sea\nb/1.jpg,\nc/1.jpg,sky\n,sky\n")[1] == [
        "Label rows that match no image (2): 'c/1.jpg' on line 4, '' on line 5",
        "Images with no row in the labels file, left unlabelled (2): a/café 2.jpg, b/3.png",
        "Images whose row has an empty label (1): b/1.jpg",
    ]


def test_row_of_one_split_does_not_match_another_split(apply_labels):
    with pytest.raises(VwldaError, match="No row"):
        apply_labels("image,label\ntest/a/1.jpg,sea\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\na/1.jpg,café\n".encode("cp1252"), "CSV UTF-8"),
        ("", "no header"),
        ("a/1.jpg,sea\n", "no header"),
        ("image,label\n", "no rows"),
        ("image,species,size\na/1.jpg,gull,1\n", "line 1: .*'image', 'species', 'size'.*--label-column"),
        ("foto,label\na/1.jpg,gull\n", "line 1: .*'foto', 'label'.*--image-column"),
        ('image,label\na/1.jpg,"desert,sea"\n', "line 2: 'desert,sea' is several labels"),
        ("image,label\na/1.jpg,sea\nb/1.jpg,desert; sea\n", "line 3: .* several labels"),
        ("image,tags\na/1.jpg,sea\nb/1.jpg,sky\nb/3.png,sky sea\n", "line 4: .* several labels"),
        ("image,label\na/1.jpg,\"['desert', 'sea']\"\n", "line 2: .* several labels"),
        ("image,a,b\na/1.jpg,1,0\nb/1.jpg,0,1\nb/3.png,#REF!,1\n", "line 4: 'a' is '#REF!'"),
        ("image,species,blurred,flash\na/1.jpg,gull,1,0\nb/1.jpg,tern,0,0\n", "--label-column"),
        ("image,desert,sea\na/1.jpg,1,1\n", r"line 2: .*several labels \(desert, sea\)"),
        ("image,label,set\na/1.jpg,a,train\nb/1.jpg,a,test\nb/3.png,a,tset\n", "line 4: the split is 'tset'"),
        ("image,label,Label\na/1.jpg,sea,sky\n", "line 1: two columns are named 'label'"),
        ("image,label\nz.jpg,sea\n", "No row .* 'z.jpg'.* 'a/1.jpg'"),
        ("image,label\n1.jpg,sea\n", "line 2: '1.jpg' could be a/1.jpg, b/1.jpg"),
        ("image,label\na/1.jpg,sea\n\na\\1.jpg,sky\n", "line 4: a/1.jpg has another label or split on line 2"),
        ("image,label,split\na/1.jpg,sea,tset\n", "line 2: the split is 'tset'"),
        ("image,label\na/1.jpg,sea, calm\n", "line 2: more cells"),
        ('image,label\na/1.jpg,"sea\nb/1.jpg,sky\n', "line 2: .*quote"),
        ('image,label,notes\na/1.jpg,sea,"open\nb/1.jpg,sky,\n', "line 2: .*quote"),
    ],
)
def test_invalid_file_is_rejected_with_the_cause(apply_labels, text, message):
    with pytest.raises(VwldaError, match=message) as raised:
        apply_labels(text)
    assert "labels.csv" in str(raised.value)


def test_missing_file_is_named_in_the_error(tmp_path):
    with pytest.raises(VwldaError, match=r"missing\.csv"):
        read_labels_file(tmp_path / "missing.csv", LabelOptions())


CHARACTERS = st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(" ,;\t|\"'")
CELLS = st.text(CHARACTERS, max_size=8).map(lambda text: unicodedata.normalize("NFC", text).strip())


@given(
    rows=st.lists(st.tuples(CELLS.map("{}.jpg".format), CELLS, st.sampled_from(["train", "val", "test", ""]))),
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    titles=st.lists(CELLS, max_size=2),
    set_case=st.sampled_from([str.lower, str.upper, str.title]),
)
def test_any_csv_dialect_round_trips(
    tmp_path_factory, rows, order, delimiter, newline, quoting, encoding, titles, set_case
):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([title, "", ""] for title in titles)
    writer.writerows([row[column] for column in order] for row in [set_case("image label split").split(), *rows])
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    table = read_csv_table(path, "--labels", lambda cells: set_case("image") in cells)
    assert [cells for _, cells in table.rows[1:]] == [[row[column] for column in order] for row in rows]


# Concatenations of valid cells, delimiters, quotes, control characters and a byte that is invalid in UTF-8.
FRAGMENTS = [b"1.jpg", b"sea", b"test", b".", *(bytes([byte]) for byte in b',;"\n\r\\/\0\x1b\xe9')]
ARBITRARY_BYTES = st.lists(st.sampled_from(FRAGMENTS)).map(b"".join)


def find_single_image(tmp_path_factory, labels_data):
    """Apply the labels file `labels_data` to a directory that contains only 1.jpg."""
    root = tmp_path_factory.getbasetemp() / "one image"
    root.mkdir(exist_ok=True)
    (root / "1.jpg").touch()
    (root / "labels.csv").write_bytes(labels_data)
    return find_images(root, LabelOptions(labels=root / "labels.csv"))


@given(ARBITRARY_BYTES)
def test_quoted_cell_of_an_unused_column_may_contain_any_utf8(tmp_path_factory, data):
    labels_data = b'image,notes,label,split\n1.jpg,"%s",sea,test\n' % data.replace(b'"', b'""')
    if b"\xe9" in data:
        with pytest.raises(VwldaError, match="is not UTF-8"):
            find_single_image(tmp_path_factory, labels_data)
    else:
        image_list = find_single_image(tmp_path_factory, labels_data)
        assert (image_list.entries, image_list.warnings) == ([ImageEntry("1.jpg", "sea", "test")], [])


@given(ARBITRARY_BYTES.map(lambda data: data.replace(b"\xe9", b"")))
def test_arbitrary_rows_never_change_a_valid_row_and_errors_cite_their_line(tmp_path_factory, data):
    try:
        image_list = find_single_image(tmp_path_factory, b"image,label,split\n1.jpg,sea,test\n" + data)
    except VwldaError as error:
        # Only an extra cell, a quote or a conflicting row for the same image can be invalid.
        assert any(fragment in data for fragment in (b",", b'"', b"1.jpg"))
        assert str(error).isprintable()
        line_number = int(re.search(r"labels\.csv, line (\d+): ", str(error))[1])
        assert 3 <= line_number <= 2 + len(data.splitlines())
    else:
        assert image_list.entries == [ImageEntry("1.jpg", "sea", "test")]
        assert all(warning.isprintable() for warning in image_list.warnings)
        if b"\x1b" in data and b"1.jpg" not in data:
            assert any(warning.startswith("Label rows that match no image") for warning in image_list.warnings)
