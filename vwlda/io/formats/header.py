"""The JSON header of every file that a later stage reads, and the errors for unreadable files.

A header has the keys `kind` (the file type), `format` (the format version) and `vwlda` (the package version), followed
by the keys of its file type.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vwlda import __version__
from vwlda.errors import VwldaError

FORMAT_VERSION = 3
HEADER_KEY = "vwlda"
_COMMAND_BY_FILE_TYPE = {"features": "extract", "codebook": "codebook", "words": "words", "model": "fit"}
_FILE_TYPE_DISPLAY_NAMES = {"features": "features directory", "words": "word table"}
# These exceptions indicate a bug or a broken installation, and must not be reported as a damaged file.
_INTERNAL_ERRORS = (AssertionError, AttributeError, ImportError, IndexError, NameError, TypeError, ZeroDivisionError)

FileHeader = dict[str, Any]


def create_header(file_type: str, **fields: Any) -> FileHeader:
    return {"kind": file_type, "format": FORMAT_VERSION, "vwlda": __version__, **fields}


def _format_file_type(file_type: str) -> str:
    """Return a singular noun for `file_type`, for use in messages."""
    return _FILE_TYPE_DISPLAY_NAMES.get(file_type, f"{file_type} file" if file_type.endswith("s") else file_type)


def parse_header(text: str | bytes, path: Path, expected_type: str) -> FileHeader:
    """Parse the header of `path`, and check its format version and that its type is `expected_type`."""
    header = json.loads(text)
    if not isinstance(header, dict) or not isinstance(version := header["format"], int):
        raise ValueError("it has no vwlda header")
    if version > FORMAT_VERSION:
        raise VwldaError(f"{path} has format {version}; this vwlda reads up to format {FORMAT_VERSION}. Upgrade vwlda.")
    if header["kind"] != expected_type:
        raise make_file_type_error(path, header["kind"], _format_file_type(expected_type))
    return header


def make_file_type_error(path: Path, actual_type: str, expected_description: str) -> VwldaError:
    mismatch = f"{path} is a {_format_file_type(actual_type)}, not a {expected_description}"
    return VwldaError(f"{mismatch}. Check the order of the arguments.")


@contextmanager
def wrap_read_errors(path: Path, file_type: str, remedy: str | None = None) -> Iterator[None]:
    """Convert the exceptions of reading a missing, inaccessible or corrupt `path` into a one-line VwldaError.

    The message ends with `remedy`, which by default names the command that creates a file of type `file_type`.
    """
    remedy = remedy or f"Recreate it with `vwlda {_COMMAND_BY_FILE_TYPE[file_type]}`."
    type_name = _format_file_type(file_type)
    try:
        yield
    except FileNotFoundError as error:
        raise VwldaError(f"{path} does not exist. {remedy}") from error
    except (PermissionError, IsADirectoryError) as error:
        raise VwldaError(f"Cannot read {path} as a {type_name}: {error.strerror}. Check the path.") from error
    except Exception as error:
        # The subclass SettingError is converted too: here, it means that the file stores an invalid setting.
        if type(error) is VwldaError or isinstance(error, _INTERNAL_ERRORS):
            raise
        detail = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:160]
        raise VwldaError(f"{path} is damaged or is not a {type_name} ({detail.rstrip('.')}). {remedy}") from error
