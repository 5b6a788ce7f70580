"""The `extract` command, the first stage: a directory of images to a feature store.

A feature store is a directory of shards and a manifest. Extraction is incremental: an image that is in a shard with
the same settings is not decoded again, so an interrupted command resumes where it stopped.
"""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from statistics import median_low

import numpy as np

from vwlda.core.batch import ImageTable
from vwlda.core.parallel import split_range
from vwlda.core.progress import track_progress
from vwlda.core.session import get_executor
from vwlda.errors import SettingError, VwldaError
from vwlda.features import compute_image_batch_size, resolve_backbone_settings
from vwlda.io.datasets.image_list import ImageList
from vwlda.io.formats import fingerprints, shards
from vwlda.io.formats.feature_store import FeatureStore, ManifestRecord, StorageMode, build_image_table
from vwlda.io.formats.file_types import detect_input_type
from vwlda.io.formats.header import FORMAT_VERSION
from vwlda.io.formats.imported_vectors import detect_vector_length
from vwlda.io.formats.outputs import create_temp_directory, lock_output_directory, wrap_write_errors
from vwlda.io.loaders.dataset_stats import infer_extract_settings, split_into_windows
from vwlda.io.loaders.extractor import FeatureExtractor, ImageRef, make_all_unreadable_error, report_skipped_images
from vwlda.io.loaders.word_dataset import load_image_list
from vwlda.options.extraction import (
    DEFAULT_TEST_FRACTION,
    ExtractAndSplitOptions,
    ExtractOptions,
    ExtractSettings,
    FeatureExtractionOptions,
)
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.manifest import ShardLocation, ShardLocations, build_manifest_records, compact_shards


@declare_command(ExtractOptions)
def extract(options: ExtractOptions) -> Summary:
    return extract_feature_store(options.images, options.output, options)


@contextmanager
def open_feature_store(
    path: Path,
    options: FeatureExtractionOptions,
    settings: ExtractSettings | None = None,
    temp_sibling_path: Path | None = None,
    is_single_pass: bool = False,
) -> Iterator[FeatureStore]:
    """Yield the feature store at `path`. If `path` has images, extract them to a temporary directory first."""
    if detect_input_type(path) != "images":
        yield FeatureStore.from_directory(path)
        return
    with create_temp_directory(temp_sibling_path) as temp_directory:
        output = temp_directory / "features"
        extract_feature_store(path, output, options.convert_to(ExtractAndSplitOptions), settings, is_single_pass)
        yield FeatureStore.from_directory(output)


def extract_feature_store(
    image_root: Path,
    output: Path,
    options: ExtractAndSplitOptions,
    settings: ExtractSettings | None = None,
    is_single_pass: bool = False,
) -> Summary:
    """Create or update the feature store `output` for the images under `image_root`, and return its summary.

    `settings` are those of an existing codebook, and override the extraction settings in `options`. `is_single_pass`
    indicates that only one word table will be computed from the store.
    """
    image_list = load_image_list(image_root, options)
    inputs = image_root, options.labels, options.vectors
    with lock_output_directory(output, "features", *inputs), wrap_write_errors(output):
        directory = output.absolute()
        extractor = _create_extractor(image_list, options, settings)
        get_executor().require_shared_paths(extractor.root, directory, *filter(None, [extractor.vectors_directory]))
        storage_mode = _choose_storage_mode(extractor.settings, options.store_descriptors, is_single_pass)
        settings_hash = fingerprints.hash_values(FORMAT_VERSION, extractor.settings.to_header(), storage_mode)
        shard_writer = _ShardWriter(extractor, directory, settings_hash, storage_mode)

        whole_refs = [ImageRef(entry.id) for entry in image_list.entries]
        image_refs = split_into_windows(extractor, whole_refs, should_hash_files=True)
        locations = _find_reusable_locations(shard_writer, image_refs)
        missing_refs = [ref for ref in image_refs if ref not in locations]
        new_locations, skip_reasons = _extract_shards(shard_writer, missing_refs, options.strict)
        locations |= new_locations
        locations = {ref: locations[ref] for ref in image_refs if ref.id not in skip_reasons}
        if not locations:
            raise make_all_unreadable_error(image_list.root, skip_reasons)

        entries = [entry for entry in image_list.entries if entry.id not in skip_reasons]
        locations = compact_shards(directory, locations)
        records = build_manifest_records(directory, entries, locations, options.test_fraction, options.seed)
        labels = [entry.label for entry in entries]
        test_fraction = DEFAULT_TEST_FRACTION if options.test_fraction is None else options.test_fraction
        typical_side = extractor.settings.model_image_side or _compute_median_image_side(records)
        store = FeatureStore.from_records(
            directory,
            settings or replace(extractor.settings, typical_image_side=typical_side),
            records,
            images=str(extractor.root),
            vectors=extractor.vectors_directory and str(extractor.vectors_directory),
            stored=storage_mode == "descriptors",
            pictures=storage_mode == "pictures",
            settings={"test_fraction": test_fraction, "seed": options.seed},
            classes=dict(sorted(Counter(filter(None, labels)).items())),
            splits=dict(Counter({record.id: record.split for record in records}.values())),
            n_unlabelled=labels.count(None),
            n_in_windows=len({ref.id for ref in locations if ref.window}),
            n_first_frames=len({ref.id for ref, location in locations.items() if location.source_info.n_frames > 1}),
            skipped=skip_reasons,
        )
        store.write_manifest()

        used_shards = {location.shard_name for location in locations.values()}
        for path in [*directory.glob(shards.SHARD_FILENAME_GLOB), *directory.glob(shards.PARTIAL_SHARD_GLOB)]:
            if path.name not in used_shards:
                path.unlink()
    n_reused = len({entry.id for entry in entries} - {ref.id for ref in missing_refs})
    n_bytes = sum((directory / name).stat().st_size for name in used_shards)
    return {**store.header, "n_reused": n_reused, "bytes": n_bytes}


