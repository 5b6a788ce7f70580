"""Initial part assignments for `fit`: from clusters of superpixels, or from the parts of a warm-start model."""

from dataclasses import replace

import numpy as np
import xxhash

from vwlda.core.batch import ImageTable, WordBatch
from vwlda.core.corpus import Corpus
from vwlda.core.hashing import rank_by_seeded_hash
from vwlda.core.progress import track_progress
from vwlda.encoding.codebook import Codebook
from vwlda.errors import SettingError, VwldaError
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.models import get_model_class
from vwlda.options.fitting import FitSettings
from vwlda.segmentation import training
from vwlda.segmentation.embedding import SuperpixelEncoder
from vwlda.segmentation.feature_config import CollectionStatistics, SuperpixelFeatureConfig
from vwlda.segmentation.prototypes import EmbeddedSample, RegionPrototypes, SegmentedSample, estimate_contrast_gain
from vwlda.segmentation.tiled.random_crops import sample_random_crops
from vwlda.segmentation.training import PartInitialization
from vwlda.segmentation.warm_start import map_prototypes_to_vocabulary, update_prototypes

# The bounds on the number of images that region prototypes are fitted to. Within them, a supervised model samples
# `_IMAGES_PER_CLASS` times its number of classes.
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 400, 1500
_IMAGES_PER_CLASS = 30
# The tokens of a sampled image are subsampled with a constant stride to at most this many.
_MAX_IMAGE_TOKENS = 1 << 14
# A warm start across vocabularies needs this fraction of the warm-start model's sample among the training images.
_MIN_SHARED_SAMPLE_FRACTION = 0.25
# The size of the synthetic corpus that is sampled from a warm-start model whose prototypes cannot be used.
_SYNTHETIC_IMAGE_COUNT, _SYNTHETIC_IMAGE_TOKENS = 4000, 250


def initialize_parts(
    dataset: WordDataset, rows: ImageTable, classes: list[str], settings: FitSettings, warm_start: ModelFile | None
) -> PartInitialization | None:
    """Return the initial parts, or None if the model should use its own initialization.

    The row mask of `dataset` selects the training images, and `rows` are those images.
    """
    if warm_start:
        return _initialize_from_warm_start(warm_start, dataset, rows, classes, settings)
    model_class = get_model_class(settings.model)
    sizes = dataset.has_source_images and model_class.choose_segmentation_sizes(settings, len(rows), len(classes))
    if not sizes:
        return None
    n_parts, n_objects = sizes
    if (n_objects or 0) > n_parts:
        raise SettingError(f"--objects is {n_objects:,}, but there are {n_parts:,} parts; lower it, or raise --parts.")
    supervised_size = _IMAGES_PER_CLASS * len(classes) if model_class.needs_labels else 0
    sample_size = min(max(_MIN_SAMPLE_SIZE, supervised_size), _MAX_SAMPLE_SIZE)
    sample = _build_embedded_sample(dataset, rows, classes, sample_size, settings.seed)
    fit_function = training.fit_supervised_prototypes if model_class.needs_labels else training.fit_prototypes
    return fit_function(sample, n_parts, n_objects, settings.seed) if sample else None


def _initialize_from_warm_start(
    warm_start: ModelFile, dataset: WordDataset, rows: ImageTable, classes: list[str], settings: FitSettings
) -> PartInitialization | None:
    """Return initial parts that keep the ids and the dendrogram of `warm_start`."""
    require_warm_start_compatible(warm_start, settings)
    dendrogram = warm_start.with_object_count(settings.objects).segmenter.dendrogram
    is_same_vocabulary = has_same_vocabulary(warm_start, dataset)
    prototypes = warm_start.prototypes if "positions" in dataset.columns else None
    if is_same_vocabulary and not prototypes:
        token_counts = np.full(_SYNTHETIC_IMAGE_COUNT, _SYNTHETIC_IMAGE_TOKENS)
        corpus = warm_start.model.sample(token_counts, np.random.default_rng(settings.seed))
        return PartInitialization(corpus, dendrogram, None)
    shared_fraction = np.isin(prototypes.sample_hashes, _hash_rows(rows)).mean() if prototypes else 0
    if not prototypes or not (is_same_vocabulary or shared_fraction >= _MIN_SHARED_SAMPLE_FRACTION):
        raise VwldaError(
            f"{dataset.path} has another vocabulary than the model of --like, and too little else in common to match "
            "their parts. Give `fit` the images, so that it can use that model's codebook."
        )
    sample_size = max(_MIN_SAMPLE_SIZE, len(prototypes.sample_hashes))
    sample = _build_embedded_sample(dataset, rows, classes, sample_size, settings.seed, prototypes, is_same_vocabulary)
    transfer_prototypes = update_prototypes if is_same_vocabulary else map_prototypes_to_vocabulary
    return transfer_prototypes(sample, prototypes, dendrogram) if sample else None


def require_warm_start_compatible(warm_start: ModelFile, settings: FitSettings) -> None:
    """Raise unless a fit with `settings` can start from the parts of `warm_start`."""
    model_class, n_parts = get_model_class(settings.model), warm_start.model.n_parts
    if not model_class.can_use_initial_assignments(settings):
        raise SettingError("--like is for --model lda or scene, with --method variational, without --start random.")
    if settings.parts not in (None, n_parts):
        raise SettingError(f"--parts is {settings.parts:,}, but the model of --like has {n_parts:,}; give one of them.")
    if model_class.needs_labels and not warm_start.prototypes:
        raise SettingError(f"--model {model_class.name} needs region prototypes, and --like has none; omit --like.")


