"""The `codebook` command, the second stage: visual words, fitted to a sample of the descriptors in a feature store."""

from itertools import compress
from pathlib import Path

import numpy as np

from vwlda import __version__
from vwlda.core.batch import parse_pixel_hashes
from vwlda.core.hashing import rank_by_seeded_hash
from vwlda.core.progress import track_progress
from vwlda.core.session import get_executor
from vwlda.encoding.codebook import Codebook
from vwlda.encoding.sampling import SampledImage, compute_max_sample_images, compute_sample_quotas, sample_descriptors
from vwlda.errors import VwldaError
from vwlda.io.formats import fingerprints
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.formats.feature_store import FeatureStore, ManifestRecord, build_image_table
from vwlda.io.formats.outputs import require_writable_output
from vwlda.io.loaders.chunks import FeatureChunk
from vwlda.options.pipeline import CodebookOptions
from vwlda.pipeline import Summary, declare_command

# `run` reuses a codebook while these fractions of its training images are not exceeded: the symmetric difference
# from a new sample, and the images that have since become test or validation images.
_MAX_SAMPLE_DRIFT = 0.05
_MAX_HELD_OUT_FRACTION = 0.01


@declare_command(CodebookOptions)
def learn_codebook(options: CodebookOptions) -> Summary:
    require_writable_output(options.output, "codebook", options.features)
    codebook_file = fit_codebook_file(FeatureStore.from_directory(options.features), options.words, options.seed)
    codebook_file.write_file(options.output)
    return codebook_file.header


def fit_codebook_file(store: FeatureStore, n_words: int | None, seed: int) -> CodebookFile:
    """Fit a codebook to descriptors sampled from the training images of `store`. `n_words` is None for the default."""
    executor = get_executor().local_executor
    records = _sample_training_records(store, n_words, seed)
    quotas = compute_sample_quotas(store.settings, n_words, len(records))

    def sample_chunk(chunk: FeatureChunk) -> dict[str, SampledImage]:
        rows = build_image_table(chunk.records)
        return dict(zip(rows.pixel_hashes, sample_descriptors(rows, *chunk.read_features(), quotas, seed), strict=True))

    samples: dict[str, SampledImage] = {}  # By pixel hash.
    with track_progress("Sampling descriptors", len(records)) as advance:
        # Records are read in order of image id, which is their order in the shards.
        for chunk_samples in executor.map_tasks(sample_chunk, FeatureChunk.split_records(store, sorted(records))):
            samples |= chunk_samples
            advance(len(chunk_samples))
    n_descriptors = sum(len(sample.vectors[name]) for sample in samples.values() for name in quotas)
    return CodebookFile.from_codebook(
        Codebook.fit(store.settings, [samples[record.pixel_hash] for record in records], n_words, seed, executor),
        parse_pixel_hashes(record.pixel_hash for record in records),
        made_from=_hash_records(store, records),
        settings={"words": n_words, "seed": seed},
        n_images=len(records),
        n_descriptors=n_descriptors,
    )


def _sample_training_records(store: FeatureStore, n_words: int | None, seed: int) -> list[ManifestRecord]:
    """Sample distinct training images by a seeded hash of their pixels, so that file names and order have no effect."""
    training_records = compress(store.records, build_image_table(store.records).is_training)
    records_by_hash = {record.pixel_hash: record for record in training_records}
    if not records_by_hash:
        raise VwldaError(f"{store.directory} has no training images: all are test or validation images. Add some.")
    records = list(records_by_hash.values())
    ranking = rank_by_seeded_hash(records_by_hash, seed, "codebook")
    return [records[index] for index in ranking[: compute_max_sample_images(store.settings, n_words)]]


def _hash_records(store: FeatureStore, records: list[ManifestRecord]) -> str:
    hashes = [record.file_hash if store.header["vectors"] else record.pixel_hash for record in records]
    labels = [record.label for record in records]
    return fingerprints.hash_values(store.settings.to_header(), hashes, labels)


def compute_codebook_cache_key(store: FeatureStore, n_words: int | None, seed: int, previous_path: Path | None) -> str:
    """Return the hash of the inputs of a codebook, by which `run` decides whether to fit it again.

    If the codebook at `previous_path` can be reused, its own hash is returned, which marks it as up to date.
    """
    records = _sample_training_records(store, n_words, seed)
    previous = CodebookFile.from_file(previous_path) if previous_path else None
    if previous and _can_reuse_codebook(previous, store, records, {"words": n_words, "seed": seed}):
        return previous.header["made_from"]
    return _hash_records(store, records)


def _can_reuse_codebook(
    previous: CodebookFile, store: FeatureStore, records: list[ManifestRecord], settings: dict[str, int | None]
) -> bool:
    """Return whether the sample `records` differs from that of `previous`, but too little to justify a new fit."""
    is_same_fit = previous.header["vwlda"] == __version__ and previous.header["settings"] == settings
    if not is_same_fit or previous.codebook.settings != store.settings or store.header["vectors"]:
        return False
    old_hashes = previous.training_pixel_hashes
    n_changed = len(np.setxor1d(old_hashes, parse_pixel_hashes(record.pixel_hash for record in records)))
    n_changed += previous.header["n_images"] - len(old_hashes)  # `run` removes the hashes of deleted images.
    rows = build_image_table(store.records)
    hashes = parse_pixel_hashes(rows.pixel_hashes)
    n_held_out = np.isin(old_hashes, np.setdiff1d(hashes[~rows.is_training], hashes[rows.is_training])).sum()
    has_small_drift = 0 < n_changed <= _MAX_SAMPLE_DRIFT * previous.header["n_images"]
    return has_small_drift and n_held_out <= _MAX_HELD_OUT_FRACTION * len(old_hashes)
