"""Reading a `Legend` from the file passed to `--names`."""

import numpy as np
import pytest

from vwlda.errors import VwldaError
from vwlda.io.formats.names_file import read_legend
from vwlda.segmentation.dendrogram import Dendrogram

DENDROGRAM = Dendrogram.from_similarities(np.eye(4), np.ones(4), 2)


def read_part_names(path):
    return read_legend(path, DENDROGRAM, "m1").parts.names


@pytest.mark.parametrize(
    "contents",
    [
        "0,sky\n3,Fläche, grün".encode(),
        '\ufeffpart,name\r\n0,sky\r\n\r\n1,\r\n3,"Fläche, grün"\r\n'.encode(),
        "Teil;Name\r0; sky ;\r3;Fläche, grün;".encode(),
        "part_0\tsky\nPart 3\tFläche, grün\n".encode("utf-16"),
        'part,share,name\n0,0.2,sky\n3,0.1,"Fläche, grün"\n'.encode(),
    ],
)
def test_common_encodings_and_delimiters_are_accepted(tmp_path, contents):
    (tmp_path / "names.csv").write_bytes(contents)
    assert read_part_names(tmp_path / "names.csv") == {0: "sky", 3: "Fläche, grün"}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"0,sky\n4,sea", "line 2: part 4 .* 0 to 3"),
        (b"0,sky\n0,sea", "line 2: .*twice"),
        (b"-1,sky", "line 1: .*not a part's number"),
        (b"0 sky", "line 1: .*3,sky"),
        (b"sky\nsea", "line 2: .*3,sky"),
        (b"0,gr\xfcn", "not UTF-8"),
    ],
)
def test_malformed_file_is_rejected_with_its_cause(tmp_path, contents, message):
    (tmp_path / "names.csv").write_bytes(contents)
    with pytest.raises(VwldaError, match=message):
        read_part_names(tmp_path / "names.csv")


@pytest.mark.parametrize(
    "text",
    [
        "object 1,sea\n3,1,000 trees",
        'My names\n\nnumber,name,model\nobject_1,sea,m1-2\npart_3,"1,000 trees",m1\npart_2,,m1',
        "object;name\n1;sea\npart 3;1,000 trees",
        'name,number\nsea,object 1\n"1,000 trees",3',
        'count,name,no\n0,sea,object 1\n2,"1,000 trees",3',
        "Name;Object\nsea;1\n1,000 trees;part 3",
        "Name;Teil\n1,000 trees;3\nsea;object 1",
        "label;index\n1,000 trees;3\nsea;object 1",
        "model;count;name;number\nm1;7;1,000 trees;3\nm1-2;9;sea;object 1",
    ],
)
def test_one_file_names_objects_and_parts(tmp_path, text):
    (tmp_path / "names.csv").write_text(text)
    legend = read_legend(tmp_path / "names.csv", DENDROGRAM, "m1")
    assert (legend.objects.names, legend.parts.names) == ({1: "sea"}, {3: "1,000 trees"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sky,3", "line 1: .*number and then a name"),
        ("name,part\n3,sky", "line 2: 'sky' is not a part's number"),
        ("name,part\nsky, blue,3", "line 2: .*in quotes"),
        ("object 2,sea", "objects run from 0 to 1"),
        ("number,name,model\n0,sky,m2", "another model"),
        ("number,name,model\nobject_0,sky,m1-3", "Give --objects 3"),
    ],
)
def test_swapped_columns_and_mismatched_models_are_rejected(tmp_path, text, message):
    (tmp_path / "names.csv").write_text(text)
    with pytest.raises(VwldaError, match=message):
        read_part_names(tmp_path / "names.csv")
