"""The output loop shared by `infer --maps`, `classify --maps` and `check --maps`.

A command describes each image by a `MapTask`. `MapOutput` renders the tasks, writes the files in input order and
collects the images that are unreadable. `open_map_output` then reports those images and removes stale files.
The renderers are in `part_maps`, `class_maps` and `anomaly_maps`.
"""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vwlda import limits
from vwlda.core.batch import ImageTable
from vwlda.core.progress import ProgressCallback
from vwlda.core.session import get_executor
from vwlda.errors import VwldaError
from vwlda.images.decode import ImageReader
from vwlda.images.raster import UnreadableImageError
from vwlda.io.formats.file_types import detect_file_type
from vwlda.io.formats.map_directory import MAP_DIRECTORY_TYPE, MapOutputDirectory, open_map_output_directory
from vwlda.io.loaders.source_images import SourceImageResolver
from vwlda.io.loaders.word_dataset import WordDataset

# The number of windows of an image that are read again to detect a modified file.
_MAX_VERIFIED_WINDOWS = 64
# A table may omit windows, but an image area above this multiple of the area of its windows indicates a wrong size.
_MAX_MAP_AREA_RATIO = 100


class RenderedMap(NamedTuple):
    """The encoded files of one image and, for a part map, its measurements."""

    files: dict[str, bytes]  # File contents by suffix.
    part_areas: np.ndarray | None = None  # (2, n_parts): the pixel count and the physical area of each part.
    area_unit: str | None = None


class MapTask(NamedTuple):
    """The rendering of one image.

    `render` takes the file name stem of the image and may raise `UnreadableImageError`. It is None for an image that
    gets no map. Parallel tasks run on the thread pool. Other tasks run on the calling thread, so they may use the
    thread pool themselves and write large files directly to the output directory.
    """

    image_id: str
    render: Callable[[str], RenderedMap] | None
    is_parallel: bool


@dataclass
class MapOutput:
    """The destination of a command's maps, with counts of what has been written. Create it with `open_map_output`."""

    dataset: WordDataset
    directory: MapOutputDirectory | None  # None if maps are measured but not written.
    image_resolver: SourceImageResolver | None  # None if the location of the source images is unknown.
    replaced_suffixes: Sequence[str]  # A new map of an image replaces its previous files with these suffixes.
    write_legend: Callable[[MapOutputDirectory], None] | None = None  # None once it has been called.
    errors: dict[str, str] = field(default_factory=dict)  # The reason for each unreadable image, by image id.
    file_counts: Counter[str] = field(default_factory=Counter)  # By suffix.
    n_images: int = 0
    n_maps: int = 0  # Excludes part maps without any valid pixel.

    def write_maps(self, tasks: Sequence[MapTask], advance: ProgressCallback | None = None) -> list[RenderedMap | None]:
        """Render `tasks` and write their files in order. Call `advance(1)` after each task that has a renderer.

        Return one result per task, without the file contents, or None if the image has no map or is unreadable.
        """
        results: list[RenderedMap | None] = []
        for is_parallel, task_group in groupby(tasks, lambda task: task.is_parallel):
            group = list(task_group)
            stems = [self.directory.allocate_unique_stem(task.image_id) if self.directory else "" for task in group]
            map_tasks = get_executor().local_executor.map_tasks if is_parallel else map
            for task, stem, outcome in zip(group, stems, map_tasks(_run_map_task, group, stems), strict=True):
                results.append(self._write_outcome(task.image_id, stem, outcome))
                if advance and task.render:
                    advance(1)
        self.n_images += len(tasks)
        return results

    def ensure_legend(self) -> None:
        """Call `write_legend` unless it has been called. It must precede the first map, on the calling thread."""
        write_legend, self.write_legend = self.write_legend, None
        if self.directory and write_legend:
            write_legend(self.directory)

    def find_retained_files(self, image_ids: Sequence[str], suffixes: Sequence[str]) -> list[str]:
        """Return the existing files with `suffixes` that will remain after the maps of `image_ids` are written."""
        assert self.directory
        return self.directory.find_retained_files(suffixes, None if self.is_collection(len(image_ids)) else image_ids)

    def is_collection(self, n_readable_images: int) -> bool:
        """Return whether the input has several images in several files. Its maps then replace all previous ones."""
        is_single_file = bool(self.directory and self.directory.is_single_file)
        return not is_single_file and n_readable_images + len(self.dataset.skip_reasons) > 1

    def open_verified_image(self, rows: ImageTable) -> ImageReader:
        """Open the source image of `rows`. Raise `UnreadableImageError` if it is missing or has been modified.

        Evenly spaced windows are verified, unless `self.dataset` has just computed its words from the same file.
        """
        assert self.image_resolver
        image = self.image_resolver.open_image(rows.ids[0])
        if self.dataset.image_table_loader is not None or self.image_resolver.root != self.dataset.image_root:
            row_indices = range(0, len(rows), math.ceil(len(rows) / _MAX_VERIFIED_WINDOWS))
            verify_row = partial(self.image_resolver.load_verified_image, rows)
            deque(get_executor().local_executor.map_tasks(verify_row, row_indices), maxlen=0)
        return image

    def _write_outcome(self, image_id: str, stem: str, outcome: RenderedMap | str | None) -> RenderedMap | None:
        if isinstance(outcome, str):
            self.errors[image_id] = outcome
        if not isinstance(outcome, RenderedMap):
            return None
        if self.directory:
            self.ensure_legend()
            self.directory.replace_image_outputs(stem, outcome.files, self.replaced_suffixes)
        self.file_counts.update(outcome.files.keys())
        self.n_maps += outcome.part_areas is None or bool(outcome.part_areas.any())
        return outcome._replace(files={})