def _create_extractor(
    image_list: ImageList, options: FeatureExtractionOptions, codebook_settings: ExtractSettings | None
) -> FeatureExtractor:
    """Return an extractor with complete settings: `codebook_settings`, or else `options` adapted to the images."""
    ids, labels, splits = ([getattr(entry, name) for entry in image_list.entries] for name in ("id", "label", "split"))
    settings = codebook_settings or options.to_extract_settings()
    if ("imported" in settings.descriptors) != (options.vectors is not None):
        raise SettingError("Imported descriptors come from `vwlda extract IMAGES --vectors DIRECTORY`; run that first.")
    if options.vectors is None:
        settings = resolve_backbone_settings(settings)
    else:
        settings = replace(settings, vector_length=detect_vector_length(options.vectors, ids))
    extractor = FeatureExtractor(image_list.root.absolute(), settings, options.vectors and options.vectors.absolute())
    if codebook_settings:
        n_rows = codebook_settings.n_global_embedding_rows
        settings = replace(settings, n_global_embedding_rows=n_rows, should_verify_intensities=True)
    else:
        image_table = ImageTable.from_columns(ids, labels=labels, splits=splits)
        settings = infer_extract_settings(extractor, list(map(ImageRef, ids)), image_table, options.stretch)
    return replace(extractor, settings=settings)


def _choose_storage_mode(settings: ExtractSettings, should_store: bool | None, is_single_pass: bool) -> StorageMode:
    """Return what the shards store. `should_store` is the option `store_descriptors`."""
    # The default descriptors take longer to write and read back than to compute from the preprocessed image.
    if should_store is None and is_single_pass and settings.is_cheap_to_extract:
        return "pictures"
    return "nothing" if should_store is False else "descriptors"


@dataclass(frozen=True)
class _ShardWriter:
    """Extracts batches of images into the shards of one feature store. It is sent to the workers."""

    extractor: FeatureExtractor
    directory: Path
    settings_hash: str  # Only shards that were written with this hash can be reused.
    storage_mode: StorageMode

    def split_into_batches(self, image_refs: Sequence[ImageRef]) -> list[Sequence[ImageRef]]:
        batch_size = compute_image_batch_size(self.extractor.settings)
        return [image_refs[block] for block in split_range(len(image_refs), batch_size)]

    def write_shard(self, image_refs: Sequence[ImageRef]) -> tuple[ShardLocations, dict[str, str], int]:
        """Return the locations in the new shard, the skip reasons by image id, and the size of the shard in bytes."""
        batch = self.extractor.read_batch(image_refs, should_compute_features=self.storage_mode == "descriptors")
        if not batch.image_refs:
            return {}, batch.skip_reasons, 0
        payload = batch.images if self.storage_mode == "pictures" else batch.image_features
        name = shards.write_shard(self.directory, self.settings_hash, batch.source_infos, batch.thumbnails, payload)
        locations = {ref: ShardLocation(batch.source_infos[row], name, row) for row, ref in enumerate(batch.image_refs)}
        return locations, batch.skip_reasons, (self.directory / name).stat().st_size


