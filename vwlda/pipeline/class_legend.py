"""`classes.csv`, the legend of all class maps in one directory.

The value of a class in a map is its index in the model, and the next value means unknown. The legend is replaced by a
different one only together with every map that it describes.
"""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from vwlda.errors import VwldaError
from vwlda.io.formats.map_directory import MAP_DIRECTORY_TYPE, MapOutputDirectory
from vwlda.io.formats.outputs import require_writable_output
from vwlda.io.formats.result_tables import escape_csv_cell, write_csv
from vwlda.pipeline.map_output import MapOutput
from vwlda.segmentation.rendering.map_files import MapOutputSpec
from vwlda.segmentation.rendering.palette import get_label_colors

LEGEND_FILENAME = "classes.csv"


@dataclass(frozen=True)
class ClassLegendFile:
    """The legend in `directory` for the maps of `output_spec`. Use it only while the directory is locked."""

    directory: Path
    output_spec: MapOutputSpec

    def require_replaceable(self, output: MapOutput, image_ids: Sequence[str]) -> None:
        """Raise if the legend has been edited, or if writing it with the maps of `image_ids` would mislabel a map."""
        require_writable_output(self.directory / LEGEND_FILENAME, MAP_DIRECTORY_TYPE)
        if self._describes_existing_maps:
            return
        map_suffixes = [suffix for suffix in self.output_spec.suffixes if suffix != self.output_spec.overlay_suffix]
        if names := output.find_retained_files(image_ids, map_suffixes):
            raise VwldaError(
                f"{self.directory} has class maps, such as {names[0]}, and no {LEGEND_FILENAME} with the classes of "
                "this model. A new legend would mislabel them. Give --maps another directory, or delete those maps."
            )

    def write_file(self, writer: MapOutputDirectory) -> None:
        """Write the legend. If it changes the meaning of a value, first remove the maps of previous commands."""
        if not self._describes_existing_maps:
            writer.remove_stale_files(*self.output_spec.suffixes)
        with writer.write_atomically(LEGEND_FILENAME) as temp_path:
            write_csv(temp_path, {name: np.array(column, object) for name, column in self._columns.items()})

    @cached_property
    def _columns(self) -> dict[str, list[str]]:
        label_set = self.output_spec.overlay_label_set
        return {
            "number": [str(label_id) for label_id in range(label_set.n_labels)],
            "class": [label_set.names[label_id] for label_id in range(label_set.n_labels)],
            "colour": [f"#{color.tobytes().hex()}" for color in get_label_colors(label_set, label_set.n_labels)],
        }

    @cached_property
    def _describes_existing_maps(self) -> bool:
        """Whether a legend exists and this one starts with all its rows. Format 2 has no row for unknown."""
        if not (path := self.directory / LEGEND_FILENAME).is_file():
            return False
        with path.open(encoding="utf-8-sig", newline="") as file:
            existing_rows = list(csv.reader(file))[1:]
        rows = [list(map(escape_csv_cell, row)) for row in zip(*self._columns.values(), strict=True)]
        return bool(existing_rows) and existing_rows == rows[: len(existing_rows)]
