"""The file `names.csv` of a run directory, which only ever holds names for the indices of the current model.

A row without a `model` cell refers to the model that the user could see when writing it: that of `--like`, or else the
last model of the directory.
"""

import logging
from itertools import count
from pathlib import Path

from vwlda.io.formats import fingerprints
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.names_file import NameRow, build_legend, format_model_tag, read_name_rows
from vwlda.io.formats.outputs import require_writable_output, write_atomically
from vwlda.io.formats.run_state import ModelTags, RunState

logger = logging.getLogger(__name__)

# The tags of a model that has been deleted or damaged before its tags were recorded. They match no model.
UNKNOWN_MODEL_TAGS = {"part": "unknown", "object": "unknown"}
_STALE_NAMES_CAUSE = "are for a previous model, whose numbers meant other things"


def compute_model_tags(model_file: ModelFile) -> ModelTags:
    n_objects = model_file.segmenter.dendrogram.n_objects
    return {level: format_model_tag(model_file.model_family_id, level, n_objects) for level in ("part", "object")}


class RunNames:
    """The names file `path` of a locked run directory, and the file `option_path` of `--names` that may replace it."""

    def __init__(self, path: Path, option_path: Path | None, state: RunState) -> None:
        """Read and check the file of `--names`, so that an error precedes all work."""
        self._path, self._option_path, self._state = path, option_path, state
        self._option_rows = read_name_rows(option_path) if option_path else []
        self._option_data = option_path.read_bytes() if option_path else b""
        self._has_new_names = bool(option_path) and not (path.is_file() and path.read_bytes() == self._option_data)
        if self._has_new_names:
            require_writable_output(path, "names")

    @property
    def existing_path(self) -> Path | None:
        return self._path if self._path.is_file() else None

    def update_for_model(self, model_file: ModelFile, warm_start: ModelFile | None) -> None:
        """Set aside stored names that `model_file` invalidates, and then store those of `--names` if they are valid.

        `warm_start` is the model of `--like`. The caller must then write the state.
        """
        current_tags = compute_model_tags(model_file)
        previous_tags = self._state.model_tags or current_tags
        should_check = previous_tags != current_tags and self.existing_path
        is_archived = bool(should_check) and self._rename_stale_file(previous_tags, current_tags)
        if self._option_path and (self._has_new_names or is_archived):
            option_tags = self._state.stale_names.get(fingerprints.hash_buffers(self._option_data), previous_tags)
            self._store_if_valid(model_file, compute_model_tags(warm_start) if warm_start else option_tags)
        self._state.model_tags = current_tags

    def _rename_stale_file(self, previous_tags: ModelTags, current_tags: ModelTags) -> bool:
        """Rename the stored file to a backup if any of its names is stale, and return whether it was renamed."""
        if not _has_stale_names(read_name_rows(self._path), previous_tags, current_tags):
            return False
        self._state.stale_names[fingerprints.hash_files(self._path)] = previous_tags
        candidates = (self._path.with_name(f"names-earlier-{index}.csv") for index in count(1))
        backup_path = self._path.rename(next(path for path in candidates if not path.exists()))
        logger.warning("The names %s. They are not used, and are kept as %s.", _STALE_NAMES_CAUSE, backup_path)
        return True

    def _store_if_valid(self, model_file: ModelFile, option_tags: ModelTags) -> None:
        """Copy the file of `--names`, unless it is for another model. `option_tags` apply to its untagged rows.

        Raise VwldaError if a row has another model's tag, or an index out of range.
        """
        assert self._option_path
        untagged_rows = [row for row in self._option_rows if not row.model_tag]
        if _has_stale_names(untagged_rows, option_tags, compute_model_tags(model_file)):
            self._state.stale_names[fingerprints.hash_buffers(self._option_data)] = option_tags
            logger.warning(
                "The names in %s %s, and are not used. Correct them from the new report, or copy them to %s.",
                *(self._option_path, _STALE_NAMES_CAUSE, self._path),
            )
            return
        build_legend(self._option_path, self._option_rows, model_file.segmenter.dendrogram, model_file.model_family_id)
        with write_atomically(self._path, "names") as temp_path:
            temp_path.write_bytes(self._option_data)


def _has_stale_names(rows: list[NameRow], default_tags: ModelTags, current_tags: ModelTags) -> bool:
    """Return whether a name is for another model. `default_tags` apply to the rows without a tag."""
    return any(row.name and (row.model_tag or default_tags[row.level]) != current_tags[row.level] for row in rows)
