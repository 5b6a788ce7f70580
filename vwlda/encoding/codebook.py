"""The codebook, which converts the local descriptors of images to visual words and Fisher vectors.

Each descriptor spec (one descriptor at one scale) has its own `Vocabulary` and a contiguous range of word indices.
The codebook is fitted after feature extraction. Its output is the input of the topic models and the classifier.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

from vwlda.core.corpus import Corpus, compute_offsets
from vwlda.core.parallel import SERIAL_EXECUTOR, Executor, split_range
from vwlda.core.progress import track_progress
from vwlda.encoding.canonicalization import is_rotation_invariant
from vwlda.encoding.global_embedding import GlobalEmbeddingQuantizer
from vwlda.encoding.kmeans import TooFewVectorsError, select_unique_rows
from vwlda.encoding.sampling import SampledImage
from vwlda.encoding.vocabulary import DescriptorPreprocessor, Vocabulary
from vwlda.errors import VwldaError
from vwlda.features import DescriptorSpec, ImageFeatures, build_descriptor_specs
from vwlda.options.common import DEFAULT_CODEBOOK_SIZE
from vwlda.options.extraction import ExtractSettings

# The number of images that are encoded in one call of each kernel.
_ENCODE_BATCH_SIZE = 16


def allocate_vocabulary_sizes(n_words: int, weights: np.ndarray, capacities: np.ndarray) -> np.ndarray:
    """Divide `n_words` in proportion to `weights` by the Sainte-Lague method, without exceeding `capacities`."""
    spec_indices = np.repeat(np.arange(len(weights)), capacities)
    ranks = np.concatenate([np.arange(capacity) for capacity in capacities])
    selected = np.argsort((ranks + 0.5) / weights[spec_indices], kind="stable")[:n_words]
    return np.bincount(spec_indices[selected], minlength=len(weights))


def interleave_by_image(arrays_by_spec: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Flatten arrays indexed by [spec][image] into corpus order: all specs of one image, then of the next."""
    return [array for image_arrays in zip(*arrays_by_spec, strict=True) for array in image_arrays]


