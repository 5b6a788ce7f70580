"""Anomaly maps for `check --maps`: a grayscale PNG per image, or a tiled TIFF for a large raster."""

from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

from vwlda import limits
from vwlda.core.batch import ImageTable
from vwlda.core.progress import track_progress
from vwlda.core.session import get_executor
from vwlda.errors import VwldaError
from vwlda.images.raster import UnreadableImageError
from vwlda.images.tiled_map import TiledTiffWriter
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.pipeline.map_output import MapOutput, MapTask, RenderedMap, open_map_output, require_valid_map_size

_PNG_SUFFIX, _TIFF_SUFFIX = _SUFFIXES = ".oddness.png", ".oddness.tif"


def write_anomaly_maps(
    directory: Path, dataset: WordDataset, rows: ImageTable, anomaly_maps: np.ndarray, inputs: Sequence[Path | None]
) -> None:
    """Resize `anomaly_maps`, uint8 of shape (len(rows), side, side), to the size of each image and write them.

    `inputs` are paths that `directory` must not conflict with.
    """
    with open_map_output(directory, dataset, _SUFFIXES, other_inputs=inputs) as output:
        starts, tasks = rows.image_start_rows.tolist(), []
        for start, stop in pairwise([*starts, len(rows)]):
            render = partial(_render_image, output, rows.select_rows(np.arange(start, stop)), anomaly_maps[start:stop])
            tasks.append(MapTask(rows.ids[start], render, is_parallel=not rows.is_window[start]))
        with track_progress("Rendering maps", len(tasks)) as advance:
            output.write_maps(tasks, advance)


def _render_image(output: MapOutput, rows: ImageTable, anomaly_maps: np.ndarray, stem: str) -> RenderedMap:
    """Encode the map of a whole image as a PNG, or write the maps of the windows of a large raster as one TIFF."""
    resized_maps = (_resize_anomaly_map(rows, row, anomaly_map) for row, anomaly_map in enumerate(anomaly_maps))
    if not rows.is_window[0]:
        return RenderedMap({_PNG_SUFFIX: cv2.imencode(".png", next(resized_maps))[1].tobytes()})
    assert output.directory
    with output.directory.write_atomically(stem + _TIFF_SUFFIX) as temp_path:
        require_valid_map_size(rows)
        metadata = None
        with suppress(UnreadableImageError, OSError):  # Without the source image, the map only lacks georeferencing.
            metadata = output.image_resolver.open_image(rows.ids[0]).metadata if output.image_resolver else None
        with closing(TiledTiffWriter(int(rows.image_widths[0]), int(rows.image_heights[0]), np.uint8, None)) as writer:
            for left, top, resized_map in zip(rows.lefts.tolist(), rows.tops.tolist(), resized_maps, strict=True):
                writer.set_window(left, top, resized_map)
            writer.write_file(temp_path, metadata, get_executor().local_executor)
    return RenderedMap({})


def _resize_anomaly_map(rows: ImageTable, row: int, anomaly_map: np.ndarray) -> np.ndarray:
    width, height = max(int(rows.widths[row]), 1), max(int(rows.heights[row]), 1)
    if width * height > limits.MAX_PIXELS:
        raise VwldaError(f"The map of {rows.ids[row]} would exceed the limit of {limits.MAX_PIXELS:,} pixels.")
    return cv2.resize(anomaly_map, (width, height), interpolation=cv2.INTER_LINEAR)
