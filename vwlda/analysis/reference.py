"""The summary of the training images that a model file stores, for comparing other images with them.

It contains no pixels and no file names.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from vwlda.analysis.anomaly_map import ANOMALY_MAP_SIZE, SPATIAL_COUNT_GRID_SIZE
from vwlda.analysis.embedding import EMBEDDING_FEATURE_COLUMNS, IMAGE_EMBEDDING_DIM, EmbeddingPCA
from vwlda.analysis.outliers import ANOMALY_COMPONENTS, MAX_OUTLIER_HASH_BINS, OutlierDetector
from vwlda.analysis.quality_features import N_THUMBNAIL_FEATURES
from vwlda.core.hashing import find_sorted_keys
from vwlda.core.serialization import Storable

MAX_CACHED_EMBEDDINGS = 250_000  # The embeddings of further images are recomputed when they are needed.


@dataclass(frozen=True)
class EmbeddingCache(Storable):
    """A fitted embedding, with its results for the images that it has already been applied to."""

    pca: EmbeddingPCA
    pixel_hashes: np.ndarray  # uint64 (n_images,), sorted
    embeddings: np.ndarray  # int8 (n_images, IMAGE_EMBEDDING_DIM)

    STORED_KEYS: ClassVar = {"pixel_hashes": "contents", "embeddings": "descriptions"}

    @classmethod
    def create_empty(cls, pca: EmbeddingPCA) -> Self:
        return cls(pca, np.empty(0, np.uint64), np.empty((0, IMAGE_EMBEDDING_DIM), np.int8))

    def get_cached_embeddings(self, pixel_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the `pixel_hashes` that are cached, and their embeddings, with zeros for the others."""
        is_cached, indices = find_sorted_keys(self.pixel_hashes, pixel_hashes)
        embeddings = np.zeros((len(pixel_hashes), IMAGE_EMBEDDING_DIM), np.int8)
        embeddings[is_cached] = self.embeddings[indices]
        return is_cached, embeddings


@dataclass(frozen=True)
class TrainingReference(Storable):
    """The arrays under `reference/` in a model file."""

    embedding_cache: EmbeddingCache
    outlier_detector: OutlierDetector

    def validate_arrays(self, n_words: int) -> None:
        """Raise ValueError unless the shapes of the arrays agree with each other and with `n_words`."""
        arrays = self.to_arrays()
        n_samples, n_descriptors = len(arrays["keys"]), len(arrays["misfit_counts"])
        expected_shapes = {
            "descriptions": (len(arrays["contents"]), IMAGE_EMBEDDING_DIM),
            "directions": (IMAGE_EMBEDDING_DIM, arrays["directions"].shape[-1]),
            "scales": (IMAGE_EMBEDDING_DIM,),
            "by_tilt": (2, IMAGE_EMBEDDING_DIM),
            "profiles": (n_samples, N_THUMBNAIL_FEATURES + 2 * n_descriptors),
            "words": (n_samples, min(n_words, MAX_OUTLIER_HASH_BINS)),
            "radii": (n_samples, 2),
            "channels": (n_words,),
            "word_totals": (n_words,),
            "place_counts": (SPATIAL_COUNT_GRID_SIZE**2 if len(arrays["place_counts"]) else 0, n_words),
            "misfit_counts": (int(arrays["channels"].max()) + 1, 256),
            "usual_map": (2, ANOMALY_MAP_SIZE, ANOMALY_MAP_SIZE),
            "medians": (len(ANOMALY_COMPONENTS),),
            "steps": (len(ANOMALY_COMPONENTS),),
            "inlier_slopes": (len(ANOMALY_COMPONENTS),),
            "limit": (),
        }
        if self.outlier_detector.position_weight < 1:
            expected_shapes["expected_distances"] = (n_words,)
            expected_shapes |= dict.fromkeys(["peak_medians", "peak_scales"], (n_descriptors,))
        for key, shape in expected_shapes.items():
            if arrays[key].shape != shape:
                raise ValueError(f"reference/{key} has shape {arrays[key].shape}; expected {shape}")
        if str(arrays["basis"]) not in EMBEDDING_FEATURE_COLUMNS or not n_samples or arrays["channels"].min() < 0:
            raise ValueError("reference/basis is unknown, reference/keys is empty, or reference/channels is negative")
