"""What a run directory remembers from one `vwlda run` to the next, in a hidden JSON file."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from vwlda.errors import VwldaError
from vwlda.images.ids import make_absolute_path
from vwlda.io.formats.outputs import write_atomically
from vwlda.options.pipeline import RunOptions

_STATE_FILENAME = ".vwlda-run.json"
# The options that say how to read the labels file. They are remembered with it.
_LABEL_COLUMN_OPTIONS = ("image_column", "label_column", "split_column")

# The value of the column `model` of a names file, by level ("part" or "object"). Equal tags imply equal indices.
ModelTags = dict[str, str]


@dataclass
class RunState:
    """The contents of the file. The field names are part of the file format."""

    # The remembered options, or None if they are unknown, as before format 3. A path is stored as a list of the
    # absolute path and the path relative to the run directory.
    options: dict[str, Any] | None = None
    images: str | None = None  # The absolute path of IMAGES.
    model_tags: ModelTags | None = None  # Of the last model, which `names.csv` refers to.
    stale_names: dict[str, ModelTags] = field(default_factory=dict)  # By hash of a names file that was set aside.

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the state of the run directory. A missing or corrupt file gives the defaults."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            return cls(**json.loads((directory / _STATE_FILENAME).read_bytes()))
        return cls()

    def write_file(self, directory: Path) -> None:
        with write_atomically(directory / _STATE_FILENAME) as temp_path:
            temp_path.write_text(json.dumps(asdict(self), indent=1), encoding="ascii")

    def record_options(self, options: RunOptions) -> None:
        """Replace the remembered options with those of `options`."""
        self.images, self.options = str(make_absolute_path(options.images)), {}
        if options.labels:
            self.options["labels"] = _serialize_path(options.labels, options.output)
            self.options |= {name: getattr(options, name) for name in _LABEL_COLUMN_OPTIONS}

    def restore_options(self, options: RunOptions) -> RunOptions:
        """Return `options` with the remembered labels file and its columns, unless they specify a source of labels.

        The columns also apply to a file of `options.labels` that is the remembered one at a new path.
        """
        if options.no_labels or not self.options:
            return options
        absolute_path, relative_path = self.options["labels"]
        candidates = [Path(absolute_path), make_absolute_path(options.output.resolve() / relative_path)]
        if self.images != str(make_absolute_path(options.images)):  # The project has been moved or copied.
            candidates.reverse()
        labels = next(filter(Path.is_file, candidates), None)
        columns = {name: getattr(options, name) or self.options[name] for name in _LABEL_COLUMN_OPTIONS}
        if options.labels:
            is_moved = not labels and options.labels.name == Path(absolute_path).name
            return replace(options, **columns) if is_moved else options
        if not labels:
            raise VwldaError(
                f"{absolute_path}, the labels file of {options.output}, does not exist. Nothing was changed. "
                "Give --labels its new path, or --no-labels to drop it."
            )
        logging.getLogger(__name__).info("Using the labels in %s, as before. --no-labels drops them.", labels)
        return replace(options, labels=labels, **columns)


def _serialize_path(path: Path, directory: Path) -> list[str]:
    absolute_path = path.parent.resolve() / path.name
    try:
        return [str(absolute_path), os.path.relpath(absolute_path, directory.resolve())]
    except ValueError:  # On Windows, there is no relative path to another drive.
        return [str(absolute_path)] * 2