def has_same_vocabulary(model_file: ModelFile, dataset: WordDataset) -> bool:
    """Return whether the vocabulary sizes are equal, and the codebooks too if both have one."""
    fingerprints = {codebook.fingerprint for codebook in (model_file.codebook, dataset.codebook) if codebook}
    return dataset.n_words == model_file.model.n_words and len(fingerprints) < 2


def _build_embedded_sample(
    dataset: WordDataset,
    rows: ImageTable,
    classes: list[str],
    sample_size: int,
    seed: int,
    prototypes: RegionPrototypes | None = None,
    is_same_vocabulary: bool = False,
) -> EmbeddedSample | None:
    """Sample images, segment them and embed their superpixels. Return None if no sampled image has words.

    Images are ranked by a seeded hash, so adding a few images changes the sample little. `prototypes` are those of a
    warm start. In the same vocabulary, their encoder is reused and only images outside their sample are embedded.
    In another vocabulary, the images of their sample are ranked first.
    """
    keys = _hash_rows(rows)
    ranking = np.array(rank_by_seeded_hash(keys, seed, "prototypes"))
    if prototypes and not is_same_vocabulary:
        is_new = prototypes.find_sample_indices(keys) < 0
        ranking = ranking[np.argsort(is_new[ranking], kind="stable")]
    sampled_rows = ranking[:sample_size]
    # The rows are read in table order, and then restored to rank order.
    corpus = _read_corpus(dataset, sampled_rows, classes).select_images(np.argsort(np.argsort(sampled_rows)))
    corpus = sample_random_crops(corpus, rows.select_rows(sampled_rows), keys[sampled_rows])
    if not (has_words := corpus.token_counts > 0).any():
        return None
    corpus = corpus.select_images(has_words)
    # This runs on one thread: it consists of many short calls, and the background tasks use the other threads.
    with track_progress("Embedding superpixels", len(corpus)) as advance:
        contrast_gain = prototypes.contrast_gain if prototypes else estimate_contrast_gain(corpus)
        sample = SegmentedSample.from_corpus(corpus, keys[sampled_rows[has_words]], contrast_gain)
        if prototypes and is_same_vocabulary:
            encoder, needs_embedding = prototypes.encoder, prototypes.find_sample_indices(sample.pixel_hashes) < 0
        else:
            encoder, needs_embedding = _fit_superpixel_encoder(sample, dataset, rows, seed), np.ones(len(corpus), bool)
        embedded_sample = sample.compute_embeddings(encoder, needs_embedding)
        advance(len(corpus))
    return embedded_sample


def _hash_rows(rows: ImageTable) -> np.ndarray:
    """Return a uint64 key per row, from its pixel hash or else from its image id."""
    names = (pixel_hash or image_id for pixel_hash, image_id in zip(rows.pixel_hashes, rows.ids, strict=True))
    return np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)


def _read_corpus(dataset: WordDataset, row_indices: np.ndarray, classes: list[str]) -> Corpus:
    """Read the rows at `row_indices`, which index the selected rows of `dataset`, in table order."""
    table_rows = np.flatnonzero(dataset.is_selected)[row_indices]
    sample = dataset.with_row_mask(np.isin(np.arange(sum(dataset.chunk_sizes)), table_rows))

    def subsample_tokens(batch: WordBatch) -> Corpus:
        corpus = replace(batch.corpus, labels=batch.rows.encode_labels(classes))
        if corpus.token_counts.max() <= _MAX_IMAGE_TOKENS:
            return corpus
        index_in_image = np.arange(len(corpus.words)) - corpus.offsets[corpus.image_indices]
        strides = 1 + corpus.token_counts // _MAX_IMAGE_TOKENS
        return corpus.select_tokens(index_in_image % strides[corpus.image_indices] == 0)

    columns = frozenset({"positions", "thumbnails"})
    chunks = sample.map_batches(subsample_tokens, progress_label="Sampling images", columns=columns, is_local=True)
    return Corpus.from_chunks(chunks)


def _fit_superpixel_encoder(
    sample: SegmentedSample, dataset: WordDataset, rows: ImageTable, seed: int
) -> SuperpixelEncoder:
    codebook = dataset.codebook.codebook if dataset.codebook else None
    word_vectors = _get_deep_word_vectors(codebook) if codebook else None
    rng = np.random.default_rng(seed)
    statistics = CollectionStatistics.from_images(sample.find_main_modality()[1], dataset.n_words, rng)
    config = SuperpixelFeatureConfig.from_statistics(statistics, word_vectors is not None, bool(rows.is_window.any()))
    return SuperpixelEncoder.fit(sample.images, dataset.n_words, config, word_vectors, rng)


def _get_deep_word_vectors(codebook: Codebook) -> np.ndarray | None:
    """Return the centered centroids of the words from a pretrained network, or None if there are no such words.

    The result is float32 of shape (n_words, descriptor_length), with zero rows for the words of other descriptors.
    """
    for vocabulary, offset in zip(codebook.vocabularies, codebook.word_offsets, strict=False):
        if vocabulary.preprocessor.mean_and_step is not None:
            vectors = np.zeros((codebook.n_words, vocabulary.centroids.shape[1]), np.float32)
            vectors[offset : offset + len(vocabulary.centroids)] = vocabulary.centroids - np.float32(128)
            return vectors
    return None
