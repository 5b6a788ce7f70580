"""The output directory of `vwlda run`, which rebuilds only stale outputs and remembers its labels and names."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vwlda.errors import VwldaError
from vwlda.images.ids import make_absolute_path, path_of
from vwlda.io.datasets.directory_scan import OUTPUT_MARKER_FILE, read_output_marker
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.io.formats.map_directory import MAP_DIRECTORY_TYPE, open_map_output_directory
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.output_manifest import OutputManifest
from vwlda.io.formats.outputs import lock_output_directory, require_writable_output
from vwlda.io.formats.run_names import UNKNOWN_MODEL_TAGS, RunNames, compute_model_tags
from vwlda.io.formats.run_state import RunState
from vwlda.options.pipeline import RunOptions

logger = logging.getLogger(__name__)

# The file name of each output, by file type.
RUN_OUTPUT_FILENAMES = {
    "codebook": "codebook.npz",
    "words": "words.parquet",
    "model": "model.npz",
    "parts": "parts.csv",
    "predictions": "predictions.csv",
    "metrics": "metrics.json",
    "groups": "groups.csv",
    "checks": "checks.csv",
    "report": "report.html",
}


@contextmanager
def open_run_directory(options: RunOptions) -> Iterator["RunDirectory"]:
    """Lock `options.output`, and verify that no output would replace an input or a file of the user's."""
    with lock_output_directory(options.output, "run", options.images, is_shared=True) as manifest:
        for file_type, name in RUN_OUTPUT_FILENAMES.items():
            require_writable_output(options.output / name, file_type, options.labels, options.names)
        yield RunDirectory(manifest, options.names)


class RunDirectory:
    """A locked run directory. `output_paths`, `summaries` and `reused_outputs` identify outputs by file type."""

    def __init__(self, manifest: OutputManifest, names_path: Path | None) -> None:
        self._manifest, self._path = manifest, manifest.directory
        self.features_directory = self._path / "features"
        self.output_paths = {file_type: self._path / name for file_type, name in RUN_OUTPUT_FILENAMES.items()}
        self.summaries: dict[str, Any] = {}
        self.reused_outputs: list[str] = []
        self.state = RunState.from_directory(self._path)
        self.names = RunNames(self._path / "names.csv", names_path, self.state)
        if not self.state.model_tags and RUN_OUTPUT_FILENAMES["model"] in manifest.entries:  # Before format 3.
            previous = self.read_previous_model()
            self.state.model_tags = compute_model_tags(previous) if previous else UNKNOWN_MODEL_TAGS
            self.state.write_file(self._path)

    def build_if_stale(
        self, file_type: str, build: Callable[[Path], Any], *inputs: Any, has_summary: bool = True
    ) -> str:
        """Call `build(path)` unless the output is up to date with `inputs`, and return the hash of the file."""
        name = RUN_OUTPUT_FILENAMES[file_type]
        entry, is_reused = self._manifest.build_if_stale(name, build, *inputs, has_summary=has_summary)
        if is_reused:
            self.reused_outputs.append(file_type)
        self.summaries[file_type] = entry.summary
        return entry.file_hash

    def update_output(self, file_type: str, write: Callable[[Path], None]) -> str:
        """Call `write(path)` for an up-to-date output, which stays up to date, and return the new hash of the file."""
        name = RUN_OUTPUT_FILENAMES[file_type]
        fingerprint = str(self._manifest.entries[name][-1].input_fingerprint)
        return self._manifest.build_with_fingerprint(name, write, fingerprint).file_hash

    def get_unmodified_path(self, file_type: str) -> Path | None:
        """Return the path of an output of the previous run, or None if it is missing or modified."""
        is_unmodified = self._manifest.get_unmodified_entry(RUN_OUTPUT_FILENAMES[file_type]) is not None
        return self.output_paths[file_type] if is_unmodified else None

    def read_previous_model(self) -> ModelFile | None:
        """Return the model of the previous run, or None if it is missing or modified."""
        return ModelFile.from_file(path) if (path := self.get_unmodified_path("model")) else None

    def record_options(self, options: RunOptions) -> None:
        """Remember `options` for later runs, and write the state."""
        self.state.record_options(options)
        self.state.write_file(self._path)

    def remove_outputs(self, *file_types: str) -> None:
        """Remove unmodified outputs that require labels, in a run without labels."""
        for file_type in file_types:
            if self._manifest.remove_if_unmodified(RUN_OUTPUT_FILENAMES[file_type]):
                logger.info("Removed %s, which a previous run with labels wrote.", self.output_paths[file_type])

    def find_deleted_image_ids(self, image_root: Path) -> list[str]:
        """Return the images of the previous run that are neither in its image directory nor in `image_root`."""
        try:
            store = FeatureStore.from_directory(self.features_directory)
        except VwldaError:
            return []
        roots = {Path(store.header["images"]), make_absolute_path(image_root)}
        image_ids = sorted({record.id for record in store.records})
        return [
            image_id for image_id in image_ids if not any(os.path.lexists(path_of(root, image_id)) for root in roots)
        ]

    def remove_deleted_image_maps(self, deleted_ids: list[str]) -> None:
        """Remove the maps of `deleted_ids` and of other deleted images from every maps directory in this directory."""
        for marker in sorted(self._path.rglob(OUTPUT_MARKER_FILE)):
            if read_output_marker(marker.parent) == MAP_DIRECTORY_TYPE:
                try:
                    with open_map_output_directory(marker.parent, MAP_DIRECTORY_TYPE) as maps:
                        maps.remove_deleted_image_files()
                        maps.remove_orphaned_files(deleted_ids)
                except VwldaError as error:  # The directory is locked or read-only.
                    logger.warning("Any maps of deleted images were kept. %s", error)