@dataclass(frozen=True)
class Codebook:
    """The vocabularies of all descriptor specs, with the settings that the descriptors must be extracted with."""

    settings: ExtractSettings
    vocabularies: tuple[Vocabulary, ...]  # one for each spec that has words
    global_quantizer: GlobalEmbeddingQuantizer | None = None

    @classmethod
    def fit(
        cls, settings: ExtractSettings, images: list[SampledImage], n_words: int | None, seed: int, executor: Executor
    ) -> "Codebook":
        """Learn `n_words` visual words in total. The descriptors are removed from `images` to release their memory.

        If `n_words` is None, the size is DEFAULT_CODEBOOK_SIZE, but at most one word per four distinct descriptors.
        """
        # A spec's words are proportional to the images that have its descriptors. Gray images have no color descriptor.
        image_counts = {name: sum(len(image.vectors[name]) > 0 for image in images) for name in images[0].vectors}
        available_specs = [spec for spec in build_descriptor_specs(settings) if image_counts[spec.name]]
        specs = [spec for spec in available_specs if not spec.is_global]
        if not specs:
            raise VwldaError(
                f"The training images give no descriptors with {settings}: they are blank, too narrow, without "
                "keypoints or, for the descriptor 'colour', grayscale. Choose another --descriptor."
            )
        is_upright = settings.orientation == "upright" if settings.orientation else not is_rotation_invariant(images)
        rngs = [np.random.default_rng([seed, index]) for index in range(len(specs))]

        def fit_preprocessor(
            spec: DescriptorSpec, rng: np.random.Generator
        ) -> tuple[DescriptorPreprocessor, np.ndarray, np.ndarray]:
            vectors_by_image = [image.vectors.pop(spec.name) for image in images]
            sample = np.concatenate(vectors_by_image)
            order = rng.permutation(len(sample))
            sample, image_indices = sample[order], np.repeat(range(len(images)), [*map(len, vectors_by_image)])[order]
            preprocessor = DescriptorPreprocessor.fit(spec, sample, vectors_by_image, is_upright)
            return preprocessor, preprocessor(sample), image_indices

        preprocessors, samples, image_indices = zip(*executor.map_tasks(fit_preprocessor, specs, rngs), strict=True)
        max_unique_rows = n_words or 4 * DEFAULT_CODEBOOK_SIZE
        capacities = np.array([len(select_unique_rows(sample, max_unique_rows)) for sample in samples])
        if n_words is None:
            capacities = np.clip(capacities // 4, 1, [spec.max_words for spec in specs])
        elif capacities.sum() < n_words:
            raise TooFewVectorsError(n_words, capacities.sum())
        weights = np.array([spec.vocabulary_weight * image_counts[spec.name] for spec in specs])
        sizes = allocate_vocabulary_sizes(n_words or DEFAULT_CODEBOOK_SIZE, weights, capacities)

        tasks = np.flatnonzero(sizes).tolist()
        # Whole vocabularies parallelize better than the many short steps of one k-means run.
        has_enough_tasks = len(tasks) >= executor.n_workers
        outer, inner = (executor, SERIAL_EXECUTOR) if has_enough_tasks else (SERIAL_EXECUTOR, executor)

        def fit_vocabulary(index: int) -> Vocabulary:
            vocabulary = Vocabulary.fit(preprocessors[index], samples[index], int(sizes[index]), rngs[index], inner)
            return vocabulary.fit_memory(samples[index], image_indices[index])

        vocabularies = []
        with track_progress("Learning words", int(sizes.sum()), "word") as advance:
            for vocabulary in outer.map_tasks(fit_vocabulary, tasks):
                vocabularies.append(vocabulary)
                advance(len(vocabulary.centroids))

        global_quantizer = None
        if global_spec := next((spec for spec in available_specs if spec.is_global), None):
            embeddings = [image.vectors.pop(global_spec.name) for image in images]
            global_quantizer = GlobalEmbeddingQuantizer.fit(global_spec, embeddings)
        return cls(settings, tuple(vocabularies), global_quantizer)

    @cached_property
    def word_offsets(self) -> np.ndarray:
        """Vocabulary i has the word indices from `word_offsets[i]` up to, but excluding, `word_offsets[i + 1]`."""
        return compute_offsets([len(vocabulary.centroids) for vocabulary in self.vocabularies])

    @property
    def is_upright(self) -> bool:
        """Whether the words and Fisher vectors assume that images have a fixed orientation."""
        has_canonicalizer = any(vocabulary.preprocessor.canonicalizer for vocabulary in self.vocabularies)
        return self.settings.orientation != "any" and not has_canonicalizer

    @property
    def n_words(self) -> int:
        return int(self.word_offsets[-1])

    @property
    def n_fisher_bytes(self) -> int:
        """The size of one image's packed Fisher vector, including the global embedding."""
        n_local_bytes = sum(vocabulary.fisher_encoder.n_bytes for vocabulary in self.vocabularies)
        return n_local_bytes + (self.global_quantizer.n_bytes if self.global_quantizer else 0)

    def get_global_embedding(self, features: ImageFeatures) -> np.ndarray:
        """Return the global embedding in `features`, or an empty array if the codebook does not use one."""
        return features[self.global_quantizer.spec.name].vectors if self.global_quantizer else np.empty(0)

    def encode_global_embeddings(self, embeddings: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the column blocks that the global `embeddings` append to the Fisher vectors: one block, or none."""
        return [self.global_quantizer.quantize_embeddings(embeddings)] if self.global_quantizer else []

    def encode_images(self, image_features: Sequence[ImageFeatures]) -> tuple[Corpus, np.ndarray]:
        """Return the tokens of the images, and their packed Fisher vectors, uint8 (n_images, n_fisher_bytes)."""
        words, errors, positions = [np.empty(0, np.int32)], [np.empty(0, np.uint8)], [np.empty((0, 2), np.float32)]
        fisher_vectors = np.empty((len(image_features), self.n_fisher_bytes), np.uint8)
        names = [vocabulary.spec.name for vocabulary in self.vocabularies]
        for batch in split_range(len(image_features), _ENCODE_BATCH_SIZE):
            features_by_spec = [[features[name] for features in image_features[batch]] for name in names]
            arguments = features_by_spec, self.word_offsets.tolist(), repeat(self.is_upright)
            encoded = map(Vocabulary.encode_images, self.vocabularies, *arguments)
            words_by_spec, errors_by_spec, fisher_blocks = zip(*encoded, strict=True)
            words += interleave_by_image(words_by_spec)
            errors += interleave_by_image(errors_by_spec)
            positions += [features[name].positions for features in image_features[batch] for name in names]
            embeddings = [self.get_global_embedding(features) for features in image_features[batch]]
            np.concatenate([*fisher_blocks, *self.encode_global_embeddings(embeddings)], 1, out=fisher_vectors[batch])
        token_counts = [sum(len(features[name].positions) for name in names) for features in image_features]
        token_arrays = compute_offsets(token_counts), np.concatenate(words), np.concatenate(positions)
        return Corpus(self.n_words, *token_arrays, quantization_errors=np.concatenate(errors)), fisher_vectors
