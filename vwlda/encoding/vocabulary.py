"""The visual words and the Fisher encoder of one descriptor spec. A `Codebook` holds one `Vocabulary` per spec.

Descriptors are first converted to padded uint8 vectors by a `DescriptorPreprocessor`. They are then projected by
`IntegerPCA`, soft-assigned to Fisher components, and assigned to the nearest word.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from vwlda.core.corpus import compute_offsets
from vwlda.core.int16_gemm import GEMM_TILE_WIDTH
from vwlda.core.parallel import Executor
from vwlda.core.serialization import Arrays
from vwlda.encoding.canonicalization import OrientationCanonicalizer, canonicalize_positions
from vwlda.encoding.descriptor_memory import MAX_MEMORY_SAMPLE_SIZE, DescriptorMemory
from vwlda.encoding.fisher_vector import MAX_FISHER_COMPONENTS, FisherEncoder
from vwlda.encoding.integer_pca import IntegerPCA, choose_axis_count, pad_to_simd_width
from vwlda.encoding.inverted_file import IVF_MAX_VECTOR_LENGTH, LIST_LENGTH, InvertedFileIndex
from vwlda.encoding.kmeans import fit_kmeans
from vwlda.encoding.quantizer import VectorQuantizer
from vwlda.encoding.whitening import MAX_MIRROR_ASYMMETRY, PCAWhitening, compute_mirror_asymmetry
from vwlda.features import DescriptorSpec, LocalFeatures


@dataclass(frozen=True)
class DescriptorPreprocessor:
    """Converts the descriptors of one spec to uint8 vectors that are padded to the SIMD width.

    Depending on the spec, descriptors are whitened, scalar-quantized from floats, or left as they are. The bits of
    binary descriptors become 0 and 255, so that squared distances are proportional to Hamming distances.
    """

    spec: DescriptorSpec
    whitening: PCAWhitening | None = None
    mean_and_step: np.ndarray | None = None  # float32 (2, length), for float descriptors: the mean and the step size
    canonicalizer: OrientationCanonicalizer | None = None  # precedes the whitening if images are not upright

    @classmethod
    def fit(
        cls, spec: DescriptorSpec, sample: np.ndarray, vectors_by_image: Sequence[np.ndarray], is_upright: bool
    ) -> "DescriptorPreprocessor":
        """Fit to the shuffled descriptors in `sample`. `vectors_by_image` holds the same descriptors, unshuffled."""
        permutations = spec.dihedral_permutations
        if permutations is not None and not is_upright:
            canonicalizer = OrientationCanonicalizer.fit(sample, permutations)
            whitening = PCAWhitening.fit(pad_to_simd_width(canonicalizer.canonicalize_vectors(sample)), None)
            return cls(spec, whitening, canonicalizer=canonicalizer)
        if spec.should_whiten:
            mirror = None if permutations is None or spec.is_mirror_sensitive else permutations[1]
            if mirror is not None and compute_mirror_asymmetry(vectors_by_image, mirror) >= MAX_MIRROR_ASYMMETRY:
                mirror = None
            return cls(spec, PCAWhitening.fit(pad_to_simd_width(sample), mirror))
        if spec.dtype == "uint8":
            return cls(spec)
        subsample = sample[:10_000].astype(np.float64)
        mean = subsample.mean(axis=0)
        deviations = np.abs(subsample - mean)
        # All dimensions have the same step size, which preserves the ratios of distances.
        step = (np.quantile(deviations, 0.9999) or deviations.max() or 1) / 127
        return cls(spec, mean_and_step=np.array([mean, np.full_like(mean, step)], np.float32))

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        if self.canonicalizer:
            vectors = self.canonicalizer.canonicalize_vectors(vectors)
        return self._convert_to_bytes(vectors)

    def transform_with_positions(
        self, vectors: np.ndarray, positions: np.ndarray, is_upright: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the preprocessed `vectors`, and the `positions` to pass to `FisherEncoder`."""
        if self.canonicalizer:
            vectors, positions = self.canonicalizer(vectors, positions)
        elif not is_upright:
            positions = canonicalize_positions(positions)
        return self._convert_to_bytes(vectors), positions

    def _convert_to_bytes(self, vectors: np.ndarray) -> np.ndarray:
        if self.whitening:
            return self.whitening(pad_to_simd_width(vectors))
        if self.mean_and_step is not None:
            vectors = ((vectors - self.mean_and_step[0]) / self.mean_and_step[1] + 128.5).clip(0, 255).astype(np.uint8)
        return pad_to_simd_width(np.unpackbits(vectors, axis=1) * np.uint8(255) if self.spec.is_binary else vectors)


class QuantizationResult(NamedTuple):
    """The word of each descriptor, with the intermediate results that its Fisher vector needs."""

    words: np.ndarray
    squared_distances: np.ndarray  # to the centroid of the word
    coordinates: np.ndarray  # from `IntegerPCA`, without its padding rows
    component_keys: np.ndarray  # from `FisherEncoder.find_nearest_components`