def _find_reusable_locations(shard_writer: _ShardWriter, image_refs: Sequence[ImageRef]) -> ShardLocations:
    """Return the locations of the `image_refs` that are in complete shards, even those of an interrupted command.

    A file is matched by its `stat` signature, or else by its hash. It is hashed only if a stored file has its size.
    """
    stored: list[ShardLocation] = []
    for path in sorted(shard_writer.directory.glob(shards.SHARD_FILENAME_GLOB)):
        with suppress(VwldaError):  # The images of a damaged shard are extracted again.
            shard = shards.Shard(path)
            if shard.settings_fingerprint == shard_writer.settings_hash:
                stored += [ShardLocation(info, path.name, row) for row, info in enumerate(shard.read_source_infos())]
    if not stored:
        return {}
    by_signature = {signature: location for location in stored if (signature := location.source_info.stat_signature)}
    by_file_hash = {location.source_info.file_hash: location for location in stored}
    file_sizes = {location.source_info.file_size for location in stored}

    def find_location(ref: ImageRef) -> ShardLocation | None:
        if ref.window:
            return by_file_hash.get(ref.file_hash)
        with suppress(OSError):
            paths = shard_writer.extractor.get_input_paths(ref.id)
            file_size, signature = fingerprints.get_size_and_signature(ref.id, paths)
            if file_size in file_sizes:
                return by_signature.get(signature) or by_file_hash.get(shard_writer.extractor.hash_input_files(ref.id))
        return None

    def find_batch_locations(batch: Sequence[ImageRef]) -> list[tuple[ImageRef, ShardLocation]]:
        return [(ref, location) for ref in batch if (location := find_location(ref))]

    batches = shard_writer.split_into_batches(image_refs)
    return dict(chain.from_iterable(get_executor().local_executor.map_tasks(find_batch_locations, batches)))


def _extract_shards(
    shard_writer: _ShardWriter, image_refs: Sequence[ImageRef], is_strict: bool
) -> tuple[ShardLocations, dict[str, str]]:
    """Write `image_refs` to new shards. Return their locations, and the skip reasons by image id."""
    executor, batches = get_executor(), shard_writer.split_into_batches(image_refs)
    # Shards that are in progress may already be on the disk, so they need no more space.
    n_in_progress = 2 * executor.n_workers * compute_image_batch_size(shard_writer.extractor.settings)
    locations: ShardLocations = {}
    skip_reasons: dict[str, str] = {}
    n_done = n_bytes = 0
    unit = "window" if any(ref.window for ref in image_refs) else "image"
    with track_progress("Extracting", len(image_refs), unit) as advance:
        results = executor.map_tasks(_ShardWriter.write_shard, repeat(shard_writer), batches)
        for batch, (shard_locations, errors, shard_bytes) in zip(batches, results, strict=True):
            new_errors = {image_id: reason for image_id, reason in errors.items() if image_id not in skip_reasons}
            report_skipped_images(shard_writer.extractor.root, new_errors, is_strict)
            locations |= shard_locations
            skip_reasons |= errors
            n_done += len(batch)
            n_bytes += shard_bytes
            _require_disk_space(shard_writer.directory, n_bytes * (len(image_refs) - n_done - n_in_progress) // n_done)
            advance(len(batch))
    return locations, skip_reasons


def _require_disk_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise VwldaError(
            f"The remaining images need about {required_bytes / 1e9:.2f} GB, and {directory} has "
            f"{free_bytes / 1e9:.2f} GB free. Free disk space and run again, or give --no-store-descriptors."
        )


def _compute_median_image_side(records: Sequence[ManifestRecord]) -> int | None:
    """Return the median longer side in pixels of the labelled training images, or of all if none has a label."""
    rows = build_image_table(records)
    is_labelled_training = rows.is_training & rows.is_labelled
    row_mask = is_labelled_training if is_labelled_training.any() else rows.is_training
    return median_low(np.maximum(rows.widths, rows.heights)[row_mask].tolist()) if row_mask.any() else None