def _run_map_task(task: MapTask, stem: str) -> RenderedMap | str | None:
    """Return the rendered map, the reason why the image is unreadable, or None if `task` has no renderer."""
    try:
        return task.render(stem) if task.render else None
    except UnreadableImageError as error:
        return str(error)


@contextmanager
def open_map_output(
    path: Path | None,
    dataset: WordDataset,
    suffixes: Sequence[str],
    *,
    image_root: Path | None = None,
    other_inputs: Sequence[Path | None] = (),
    write_legend: Callable[[MapOutputDirectory], None] | None = None,
) -> Iterator[MapOutput]:
    """Lock the directory `path` and yield a `MapOutput` for the images of `dataset`. With no `path`, write nothing.

    `image_root` overrides the image directory that `dataset` records. The directory must not conflict with `dataset`,
    its images or `other_inputs`.

    `write_legend` is called before the first map is written, or else at the end. When the block succeeds, unreadable
    images are reported: as an error if there is no map, else as a warning. Then the files of deleted images are
    removed and, unless the input is a single image, all files with `suffixes` from previous commands.
    """
    image_resolver = SourceImageResolver.from_image_root(image_root, dataset.image_root, dataset.codebook)
    root = image_resolver.root if image_resolver else None
    directory_context = path and open_map_output_directory(
        path,
        MAP_DIRECTORY_TYPE,
        *(dataset.path, root, *other_inputs),
        image_root=root,
        is_single_file=dataset.path.is_file() and detect_file_type(dataset.path) == "images",
    )
    with directory_context or nullcontext() as directory:
        output = MapOutput(dataset, directory, image_resolver, suffixes, write_legend)
        yield output
        if image_resolver:
            image_resolver.report_image_errors(output.errors, is_fatal=not output.n_maps)
        if directory:
            output.ensure_legend()
            directory.remove_deleted_image_files(suffixes)
            if output.is_collection(output.n_images):
                directory.remove_stale_files(*suffixes)
            if n_displaced := directory.n_displaced_images:
                logging.getLogger(__name__).info(
                    "Replaced the maps of %d equally named images in %s.", n_displaced, path
                )


def require_valid_map_size(rows: ImageTable) -> None:
    """Raise if the `rows` of one image, which may come from an external table, declare an implausibly large map."""
    image, areas = rows.aggregate_by_image(), rows.widths.astype(float) * rows.heights
    width, height = int(image.widths[0]), int(image.heights[0])
    if areas.max() > limits.MAX_PIXELS or width * height > max(limits.MAX_PIXELS, _MAX_MAP_AREA_RATIO * areas.sum()):
        raise VwldaError(
            f"{image.ids[0]!r} is {width:,} by {height:,}, over {limits.MAX_PIXELS:,} pixels. Correct the table."
        )
