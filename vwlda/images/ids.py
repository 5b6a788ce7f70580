r"""Conversion between file paths and image ids.

An image id is the path of the image relative to the data set root, with `/` as the separator, as valid UTF-8. A byte
that is not valid UTF-8 is escaped, as in `\xe9`. A literal backslash that would be parsed as the start of such an
escape is written as `\x5c`, and a `#` that would be parsed as the start of a fragment as `\x23`, which makes the
conversion reversible. `vwlda.core.sub_images` defines fragments.
"""

import os
import re
from pathlib import Path

from vwlda.core.sub_images import split_image_id

_BYTE_ESCAPE_PATTERN = re.compile(rb"\\x(23|5c|[89a-f][0-9a-f])")


def escape_file_name(name: str) -> str:
    """Convert `name`, as the `os` module returns it (possibly with surrogate escapes), to valid UTF-8."""
    escaped_name = _BYTE_ESCAPE_PATTERN.sub(rb"\\x5cx\1", os.fsencode(name)).decode("utf-8", "backslashreplace")
    prefix, fragment = split_image_id(escaped_name)
    return rf"{prefix}\x23{fragment}" if fragment else escaped_name


def path_of(root: Path, id: str) -> Path:
    """Return the path of the file that contains the image `id` under the directory `root`, undoing the escapes."""
    file_id, _ = split_image_id(id)
    return root / os.fsdecode(_BYTE_ESCAPE_PATTERN.sub(lambda match: bytes([int(match[1], 16)]), file_id.encode()))


def make_absolute_path(path: Path) -> Path:
    """Return `path` as a normalized absolute path. Unlike `Path.resolve`, this does not follow symbolic links."""
    return Path(os.path.normpath(path.absolute()))
