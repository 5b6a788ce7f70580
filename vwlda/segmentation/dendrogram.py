"""Agglomerative clustering of parts. A cut through the dendrogram gives the objects.

The linkage is size-weighted average linkage on the similarity exp(LINKAGE_INVERSE_TEMPERATURE (cosine - 1)) of two
parts. The exponential lets the closest pairs dominate, so an object whose appearance changes gradually, such as grass
in sun and shade, stays one cluster. There are two corrections:

- The similarity of two clusters is multiplied by (1 / size + 1 / size')^LINKAGE_SIZE_EXPONENT, so that small clusters
  merge first. Otherwise the last clusters would be outliers, beside one cluster that holds everything else.
- The cosine of two parts is reduced by BOUNDARY_CONTRAST_WEIGHT times the color contrast along their common boundary,
  which keeps distinct objects apart (see `part_similarity`).
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from vwlda.core.clustering import iter_agglomerative_merges
from vwlda.core.serialization import Storable

LINKAGE_INVERSE_TEMPERATURE = 11.0
LINKAGE_SIZE_EXPONENT = 0.5
BOUNDARY_CONTRAST_WEIGHT = 0.25
# The default cut undoes one merge for each that is below this cosine, within these bounds on the number of objects.
MIN_MERGE_COSINE = 0.45
MIN_DEFAULT_OBJECTS, MAX_DEFAULT_OBJECTS = 3, 20


@dataclass(frozen=True)
class Dendrogram(Storable):
    """The merge sequence of a model's parts, with one cut through it."""

    merges: np.ndarray  # (n_parts - 1, 2), in order: the cluster of the second part joins the cluster of the first
    part_sizes: np.ndarray  # (n_parts,): each part's fraction of the training images
    part_to_object: np.ndarray  # (n_parts,): each part's object at the cut
    n_objects: int

    STORED_KEYS: ClassVar = {
        "merges": "joins",
        "part_sizes": "sizes",
        "part_to_object": "objects",
        "n_objects": "n_objects",
    }

    @classmethod
    def from_similarities(
        cls, similarities: np.ndarray, sizes: np.ndarray, n_objects: int | None = None, contrast: np.ndarray | float = 0
    ) -> Self:
        """Cluster parts by their (n_parts, n_parts) cosine `similarities` and their boundary `contrast`, if known."""
        merges, cosines = compute_linkage(similarities - BOUNDARY_CONTRAST_WEIGHT * contrast, sizes)
        default_count = np.clip(1 + (cosines < MIN_MERGE_COSINE).sum(), MIN_DEFAULT_OBJECTS, MAX_DEFAULT_OBJECTS)
        n_objects = min(n_objects or int(default_count), len(sizes))
        return cls(merges, sizes, cut_dendrogram(merges, sizes, n_objects), n_objects)

    @classmethod
    def from_object_assignment(
        cls, part_to_object: np.ndarray, n_objects: int, embeddings: np.ndarray, sizes: np.ndarray
    ) -> Self:
        """Build a dendrogram that has a model's own objects as a cut. An object may have no part."""
        # The penalty exceeds the range of a cosine, so merges within objects come first.
        merges, _ = compute_linkage(embeddings @ embeddings.T - 4 * (part_to_object[:, None] != part_to_object), sizes)
        return cls(merges, sizes, part_to_object, n_objects)

    def with_object_count(self, n_objects: int | None) -> Self:
        """Return the dendrogram cut into `n_objects` objects, at most the number of parts. None keeps the cut."""
        if n_objects is None or n_objects == self.n_objects:
            return self
        part_to_object = cut_dendrogram(self.merges, self.part_sizes, n_objects)
        return replace(self, part_to_object=part_to_object, n_objects=n_objects)

    def validate_arrays(self, n_parts: int) -> None:
        """Raise ValueError unless the shapes and indices are valid for `n_parts` parts."""
        shapes = self.merges.shape, self.part_sizes.shape, self.part_to_object.shape
        if shapes != ((n_parts - 1, 2), (n_parts,), (n_parts,)) or not all(
            indices.dtype.kind == "i" and ((indices >= 0) & (indices < bound)).all()
            for indices, bound in ((self.merges, n_parts), (self.part_to_object, self.n_objects))
        ):
            raise ValueError(f"tree/* is not a dendrogram of {n_parts} parts and {self.n_objects} objects")


def compute_linkage(
    cosines: np.ndarray,
    sizes: np.ndarray,
    inverse_temperature: float = LINKAGE_INVERSE_TEMPERATURE,
    size_exponent: float = LINKAGE_SIZE_EXPONENT,
) -> tuple[np.ndarray, np.ndarray]:
    """Cluster n items, given their (n, n) `cosines` and (n,) `sizes`, by the linkage in the module docstring.

    Return the int32 (n - 1, 2) merges, and the similarity at each merge converted back to a cosine.
    """
    similarities = np.exp(inverse_temperature * (cosines.astype(np.float64) - 1))
    weights = sizes / sizes.sum() + 1e-9
    indices, merge_similarities = np.arange(len(sizes)), []

    def compute_costs(first: np.ndarray | int, second: np.ndarray) -> np.ndarray:
        return -similarities[first, second] * (1 / weights[first] + 1 / weights[second]) ** size_exponent

    def merge_pair(target: int, source: int, other_clusters: np.ndarray) -> np.ndarray:
        merge_similarities.append(similarities[target, source])
        pair = [target, source]
        weighted_sum = (weights[pair, None] * similarities[pair]).sum(axis=0)
        similarities[target] = similarities[:, target] = weighted_sum / weights[pair].sum()
        weights[target] += weights[source]
        return compute_costs(target, other_clusters)

    merges = list(iter_agglomerative_merges(compute_costs(indices[:, None], indices), merge_pair))
    return np.array(merges, np.int32).reshape(-1, 2), 1 + np.log(merge_similarities) / inverse_temperature


def cut_dendrogram(merges: np.ndarray, sizes: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return each item's int32 cluster index when `n_clusters` remain. Indices are in order of decreasing size."""
    clusters = np.arange(len(sizes))
    for target, source in merges[: len(sizes) - n_clusters]:
        clusters[clusters == clusters[source]] = clusters[target]
    clusters = np.unique(clusters, return_inverse=True)[1]
    size_ranks = np.argsort(np.argsort(-np.bincount(clusters, sizes), kind="stable"))
    return size_ranks.astype(np.int32)[clusters]
