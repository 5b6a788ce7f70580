"""Anomaly scores of whole images, relative to a sample of training images. An image is never compared with itself.

The score has three components, because no single one detects every anomaly.

| Component | Definition | Detects |
| --- | --- | --- |
| look | The k-nearest-neighbor (kNN) distance in `quality_features` | Noise, blur, a lens cap, another image type |
| words | The kNN distance between square-root word histograms | Unrelated subjects |
| spot | The peak of a weighted mean of the maps of `anomaly_map` and `distance_map` | A small defect |

The kNN distances skip the nearest few neighbors, so that a few similar failures do not mask each other.
`outlier_scores` combines the components into one score, which is above 1 for an outlier.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from vwlda.analysis import anomaly_map
from vwlda.analysis.anomaly_map import ANOMALY_MAP_SIZE, AnomalyMapModel
from vwlda.analysis.distance_map import DistanceMapModel
from vwlda.analysis.embedding import compute_word_histograms, quantize_rows_to_int8
from vwlda.analysis.neighbors import exclude_neighbors, find_nearest_neighbors
from vwlda.analysis.outlier_scores import INLIER_SLOPES, calibrate_components, combine_components
from vwlda.analysis.quality_features import (
    MIN_CLIPPING_SCALE,
    MIN_FEATURE_SCALE,
    RobustWhitening,
    compute_quality_features,
)
from vwlda.core.corpus import Corpus
from vwlda.core.linalg import normalize_rows
from vwlda.core.serialization import Storable

OUTLIER_SAMPLE_SIZE = 800  # images
ANOMALY_COMPONENTS = ("look", "words", "spot")
MAX_OUTLIER_HASH_BINS = 2048  # A larger vocabulary is hashed into this many histogram bins.
# k is this fraction of the sample. A kNN distance is the mean over the farthest two thirds of the k neighbors.
_NEIGHBOR_FRACTION = 1 / 40
_MIN_NEIGHBORS = 6
# The two kNN distances are divided by these powers of the neighbors' own kNN distances, so that the members of a
# sparse cluster are not outliers.
_LOCAL_SCALING_EXPONENTS = np.array([0.5, 1])
# The fractions given to `estimate_held_out_distances` are at most this / n_samples. In a large sample, a word that
# belongs mostly to one image would be overcorrected, because the descriptor memory covers its descriptors.
_MAX_WORD_FRACTION_RATIO = 40

# Applies a function to the corpus and the image hashes of each batch of the sample, and yields the results.
SampleBatchMapper = Callable[[Callable[[Corpus, np.ndarray], Any]], Iterable[Any]]


class AnomalyResult(NamedTuple):
    """The result of `OutlierDetector.score_samples`, with one row per image."""

    scores: np.ndarray  # An outlier scores above 1.
    dominant_components: np.ndarray  # the index in ANOMALY_COMPONENTS of the largest component
    anomaly_maps: np.ndarray  # uint8 (n_images, side, side); 128 where a peak alone would make the image an outlier


class _AnomalyFeatures(NamedTuple):
    """The input of each component, with one row per image."""

    quality_features: np.ndarray
    sqrt_histograms: np.ndarray
    position_maps: np.ndarray  # from `AnomalyMapModel`
    descriptor_maps: np.ndarray  # from `DistanceMapModel`


@dataclass(frozen=True)
class OutlierDetector(Storable):
    """The statistics of the training sample. The first four arrays have one row per sampled image."""

    sample_hashes: np.ndarray  # uint64: identifies an image when it is scored again
    quality_features: np.ndarray
    sqrt_histograms: np.ndarray  # int8
    knn_distances: np.ndarray  # (n_samples, 2): in quality features, and in histograms

    word_to_descriptor: np.ndarray  # (n_words,): the index of the descriptor that each word quantizes
    word_totals: np.ndarray  # (n_words,): token counts in the sample
    spatial_word_counts: np.ndarray  # see `AnomalyMapModel`; no rows if there are no position maps
    quantization_error_counts: np.ndarray
    baseline_map: np.ndarray  # see `compute_baseline_map`
    component_medians: np.ndarray  # (3,)
    component_scales: np.ndarray  # (3,)
    threshold: np.ndarray  # a scalar
    distance_model: DistanceMapModel
    # The defaults are the values of format 2.
    position_weight: float = field(default_factory=lambda: 1.0)  # of the position map; the rest is the distance map's
    min_clipping_scale: float = field(default_factory=lambda: MIN_FEATURE_SCALE)  # see `RobustWhitening`
    inlier_slopes: np.ndarray = field(default_factory=lambda: np.ones(3))  # see `outlier_scores`
    max_word_fraction: float = field(default_factory=lambda: 1.0)  # see _MAX_WORD_FRACTION_RATIO

    STORED_KEYS: ClassVar = {
        "sample_hashes": "keys",
        "quality_features": "profiles",
        "sqrt_histograms": "words",
        "knn_distances": "radii",
        "word_to_descriptor": "channels",
        "word_totals": "word_totals",
        "spatial_word_counts": "place_counts",
        "quantization_error_counts": "misfit_counts",
        "baseline_map": "usual_map",
        "component_medians": "medians",
        "component_scales": "steps",
        "threshold": "limit",
        "position_weight": "position_weight",
        "min_clipping_scale": "min_clipping_scale",
        "inlier_slopes": "inlier_slopes",
        "max_word_fraction": "max_word_fraction",
    }

    @classmethod
    def fit(cls, map_batches: SampleBatchMapper, word_to_descriptor: np.ndarray) -> Self:
        """Fit in two passes over the sample: the first counts tokens, and the second computes features from them."""

        def count_batch(corpus: Corpus, hashes: np.ndarray) -> tuple[np.ndarray, ...]:
            spatial_counts = np.zeros((0, corpus.n_words), np.uint16)
            if corpus.positions is not None and corpus.n_words <= anomaly_map.MAX_ANOMALY_MAP_WORDS:
                spatial_counts = anomaly_map.count_words_per_cell(corpus)
            error_counts = anomaly_map.count_quantization_errors(corpus, word_to_descriptor)
            distances = anomaly_map.decode_distances(corpus)
            word_totals, distance_sums = (np.bincount(corpus.words, x, corpus.n_words) for x in (None, distances))
            return hashes, word_totals, distance_sums, spatial_counts, error_counts

        def merge_counts(first: tuple[np.ndarray, ...], second: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
            return np.append(first[0], second[0]), *map(np.add, first[1:], second[1:])

        hashes, word_totals, distance_sums, spatial_counts, error_counts = reduce(
            merge_counts, map_batches(count_batch)
        )
        distance_model, position_weight = DistanceMapModel(), 1.0
        if len(spatial_counts) and error_counts.any():
            distance_model = DistanceMapModel.from_word_sums(distance_sums, word_totals, word_to_descriptor)
            position_weight = anomaly_map.compute_position_weight(spatial_counts, word_to_descriptor)
        # Each stage needs only the fields that the stages before it have set.
        unset_fields: dict[str, Any] = dict.fromkeys(cls.STORED_KEYS, np.empty(0))
        detector = replace(
            cls(**unset_fields, distance_model=distance_model),
            position_weight=position_weight,
            min_clipping_scale=MIN_CLIPPING_SCALE,
            inlier_slopes=INLIER_SLOPES,
            max_word_fraction=_MAX_WORD_FRACTION_RATIO / len(hashes),
            sample_hashes=hashes,
            word_to_descriptor=word_to_descriptor,
            word_totals=word_totals,
            spatial_word_counts=spatial_counts if position_weight else spatial_counts[:0],
            quantization_error_counts=error_counts,
        )
        features = _AnomalyFeatures(*map(np.concatenate, zip(*map_batches(detector._extract_features), strict=True)))
        detector = replace(
            detector,
            quality_features=features.quality_features,
            sqrt_histograms=features.sqrt_histograms,
            baseline_map=anomaly_map.compute_baseline_map(features.position_maps),
            distance_model=distance_model.fit_peaks(features.descriptor_maps)
            if position_weight < 1
            else distance_model,
        )
        detector = replace(detector, knn_distances=detector._compute_knn_distances(features, hashes)[0])
        medians, scales, threshold = calibrate_components(detector._compute_components(features, hashes)[0])
        return replace(detector, component_medians=medians, component_scales=scales, threshold=np.array(threshold))

    @property
    def required_columns(self) -> frozenset[str]:
        """The data set columns that it needs besides the words."""
        is_required = {
            "positions": len(self.spatial_word_counts) or self.position_weight < 1,
            "quantization_errors": self.quantization_error_counts.any(),
            "thumbnails": np.isfinite(self.quality_features[0, 0]),
        }
        return frozenset(column for column in is_required if is_required[column])

    def score_samples(self, corpus: Corpus, hashes: np.ndarray) -> AnomalyResult:
        """Score the images of `corpus`. One whose entry in `hashes` is in the sample is scored leave-one-out."""
        components, blended_maps = self._compute_components(self._extract_features(corpus, hashes), hashes)
        components = (components - self.component_medians) / self.component_scales
        peak_threshold = self.component_medians[2] + self.threshold * self.component_scales[2]
        ratios = np.maximum(blended_maps, 0) / peak_threshold
        maps = (255 * ratios**3 / (1 + ratios**3)).round().astype(np.uint8)
        scores = combine_components(components, self.inlier_slopes) / self.threshold
        return AnomalyResult(scores, components.argmax(axis=1), maps)

    def _extract_features(self, corpus: Corpus, hashes: np.ndarray) -> _AnomalyFeatures:
        is_training = np.isin(hashes, self.sample_hashes)
        histograms = compute_word_histograms(corpus, corpus.n_words)
        word_fractions = is_training[:, None] * histograms / np.maximum(self.word_totals, 1, dtype=np.float32)
        distances = anomaly_map.estimate_held_out_distances(corpus, np.minimum(word_fractions, self.max_word_fraction))
        quality_features = compute_quality_features(corpus, histograms, distances, self.word_to_descriptor)
        if corpus.n_words > MAX_OUTLIER_HASH_BINS:
            histograms = compute_word_histograms(corpus, MAX_OUTLIER_HASH_BINS)
        position_maps = np.zeros((len(corpus), ANOMALY_MAP_SIZE, ANOMALY_MAP_SIZE), np.float32)
        descriptor_maps = position_maps[:, None]
        if len(self.spatial_word_counts):
            position_maps = self._map_model.compute_anomaly_maps(corpus, distances, is_training)
        if self.position_weight < 1:
            assert distances is not None
            descriptor_maps = self.distance_model.compute_descriptor_maps(corpus, distances, self.word_to_descriptor)
        sqrt_histograms = quantize_rows_to_int8(np.sqrt(histograms))
        return _AnomalyFeatures(quality_features, sqrt_histograms, position_maps, descriptor_maps)

    def _compute_components(self, features: _AnomalyFeatures, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n_images, 3) components, before standardization, and the anomaly maps."""
        blended = np.zeros((2, *features.position_maps.shape), np.float32)
        if self.position_weight > 0:
            is_training, n_samples = np.isin(hashes, self.sample_hashes), len(self.sample_hashes)
            z_scores = anomaly_map.normalize_anomaly_maps(
                features.position_maps, self.baseline_map, n_samples, is_training
            )
            blended += self.position_weight * np.array(z_scores)
        if self.position_weight < 1:
            blended += (1 - self.position_weight) * self.distance_model.merge_descriptor_maps(features.descriptor_maps)
        maps, centered_maps = blended
        distances, neighbors = self._compute_knn_distances(features, hashes)
        local_scales = np.column_stack([np.median(self.knn_distances[neighbors[i], i], axis=1) for i in range(2)])
        scaled_distances = distances / np.maximum(local_scales, 0.05) ** _LOCAL_SCALING_EXPONENTS
        return np.column_stack([scaled_distances, centered_maps.max(axis=(1, 2))]), maps

    def _compute_knn_distances(self, features: _AnomalyFeatures, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n_images, 2) kNN distances to the sample, and the (2, n_images, k) indices of the neighbors."""
        n_samples = len(self.sample_hashes)
        k = max(1, min(max(_MIN_NEIGHBORS, int(_NEIGHBOR_FRACTION * n_samples)), n_samples - 1))
        query_sets = self._project_features(features.quality_features, features.sqrt_histograms)
        mean_distances, neighbor_indices = [], []
        for queries, sample in zip(query_sets, self._augmented_samples, strict=True):
            augmented_queries = np.column_stack([queries, np.ones(len(queries), np.float32)])
            neighbors = find_nearest_neighbors(augmented_queries, sample, k + 1)
            indices, scores = exclude_neighbors(neighbors, self.sample_hashes[neighbors.indices] == hashes[:, None], k)
            distances = np.sqrt(np.maximum(np.vecdot(queries, queries)[:, None] - 2 * scores, 0))
            mean_distances.append(distances[:, k // 3 :].mean(axis=1))
            neighbor_indices.append(indices)
        return np.column_stack(mean_distances), np.stack(neighbor_indices)

    def _project_features(self, quality_features: np.ndarray, sqrt_histograms: np.ndarray) -> list[np.ndarray]:
        """Map both features to the spaces in which their Euclidean distances are measured."""
        return [self._whitening.transform(quality_features), normalize_rows(sqrt_histograms.astype(np.float32))]

    @cached_property
    def _whitening(self) -> RobustWhitening:
        return RobustWhitening.from_sample(self.quality_features, self.min_clipping_scale)

    @cached_property
    def _augmented_samples(self) -> list[np.ndarray]:
        """The sample in both spaces as rows (r, -r.r / 2). The r nearest to x has the highest product with (x, 1)."""
        samples = self._project_features(self.quality_features, self.sqrt_histograms)
        return [np.column_stack([sample, -np.vecdot(sample, sample) / 2]) for sample in samples]

    @cached_property
    def _map_model(self) -> AnomalyMapModel:
        counts = self.spatial_word_counts, self.quantization_error_counts
        return AnomalyMapModel(len(self.sample_hashes), self.word_to_descriptor, *counts)
