"""The container format of codebooks, models and checkpoints: an .npz archive without pickled objects.

The first member is named `vwlda-<file type>` and holds the JSON header. All other members are arrays.
"""

import json
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from vwlda.io.formats.header import HEADER_KEY, FileHeader, parse_header
from vwlda.io.formats.outputs import write_atomically

NamedArrays = dict[str, np.ndarray]


def serialize_archive(file: IO[bytes], header: FileHeader, arrays: NamedArrays) -> None:
    """Write `header` and `arrays` to an open binary `file`."""
    members: dict[str, Any] = {f"{HEADER_KEY}-{header['kind']}": np.array(json.dumps(header).encode()), **arrays}
    np.savez(file, **members)


def write_archive(path: Path, header: FileHeader, arrays: NamedArrays) -> None:
    """Write `header` and `arrays` to `path` atomically."""
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        serialize_archive(file, header, arrays)


def read_archive(path: Path, file_type: str, file: IO[bytes] | None = None) -> tuple[FileHeader, NamedArrays]:
    """Return the header and arrays of an archive of type `file_type`.

    If `file` is passed, it is read instead of `path`, which then only appears in error messages. Call this function
    inside `wrap_read_errors`, because a corrupt archive raises arbitrary exceptions.
    """
    with zipfile.ZipFile(file or path) as archive:
        header_name, *array_names = archive.namelist()
        if not header_name.startswith(f"{HEADER_KEY}-"):
            raise ValueError("it has no vwlda header")
        header = parse_header(_read_member(archive, header_name).item(), path, file_type)
        return header, {name.removesuffix(".npy"): _read_member(archive, name) for name in array_names}


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as stream:
        array = np.lib.format.read_array(stream, allow_pickle=False)
        if stream.read(1):  # Reading to the end also makes zipfile verify the CRC.
            raise ValueError(f"{name} has more bytes than its shape requires")
        return array


def extract_prefixed_arrays(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Return the arrays whose keys start with `prefix/`, with that prefix removed."""
    return {key.removeprefix(f"{prefix}/"): array for key, array in arrays.items() if key.startswith(f"{prefix}/")}


def add_key_prefix(prefix: str, arrays: NamedArrays) -> NamedArrays:
    return {f"{prefix}/{key}": array for key, array in arrays.items()}
