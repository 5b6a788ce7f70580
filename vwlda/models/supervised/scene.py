"""The scene model: each class is a mixture of objects, and each object a mixture of parts (topics) at offsets from it.

A token in an image of class c has an object w ~ Cat(phi_c), a part p ~ Cat(pi_w), a word f ~ Cat(lambda_p) and a
position x ~ Norm(mu_w + mu_p, Sigma_w + Sigma_p).

With T_wgm = pi_wm Pr(cell g | object w, part m), the E-step in `count_table` takes B_cgm = sum_w phi_cw T_wgm and
returns D. The expected counts are then

    phi_cw sum_gm T_wgm D_cgm    by class and object,        T_wgm sum_c phi_cw D_cgm    by object, cell and part.

The first gives phi. The second gives pi, and the mean and covariance of the tokens of each (object, part) pair. A
position is the sum of a latent object term and a latent part term, whose posteriors `math.gaussian` derives. Each
Gaussian is updated to the moment-matched mixture of its posteriors over all pairs.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from vwlda import limits
from vwlda.core.corpus import Corpus
from vwlda.models.base import ModelSizes, require_distributions
from vwlda.models.counts import count_pairs
from vwlda.models.math.dirichlet import compute_posterior_mean, sample_categorical, sample_dirichlet
from vwlda.models.math.gaussian import Gaussians, LayoutEllipse
from vwlda.models.supervised.constellation import ClusterStatistics, ConstellationModel
from vwlda.models.supervised.count_table import ClassCountTable, compute_token_class_rows
from vwlda.models.supervised.em import choose_component_count
from vwlda.models.supervised.grid import MIN_PROBABILITY, to_float32_weights
from vwlda.models.supervised.initialization import (
    INIT_WEIGHT_SMOOTHING,
    compute_entropy_cost,
    merge_clusters,
    merge_spatial_clusters,
)
from vwlda.models.supervised.kernels import find_argmax_products
from vwlda.models.supervised.model import FitConfig
from vwlda.models.supervised.spatial import SpatialModel, build_layout_ellipses
from vwlda.options.fitting import FitSettings

# These set the default numbers of parts and objects.
SCENE_PARTS_PER_CLASS = 16
SCENE_OBJECTS_PER_CLASS = 4
# The parameter of the symmetric Dirichlet prior on each phi_c.
OBJECT_PSEUDOCOUNT = 1.0


@dataclass(frozen=True)
class SceneModel(SpatialModel):
    """The scene model. `part_means` are offsets from the objects, and EM centers their weighted mean at zero."""

    name: ClassVar[str] = "scene"
    has_objects: ClassVar[bool] = True
    class_weights_field: ClassVar[str] = "object_given_class"

    object_given_class: np.ndarray  # phi (C, L)
    part_given_object: np.ndarray  # pi (L, M)
    object_means: np.ndarray  # mu_w (L, 2)
    object_covariances: np.ndarray  # Sigma_w (L, 2, 2)

    STORED_KEYS: ClassVar = {
        "object_given_class": "object_given_class",
        "part_given_object": "part_given_object",
        "object_means": "object_means",
        "object_covariances": "object_covariances",
    }

    @property
    def n_objects(self) -> int:
        return len(self.part_given_object)

    @property
    def object_gaussians(self) -> Gaussians:
        return Gaussians(self.object_means, self.object_covariances)

    @property
    def object_part_gaussians(self) -> Gaussians:
        """The (L, M) position distributions of the (object, part) pairs. Only these sums are identifiable."""
        return self.object_gaussians.compute_pairwise_sums(self.part_gaussians)

    @classmethod
    def _resolve_sizes(cls, settings: FitSettings, n_classes: int) -> tuple[int, int]:
        n_parts = settings.parts or choose_component_count(n_classes, SCENE_PARTS_PER_CLASS)
        return n_parts, settings.objects or choose_component_count(n_classes, SCENE_OBJECTS_PER_CLASS)

    @classmethod
    def choose_segmentation_sizes(cls, settings: FitSettings, n_images: int, n_classes: int) -> ModelSizes | None:
        n_parts, n_objects = cls._resolve_sizes(settings, n_classes)
        is_feasible = (settings.objects or 0) <= n_parts and cls.can_use_initial_assignments(settings)
        return (n_parts, min(n_objects, n_parts)) if is_feasible else None

    @classmethod
    def can_use_initial_assignments(cls, settings: FitSettings) -> bool:
        return settings.start != "random"

    @classmethod
    def _from_assignments(cls, assignments: Corpus, config: FitConfig) -> Self:
        """Treat the tokens of each part in `assignments` as one spatial cluster."""
        assert assignments.parts is not None and assignments.objects is not None
        grid, parts = config.grid, assignments.parts

        def count_by_part(values: np.ndarray, n_values: int) -> np.ndarray:
            """Return the smoothed (M, `n_values`) contingency table of the tokens' parts and `values`."""
            return count_pairs((parts, values), (config.n_parts, n_values)) + 1e-3

        word_counts = count_by_part(assignments.words, assignments.n_words)
        class_counts = count_by_part(compute_token_class_rows(assignments, config.n_class_rows), config.n_class_rows)
        moments = grid.compute_moments(count_by_part(grid.compute_token_cells(assignments), grid.n_cells).T)
        object_counts = count_by_part(assignments.objects, config.n_objects)
        stats = ClusterStatistics(word_counts, class_counts, moments)
        return cls._from_clusters(stats, np.eye(config.n_parts), object_counts.T / object_counts.sum(1), config)

    @classmethod
    def _initialize_model(cls, table: ClassCountTable, config: FitConfig, restart_index: int) -> Self:
        """Merge spatial clusters into parts by their words, and into objects by their classes and positions."""
        stats = ConstellationModel.fit_spatial_clusters(table, config, restart_index)
        word_counts, class_counts, moments = stats
        part_membership = merge_clusters(word_counts, compute_entropy_cost, config.n_parts)
        object_membership = merge_spatial_clusters(moments, class_counts, config.n_objects, config.grid, restart_index)
        return cls._from_clusters(stats, part_membership, object_membership, config)

    @classmethod
    def _from_clusters(
        cls, stats: ClusterStatistics, part_membership: np.ndarray, object_membership: np.ndarray, config: FitConfig
    ) -> Self:
        """Return a model from the memberships of the clusters in the parts (M, n_clusters) and objects (L, n_clusters).

        A part's offset is the mean position of its clusters relative to the centroids of their objects. An object's
        position is the mean of its clusters without those offsets. Each gets half of a cluster's covariance.
        """
        cluster_sizes = stats.moments[:, 0]
        part_weights, object_weights = part_membership * cluster_sizes, object_membership * cluster_sizes
        clusters = Gaussians.from_moments(stats.moments)
        means, halves = Gaussians(clusters.means, clusters.covariances / 2).clip_eigenvalues(config.grid.min_variance)
        centroids = clusters.merge_components(object_weights).means
        parts = Gaussians(means - object_membership.T @ centroids, halves).merge_components(part_weights)
        objects = Gaussians(means - part_membership.T @ parts.means, halves).merge_components(object_weights)
        # The counts are smoothed, because EM is slow to raise a weight from near zero.
        pair_counts = object_weights @ part_membership.T
        pair_counts += INIT_WEIGHT_SMOOTHING * pair_counts.mean(1, keepdims=True)
        return cls(
            word_given_part=compute_posterior_mean(part_membership @ stats.word_counts, config.beta),
            object_given_class=compute_posterior_mean((object_membership @ stats.class_counts).T, OBJECT_PSEUDOCOUNT),
            part_given_object=compute_posterior_mean(pair_counts, config.alpha),
            object_means=objects.means,
            object_covariances=objects.covariances,
            part_means=parts.means,
            part_covariances=parts.covariances,
            grid=np.array(config.grid),
            **config.make_initial_fields(),
        )

    @cached_property
    def _cell_part_given_object(self) -> np.ndarray:
        """T, as float32 (L, n_cells, M)."""
        probabilities = self.cell_grid.compute_cell_probabilities(self.object_part_gaussians)
        probabilities *= to_float32_weights(self.part_given_object)[:, None]
        return np.maximum(probabilities, np.float32(MIN_PROBABILITY), out=probabilities)

    @cached_property
    def cell_part_given_class(self) -> np.ndarray:
        phi = to_float32_weights(self.object_given_class)
        return to_float32_weights(np.tensordot(phi, self._cell_part_given_object, 1))

    def _run_m_step(self, ratio_products: np.ndarray) -> Self:
        grid, cell_part_given_object = self.cell_grid, self._cell_part_given_object
        phi = to_float32_weights(self.object_given_class)
        object_ratios = ratio_products.reshape(len(phi), -1) @ cell_part_given_object.reshape(self.n_objects, -1).T
        cell_counts = np.tensordot(phi.T, ratio_products, 1)
        cell_counts *= cell_part_given_object
        moments = grid.compute_moments(cell_counts)
        pair_counts, observed = moments[..., 0], Gaussians.from_moments(moments)

        # The quantization noise is attributed to the part term. Each term gets half of the variance floor.
        noise_variance, min_variance = grid.quantization_variance, grid.min_variance / 2
        total = self.object_part_gaussians.add_variance(noise_variance)
        object_priors = Gaussians(self.object_means[:, None], self.object_covariances[:, None])
        object_terms = object_priors.infer_summand(total, observed)
        objects = object_terms.merge_components(pair_counts).clip_eigenvalues(min_variance)
        part_terms = self.part_gaussians.add_variance(noise_variance).infer_summand(total, observed).swap_axes()
        parts = part_terms.merge_components(pair_counts.T).add_variance(-noise_variance).clip_eigenvalues(min_variance)
        mean_offset = np.average(parts.means, axis=0, weights=pair_counts.sum(0))
        return replace(
            self,
            object_given_class=compute_posterior_mean(phi * object_ratios, OBJECT_PSEUDOCOUNT),
            part_given_object=compute_posterior_mean(pair_counts, self.alpha),
            object_means=objects.means + mean_offset,
            object_covariances=objects.covariances,
            part_means=parts.means - mean_offset,
            part_covariances=parts.covariances,
        )

    def _compute_log_prior(self) -> float:
        part_term = (self.alpha * np.log(self.part_given_object)).sum()
        return float(part_term + OBJECT_PSEUDOCOUNT * np.log(self.object_given_class).sum())

    @classmethod
    def _sample_cell_part_fields(cls, config: FitConfig, rng: np.random.Generator, std_scale: float) -> dict[str, Any]:
        objects = Gaussians.from_prior(config.n_objects, center=0.5, max_offset=0.27, std=0.04 * std_scale, rng=rng)
        parts = Gaussians.from_prior(config.n_parts, center=0, max_offset=0.1, std=0.03 * std_scale, rng=rng)
        object_prior = np.full((config.n_class_rows, config.n_objects), OBJECT_PSEUDOCOUNT)
        return {
            "object_given_class": sample_dirichlet(object_prior, rng),
            "part_given_object": sample_dirichlet(np.tile(config.alpha, (config.n_objects, 1)), rng),
            "object_means": objects.means,
            "object_covariances": objects.covariances,
            "part_means": parts.means - parts.means.mean(axis=0),
            "part_covariances": parts.covariances,
            "grid": np.array(config.grid),
        }

    def _sample_token_fields(self, token_classes: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        objects = sample_categorical(self.object_given_class, token_classes, rng)
        parts = sample_categorical(self.part_given_object, objects, rng)
        positions = self.object_gaussians.sample_points(objects, rng) + self.part_gaussians.sample_points(parts, rng)
        return {"objects": objects, "parts": parts, "positions": positions.astype(np.float32)}

    def validate_arrays(self) -> None:
        super().validate_arrays()
        n_objects = self.part_given_object.size // self.n_parts
        require_distributions("part_given_object", self.part_given_object, (n_objects, self.n_parts))
        require_distributions("object_given_class", self.object_given_class, (self.n_classes, n_objects))
        self.object_gaussians.validate_arrays("object", n_objects)
        if self.part_given_object.size * self.cell_grid.n_cells > limits.MAX_PARAMETER_ARRAY_SIZE:
            raise ValueError(f"its object-by-cell table would hold over {limits.MAX_PARAMETER_ARRAY_SIZE:,} values")

    @cached_property
    def _object_weights_by_cell_part(self) -> np.ndarray:
        """T, as float32 (n_cells * M, L)."""
        return np.ascontiguousarray(self._cell_part_given_object.reshape(self.n_objects, -1).T)

    def get_object_assignment(self) -> tuple[np.ndarray, int]:
        """Return the most probable object of each part, and the number of objects."""
        joint = (self.class_prior @ self.object_given_class)[:, None] * self.part_given_object
        return joint.argmax(axis=0).astype(np.int32), self.n_objects

    def assign_tokens(self, corpus: Corpus) -> Corpus:
        """Return `corpus` with each token's most probable part, and its most probable object given that part."""
        corpus = super().assign_tokens(corpus)
        assert corpus.parts is not None
        rows = self.cell_grid.compute_token_cells(corpus) * np.int32(self.n_parts) + corpus.parts
        weights = to_float32_weights(self.predict_class_probabilities(corpus) @ self.object_given_class)
        objects = find_argmax_products(self._object_weights_by_cell_part, rows, weights, corpus.image_indices)
        return replace(corpus, objects=objects)

    def compute_layout_ellipses(self) -> list[LayoutEllipse]:
        """Return the mean and covariance of the token positions of each object and each part, in each class."""
        pairs = self.object_part_gaussians
        objects = pairs.merge_components(self.part_given_object)
        ellipses = []
        for class_index, object_weights in enumerate(self.object_given_class):
            joint = self.part_given_object.T * object_weights + MIN_PROBABILITY
            ellipses += build_layout_ellipses(class_index, "object", object_weights, objects)
            parts = pairs.swap_axes().merge_components(joint)
            ellipses += build_layout_ellipses(class_index, "part", joint.sum(1), parts)
        return ellipses
