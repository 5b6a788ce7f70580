"""Per-pixel class maps for `classify --maps`.

The unit of length is the chip: the typical side of a training image. An image of about one chip is filled with its
predicted class, or with the label for unknown. A larger image is classified with a sliding window of one chip.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vwlda import limits
from vwlda.analysis.inference import InferenceResult
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.progress import track_progress
from vwlda.core.session import get_device
from vwlda.errors import VwldaError
from vwlda.images.decode import ImageReader
from vwlda.images.raster import UnreadableImageError, Window
from vwlda.images.resolution import compute_resampling_factor
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.pipeline.class_legend import ClassLegendFile
from vwlda.pipeline.inference import run_batch_inference
from vwlda.pipeline.map_output import MapOutput, MapTask, RenderedMap, open_map_output, require_valid_map_size
from vwlda.segmentation.blocks import MapBlock
from vwlda.segmentation.label_map import NODATA_LABEL
from vwlda.segmentation.legend import LabelSet
from vwlda.segmentation.rendering.map_files import DownsampledOverlay, MapOutputSpec, TiledMapSet
from vwlda.segmentation.tiled.sliding_window import SlidingWindowClassifier

# An image whose longer side is at most this many chips gets a single class.
_MAX_SINGLE_CLASS_CHIPS = 1.5
# Images up to this many chips long are rendered concurrently. A longer image is divided among the threads.
_MAX_SMALL_IMAGE_CHIPS = 5

_BlockCallback = Callable[[MapBlock], None]


@contextmanager
def open_class_map_writer(
    model_file: ModelFile, dataset: WordDataset, directory: Path, image_root: Path | None
) -> Iterator["ClassMapWriter"]:
    """Yield a writer of the class maps of `dataset` and their legend to `directory`."""
    dataset.require_positions("--maps")
    spec = MapOutputSpec({"classes": LabelSet.from_classes(model_file.classes)}, ".classes-overlay.jpg")
    legend = ClassLegendFile(directory, spec)
    with open_map_output(
        directory, dataset, spec.suffixes, image_root=image_root, write_legend=legend.write_file
    ) as output:
        window_classifier = _create_window_classifier(model_file, dataset)
        yield ClassMapWriter(window_classifier, len(model_file.classes), spec, legend, output)


@dataclass(frozen=True)
class ClassMapWriter:
    """Renders the class maps of the images of `output.dataset`."""

    window_classifier: SlidingWindowClassifier | None  # None if the model cannot compute words from pixels.
    unknown_label: int
    output_spec: MapOutputSpec
    legend: ClassLegendFile
    output: MapOutput
    # The numbers of unknown and of valid pixels in each finished map, by image id.
    _pixel_counts: dict[str, tuple[int, int]] = field(default_factory=dict)

    def write_maps(self, row_result: InferenceResult) -> dict[str, Any]:
        """Write a map of each image that has words, and return a summary. `row_result` has a row per window."""
        image_result, tasks = row_result.aggregate_by_image(), []
        image_ids, has_words = image_result.rows.ids.tolist(), image_result.token_counts > 0
        self.legend.require_replaceable(self.output, image_ids)
        image_labels = np.where(image_result.is_unknown, self.unknown_label, image_result.probabilities.argmax(axis=1))
        row_groups = np.split(np.arange(len(row_result.rows)), row_result.rows.image_start_rows[1:])
        for index, row_indices in enumerate(row_groups):
            rows = row_result.rows.select_rows(row_indices)
            length = self._measure_length_in_chips(rows)
            single_label = int(image_labels[index]) if length <= _MAX_SINGLE_CLASS_CHIPS else None
            render = partial(self._render_image, rows, single_label) if has_words[index] else None
            tasks.append(MapTask(rows.ids[0], render, is_parallel=length <= _MAX_SMALL_IMAGE_CHIPS))
        with track_progress("Rendering maps", int(has_words.sum())) as advance:
            self.output.write_maps(tasks, advance)
        return self._summarize_maps()

    def _summarize_maps(self) -> dict[str, Any]:
        counts = sorted(self._pixel_counts.items())
        n_unknown_pixels, n_valid_pixels = np.reshape([pair for _, pair in counts], (-1, 2)).sum(axis=0).tolist()
        return {
            "n_maps": self.output.n_maps,
            "chip": self.window_classifier.chip_size if self.window_classifier else None,
            "not_drawn": self.output.errors,
            "unknown_share": n_unknown_pixels / max(n_valid_pixels, 1),
            "unknown_shares": {image_id: n_unknown / max(n_valid, 1) for image_id, (n_unknown, n_valid) in counts},
        }

    def _measure_length_in_chips(self, rows: ImageTable) -> float:
        """Return the longer side of the image: infinity if it was read in windows, and else 0 if there is no chip."""
        if rows.is_window[0]:
            return math.inf
        if not self.window_classifier:
            return 0
        length = max(rows.widths[0], rows.heights[0]) / self.window_classifier.chip_size
        settings, image_resolver = self.window_classifier.codebook.settings, self.output.image_resolver
        if image_resolver and settings.should_resample:
            with suppress(UnreadableImageError, OSError):  # Rendering reports the error.
                length *= compute_resampling_factor(image_resolver.open_image(rows.ids[0]).metadata, settings)
        return float(length)

    def _render_image(self, rows: ImageTable, single_label: int | None, stem: str) -> RenderedMap:
        """Render the image of `rows`, with a sliding window unless it has a `single_label`.

        The tiled TIFF of a large raster is written directly, under `stem`.
        """
        require_valid_map_size(rows)
        block_counts = []

        def count_pixels(block: MapBlock) -> None:
            counts = block.measure_part_areas(self.unknown_label + 1, None)[0]
            block_counts.append((int(counts[self.unknown_label]), int(counts.sum())))

        if single_label is not None:
            files = self._render_single_class(rows, single_label, count_pixels)
        elif rows.is_window[0]:
            files = self._render_tiled(rows, stem, count_pixels)
        else:
            files = self._render_in_memory(rows, count_pixels)
        n_unknown, n_valid = np.reshape(block_counts, (-1, 2)).sum(axis=0).tolist()
        self._pixel_counts[rows.ids[0]] = n_unknown, n_valid
        return RenderedMap(files)

    def _open_for_sliding_window(self, rows: ImageTable) -> tuple[SlidingWindowClassifier, ImageReader]:
        if not (self.window_classifier and self.output.image_resolver):
            raise VwldaError(
                f"A class map of {rows.ids[0]} needs the source image, and a model whose codebook can compute words "
                "from pixels. Give the images, or --images."
            )
        if (chip_size := self.window_classifier.chip_size) < limits.MIN_CHIP_SIDE:
            raise VwldaError(
                f"A class map of {rows.ids[0]} needs training images of at least {limits.MIN_CHIP_SIDE} pixels, and "
                f"those of the model have {chip_size}. Train on larger images."
            )
        return self.window_classifier, self.output.open_verified_image(rows)

    def _render_tiled(self, rows: ImageTable, stem: str, count_pixels: _BlockCallback) -> dict[str, bytes]:
        window_classifier, image = self._open_for_sliding_window(rows)
        assert self.output.directory
        with closing(TiledMapSet(self.output_spec, (image.metadata.width, image.metadata.height))) as tiled_maps:

            def add_block(block: MapBlock) -> None:
                count_pixels(block)
                tiled_maps.add_block(block)

            window_classifier.rasterize_blocks(image, add_block)
            self.output.ensure_legend()
            tiled_maps.write_tiffs(self.output.directory.write_atomically, stem, image.metadata)
        return tiled_maps.overlay.encode_files()

    def _render_single_class(self, rows: ImageTable, label: int, count_pixels: _BlockCallback) -> dict[str, bytes]:
        window = Window(0, 0, int(rows.widths[0]), int(rows.heights[0]))
        local_labels = np.zeros((window.height, window.width), np.uint8)
        pixels = metadata = None
        if image_resolver := self.output.image_resolver:
            image = image_resolver.load_verified_image(rows, 0, is_full_size=True)
            metadata = image_resolver.open_image(rows.ids[0]).metadata
            pixels = image.all_bands
            if image.valid_mask is not None:
                local_labels[~image.valid_mask] = NODATA_LABEL
        block = MapBlock(window, np.array([label]), local_labels, pixels)
        count_pixels(block)
        return self.output_spec.encode_map_files(block, metadata)

    def _render_in_memory(self, rows: ImageTable, count_pixels: _BlockCallback) -> dict[str, bytes]:
        window_classifier, image = self._open_for_sliding_window(rows)
        width, height = image.metadata.width, image.metadata.height
        labels = np.full((height, width), -1, np.int16)
        overlay = DownsampledOverlay(self.output_spec, (width, height))

        def add_block(block: MapBlock) -> None:
            count_pixels(block)
            block.copy_to_canvas(labels)
            overlay.add_block(block)

        window_classifier.rasterize_blocks(image, add_block)
        map_files = self.output_spec.encode_map_files(MapBlock.from_label_array(labels), image.metadata)
        return map_files | overlay.encode_files()


def _create_window_classifier(model_file: ModelFile, dataset: WordDataset) -> SlidingWindowClassifier | None:
    """Return the sliding-window classifier of `model_file`, or None if it cannot compute words from pixels."""
    if not (model_file.codebook and dataset.codebook):
        return None
    codebook = dataset.codebook.codebook  # Its settings include the acquisition options of the command.
    if "imported" in (settings := model_file.codebook.codebook.settings).descriptors:
        return None
    if not (image_side := settings.typical_image_side or settings.window):
        image_side = settings.max_side
        logging.getLogger(__name__).warning(
            "The model does not record the size of its training images, so the maps assume %d pixels. "
            "Run `vwlda run` on the training images again to record it.",
            image_side,
        )
    chip_size = min(image_side, math.isqrt(limits.MAX_PIXELS))
    classifier = model_file.classifier
    model_files = {
        is_upsampled: replace(model_file, classifier=classifier and classifier.with_window_tolerance(is_upsampled))
        for is_upsampled in (False, True)
    }

    def classify_batch(batch: WordBatch, is_upsampled: bool) -> tuple[np.ndarray, np.ndarray]:
        result = run_batch_inference(batch, model_files[is_upsampled])
        return next(iter(result.head_probabilities.values())), result.unknown_score

    return SlidingWindowClassifier(classify_batch, len(model_file.classes), codebook, chip_size, get_device())