@dataclass(frozen=True)
class Vocabulary:
    """Encodes the descriptors of one spec as visual words and Fisher vectors."""

    preprocessor: DescriptorPreprocessor
    pca: IntegerPCA
    centroids: np.ndarray  # uint8 (n_words, length)
    fisher_encoder: FisherEncoder
    ivf_index: InvertedFileIndex | None  # None if `VectorQuantizer` searches all the words
    memory: DescriptorMemory | None = None  # None before format 3

    @classmethod
    def fit(
        cls,
        preprocessor: DescriptorPreprocessor,
        sample: np.ndarray,
        n_words: int,
        rng: np.random.Generator,
        executor: Executor,
    ) -> "Vocabulary":
        """Learn `n_words` words from `sample`, which is shuffled and already transformed by `preprocessor`."""
        spec = preprocessor.spec
        pca = IntegerPCA.fit(sample)
        encoder = FisherEncoder.fit(sample, pca, spec.max_components, rng, executor)
        encoder = replace(encoder, weight=np.array(spec.fisher_weight, np.float32))
        centroids = fit_kmeans(sample, n_words, rng, executor, pca=pca, is_binary=spec.is_binary)
        return cls(preprocessor, pca, centroids, encoder, InvertedFileIndex.fit(sample, centroids, encoder, pca))

    def fit_memory(self, sample: np.ndarray, image_indices: np.ndarray) -> "Vocabulary":
        """Return a copy with a `DescriptorMemory` of the `sample` of `fit`, whose rows come from `image_indices`."""
        sample = sample[:MAX_MEMORY_SAMPLE_SIZE]
        squared_distances = self.quantize_descriptors(sample).squared_distances
        memory = DescriptorMemory.fit(sample, image_indices, squared_distances, self.pca, len(self.centroids))
        return replace(self, memory=memory)

    @property
    def spec(self) -> DescriptorSpec:
        return self.preprocessor.spec

    @cached_property
    def _quantizer(self) -> VectorQuantizer:
        return VectorQuantizer(self.centroids, self.pca)

    def quantize_descriptors(self, vectors: np.ndarray) -> QuantizationResult:
        """Assign preprocessed `vectors` to words and to Fisher components."""
        coordinates = self.pca(vectors)
        component_keys = self.fisher_encoder.find_nearest_components(coordinates)
        nearest = self.ivf_index(vectors, component_keys) if self.ivf_index else self._quantizer(vectors, coordinates)
        return QuantizationResult(*nearest, coordinates[: len(vectors)], component_keys)

    def encode_images(
        self, features_by_image: Sequence[LocalFeatures], word_offset: int = 0, is_upright: bool = True
    ) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
        """Return each image's words plus `word_offset`, its quantization errors, and the packed Fisher vectors.

        A quantization error is 8 log2(1 + squared distance), rounded to uint8. Each kernel processes all the images
        in one call, because threads contend for the GIL whenever a kernel returns.
        """
        positions, vectors = map(np.concatenate, zip(*features_by_image, strict=True))
        offsets = compute_offsets([len(features.vectors) for features in features_by_image])
        vectors, positions = self.preprocessor.transform_with_positions(vectors, positions, is_upright)
        words, squared_distances, coordinates, component_keys = self.quantize_descriptors(vectors)
        if self.memory:
            squared_distances = self.memory.refine_distances(vectors, squared_distances, offsets)
        errors = (8 * np.log2(squared_distances.astype(np.float32) + 1) + 0.5).astype(np.uint8)
        fisher_vectors = self.fisher_encoder.compute_fisher_vectors(coordinates, component_keys, positions, offsets)
        return np.split(words + word_offset, offsets[1:-1]), np.split(errors, offsets[1:-1]), fisher_vectors

    def to_arrays(self) -> Arrays:
        """Return the arrays under their keys in the codebook file."""
        arrays = {"centres": self.centroids, "axes": self.pca.axes, "origin": self.pca.mean}
        arrays |= self.fisher_encoder.to_arrays()
        if self.fisher_encoder.weight == _get_default_fisher_weight(self.spec):
            del arrays["group_weight"]
        if whitening := self.preprocessor.whitening:
            arrays |= {"reduction_axes": whitening.pca.axes, "reduction_origin": whitening.pca.mean}
            arrays |= {"reduction_parity": whitening.mirror_parity, "reduction_scaling": whitening.mean_and_scale}
        if self.ivf_index:
            arrays["shortlists"] = self.ivf_index.inverted_lists
        if self.memory:
            arrays |= {"exemplars": self.memory.exemplars, "exemplar_images": self.memory.source_images}
            arrays["exemplar_threshold"] = self.memory.min_squared_distance
        if self.preprocessor.canonicalizer:
            arrays["folding_template"] = self.preprocessor.canonicalizer.template
        if self.preprocessor.mean_and_step is not None:
            arrays["scaling"] = self.preprocessor.mean_and_step
        return arrays

    @classmethod
    def from_arrays(cls, spec: DescriptorSpec, arrays: Arrays) -> "Vocabulary":
        """Load a vocabulary. Raise KeyError or ValueError for invalid `arrays`, since kernels do not check bounds."""
        arrays = {"group_weight": _get_default_fisher_weight(spec)} | arrays
        get_array = partial(_get_validated_array, spec, arrays)
        preprocessor, length = _load_preprocessor(spec, arrays)
        n_words, n_components, n_axes = len(arrays["centres"]), len(arrays["group_centres"]), len(arrays["axes"])
        valid_axis_counts = range(GEMM_TILE_WIDTH, length + 1, GEMM_TILE_WIDTH)
        if not (n_words and 0 < n_components <= MAX_FISHER_COMPONENTS and n_axes in valid_axis_counts):
            raise ValueError(f"{spec.name} has invalid sizes: {n_words=}, {n_components=}, {n_axes=}")
        fisher_encoder = FisherEncoder(
            centroids=get_array("group_centres", "int16", n_components, n_axes),
            temperature=get_array("group_temperature", "float32"),
            means=get_array("group_means", "float32", n_components, n_axes),
            stds=get_array("group_deviations", "float32", n_components, n_axes),
            weight=get_array("group_weight", "float32"),
        )
        centroids = get_array("centres", "uint8", n_words, length)
        ivf_index = None
        if "shortlists" in arrays:
            if length > IVF_MAX_VECTOR_LENGTH:
                raise ValueError(f"{spec.name}/shortlists needs vector length <= {IVF_MAX_VECTOR_LENGTH}, not {length}")
            inverted_lists = get_array("shortlists", "int32", n_components, LIST_LENGTH)
            if inverted_lists.min() < 0 or inverted_lists.max() >= n_words:
                raise ValueError(f"{spec.name}/shortlists has word indices outside the range 0 to {n_words - 1}")
            ivf_index = InvertedFileIndex(inverted_lists, centroids)
        pca = IntegerPCA(get_array("axes", "int16", n_axes, length), get_array("origin", "uint8", length))
        memory = None
        if n_exemplars := len(arrays.get("exemplars", ())):
            exemplars = get_array("exemplars", "uint8", n_exemplars, length)
            source_images = get_array("exemplar_images", "int32", n_exemplars)
            memory = DescriptorMemory(exemplars, source_images, get_array("exemplar_threshold", "int32"), pca)
        return cls(preprocessor, pca, centroids, fisher_encoder, ivf_index, memory)


