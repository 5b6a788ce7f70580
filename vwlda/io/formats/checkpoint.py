"""Checkpoints that let an interrupted `fit` resume from its last saved iteration."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from vwlda.errors import VwldaError
from vwlda.io.formats.archive import read_archive, write_archive
from vwlda.io.formats.header import create_header, wrap_read_errors
from vwlda.models.iteration import Checkpoint, CheckpointState

MIN_SAVE_INTERVAL_SECONDS = 4.0
MIN_COMPUTE_SAVE_RATIO = 20  # Minimum ratio of the time between two saves to the duration of a save.


class FileCheckpoint(Checkpoint):
    """A checkpoint in a hidden file next to `output_path`.

    `fingerprint` identifies the input and settings of the fit. A file with another fingerprint is ignored.
    """

    def __init__(self, output_path: Path, fingerprint: str) -> None:
        self._path = _get_checkpoint_path(output_path)
        self._fingerprint = fingerprint
        self._next_save_time = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    def load_state(self) -> CheckpointState | None:
        """Return the saved state, or None if the file is missing, is corrupt or belongs to another fit."""
        try:
            with wrap_read_errors(self._path, "model"):
                header, state = read_archive(self._path, "checkpoint")
        except VwldaError:
            return None
        if header["made_from"] != self._fingerprint:
            return None
        logging.getLogger(__name__).info("Resuming the fit from its checkpoint.")
        return state

    def save_if_due(self, get_state: Callable[[], CheckpointState]) -> None:
        """Save the result of `get_state()` if the save interval has elapsed."""
        if (start_time := time.monotonic()) >= self._next_save_time:
            write_archive(self._path, create_header("checkpoint", made_from=self._fingerprint), get_state())
            now = time.monotonic()
            self._next_save_time = now + max(MIN_SAVE_INTERVAL_SECONDS, MIN_COMPUTE_SAVE_RATIO * (now - start_time))


def delete_checkpoint(output_path: Path) -> None:
    """Delete the checkpoint of any fit to `output_path`, if there is one."""
    _get_checkpoint_path(output_path).unlink(missing_ok=True)


def _get_checkpoint_path(output_path: Path) -> Path:
    return output_path.with_name(f".{output_path.name[:48]}.checkpoint")
