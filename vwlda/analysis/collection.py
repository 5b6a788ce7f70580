"""A table of images with their embeddings: the interface of the commands to retrieval, clustering and layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vwlda.analysis.clusters import ImageClusters, cluster_images
from vwlda.analysis.embedding import quantize_rows_to_int8
from vwlda.analysis.layout import compute_umap_layout
from vwlda.analysis.neighbors import Neighbors, build_knn_graph
from vwlda.analysis.similarity import DiffusedSimilarity
from vwlda.core.batch import ImageTable, average_by_image
from vwlda.core.linalg import normalize_rows
from vwlda.core.session import get_executor
from vwlda.errors import SettingError, VwldaError
from vwlda.options.common import DEFAULT_SEED

NO_INDEX = -1


@dataclass(frozen=True)
class EmbeddedCollection:
    """Images and their embeddings. Results have one row per image, with NO_INDEX or NaN for one without words."""

    rows: ImageTable
    embeddings: np.ndarray  # int8 (n_images, IMAGE_EMBEDDING_DIM); zeros for an image without words

    @cached_property
    def nonempty_indices(self) -> np.ndarray:
        """The indices of the images that have words, which are the images in `similarity`."""
        return np.flatnonzero(self.embeddings.any(axis=1))

    @cached_property
    def similarity(self) -> DiffusedSimilarity:
        if not len(self.nonempty_indices):
            raise VwldaError("No image has any words, so none can be compared. Check that the images are not blank.")
        return DiffusedSimilarity.from_embeddings(self.embeddings[self.nonempty_indices], get_executor())

    def find_neighbors(self, n_neighbors: int) -> Neighbors:
        """Return the `n_neighbors` most similar other images for each image."""
        indices, scores = build_knn_graph(self.similarity.similarity_vectors, n_neighbors, get_executor())
        return Neighbors(self._expand_rows(self.nonempty_indices[indices], NO_INDEX), self._expand_rows(scores, np.nan))

    def find_clusters(self, n_clusters: int | None = None, seed: int = DEFAULT_SEED) -> ImageClusters:
        """Cluster the images. Without `n_clusters`, the number is selected by silhouette."""
        if n_clusters and n_clusters > (limit := len(self.similarity.unit_embeddings)):
            raise SettingError(f"--groups is {n_clusters:,}, but only {limit:,} images differ. Use at most {limit:,}.")
        clusters = cluster_images(self.similarity, n_clusters, seed, get_executor())
        return ImageClusters(*(self._expand_rows(values, NO_INDEX) for values in clusters))

    def compute_layout(self) -> np.ndarray:
        """Return (n_images, 2) coordinates in the unit square, at which similar images are close together."""
        return self._expand_rows(compute_umap_layout(self.similarity), np.nan)

    def _expand_rows(self, values: np.ndarray, fill_value: float) -> np.ndarray:
        """Expand `values` from the images that have words to all images."""
        expanded = np.full((len(self.rows), *values.shape[1:]), fill_value, values.dtype)
        expanded[self.nonempty_indices] = values
        return expanded


class EmbeddedBatch(NamedTuple):
    """The embeddings of one batch, in which each window of a large raster is still a separate row."""

    rows: ImageTable
    token_counts: np.ndarray
    embeddings: np.ndarray


def merge_embedded_batches(batches: Sequence[EmbeddedBatch]) -> EmbeddedCollection:
    """Concatenate `batches`, and average the embeddings of each image's windows, weighted by token count."""
    image_table = ImageTable.from_chunks([batch.rows for batch in batches])
    embeddings = np.concatenate([batch.embeddings for batch in batches])
    if image_table.is_window.any():
        token_counts = np.concatenate([batch.token_counts for batch in batches])
        means = average_by_image(image_table, normalize_rows(embeddings.astype(np.float32)), token_counts)
        embeddings = quantize_rows_to_int8(means)
    return EmbeddedCollection(image_table.aggregate_by_image(), embeddings)