def _load_preprocessor(spec: DescriptorSpec, arrays: Arrays) -> tuple[DescriptorPreprocessor, int]:
    """Return the preprocessor that is stored in `arrays`, and the length of its output vectors."""
    get_array = partial(_get_validated_array, spec, arrays)
    length = spec.vector_length * (8 if spec.is_binary else 1)
    length += -length % GEMM_TILE_WIDTH
    if not spec.should_whiten:
        mean_and_step = None if spec.dtype == "uint8" else get_array("scaling", "float32", 2, spec.vector_length)
        return DescriptorPreprocessor(spec, mean_and_step=mean_and_step), length
    n_axes = choose_axis_count(length)
    axes = get_array("reduction_axes", "int16", n_axes, length)
    pca = IntegerPCA(axes, get_array("reduction_origin", "uint8", length))
    mirror_parity = get_array("reduction_parity", "float32", n_axes)
    whitening = PCAWhitening(pca, mirror_parity, get_array("reduction_scaling", "float32", 2, n_axes))
    canonicalizer = None
    if spec.dihedral_permutations is not None and "folding_template" in arrays:
        template = get_array("folding_template", "int16", spec.vector_length)
        canonicalizer = OrientationCanonicalizer(spec.dihedral_permutations, template)
    return DescriptorPreprocessor(spec, whitening, canonicalizer=canonicalizer), n_axes


def _get_validated_array(spec: DescriptorSpec, arrays: Arrays, key: str, dtype: str, *shape: int) -> np.ndarray:
    array = arrays[key]
    if (array.dtype, array.shape) != (dtype, shape) or not array.flags.c_contiguous:
        raise ValueError(f"{spec.name}/{key} is not a C-contiguous {dtype} array of shape {shape}")
    return array


def _get_default_fisher_weight(spec: DescriptorSpec) -> np.ndarray:
    """Return the Fisher weight of format 1, which is the vocabulary weight capped at 1.

    This value is never stored, because the fingerprints of format 1 codebooks do not cover such an array.
    """
    return np.array(min(spec.vocabulary_weight, 1), np.float32)
