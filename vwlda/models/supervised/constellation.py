"""The constellation model: the author-topic model with a Gaussian position for each part (topic).

A token in an image of class c has a part p ~ Cat(pi_c), a word f ~ Cat(lambda_p) and a position x ~ Norm(mu_p,
Sigma_p). In the notation of `supervised.model`, B_cgm = pi_cm Pr(cell g | part m). EM updates pi as in the author-topic
model. With w_gm the expected number of tokens of part m in cell g, which has center x_g and side h,

    mu_m = sum_g w_gm x_g / sum_g w_gm,    Sigma_m = sum_g w_gm (x_g - mu_m)(x_g - mu_m)' / sum_g w_gm - h^2 / 12 I.

The eigenvalues of Sigma_m are then clipped to a minimum.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from vwlda import limits
from vwlda.models.math.dirichlet import compute_posterior_mean, sample_categorical
from vwlda.models.math.gaussian import Gaussians, LayoutEllipse
from vwlda.models.supervised.author_topic import ClassMixtureModel
from vwlda.models.supervised.count_table import ClassCountTable
from vwlda.models.supervised.grid import to_float32_weights
from vwlda.models.supervised.initialization import SpatialClusters, initialize_spatial_clusters, merge_spatial_clusters
from vwlda.models.supervised.model import DEFAULT_SUPERVISED_ALPHA, DEFAULT_SUPERVISED_BETA, FitConfig
from vwlda.models.supervised.spatial import SpatialModel, build_layout_ellipses

# The limit on the number of initial spatial clusters, unless the model has more parts or objects than this.
MAX_SPATIAL_CLUSTERS = 96
SPATIAL_CLUSTERS_PER_PART = 4
# The number of EM steps before the clusters are merged.
CLUSTER_REFINEMENT_STEPS = 10


class ClusterStatistics(NamedTuple):
    """The expected sufficient statistics of spatial clusters. Merging two clusters adds their rows."""

    word_counts: np.ndarray  # (n_clusters, K)
    class_counts: np.ndarray  # (n_clusters, n_class_rows)
    moments: np.ndarray  # (n_clusters, 6), of the positions


@dataclass(frozen=True)
class ConstellationModel(ClassMixtureModel, SpatialModel):
    """A model in which all classes share the words and position of each part, and differ in their mixture weights."""

    name: ClassVar[str] = "constellation"
    parts_per_class: ClassVar[int] = 16

    @classmethod
    def _from_clusters(cls, clusters: SpatialClusters, config: FitConfig) -> Self:
        return cls(
            word_given_part=compute_posterior_mean(clusters.word_counts, config.beta),
            part_given_class=clusters.cluster_given_class,
            part_means=clusters.gaussians.means,
            part_covariances=clusters.gaussians.covariances,
            grid=np.array(config.grid),
            **config.make_initial_fields(),
        )

    @classmethod
    def fit_spatial_clusters(cls, table: ClassCountTable, config: FitConfig, restart_index: int) -> ClusterStatistics:
        """Briefly fit at least `config.n_parts` parts, and return their statistics for merging any surplus."""
        n_clusters = SPATIAL_CLUSTERS_PER_PART * max(config.n_parts * config.n_objects, config.n_class_rows)
        memory_limit = limits.MAX_PARAMETER_ARRAY_SIZE // max(table.cell_token_counts.size, len(config.beta))
        n_clusters = max(min(n_clusters, MAX_SPATIAL_CLUSTERS, memory_limit), config.n_parts, config.n_objects)
        clusters = initialize_spatial_clusters(table, n_clusters, config.settings.seed, restart_index)
        # Strong priors would smooth out the differences between the clusters before they are merged.
        alpha, beta = np.full(n_clusters, DEFAULT_SUPERVISED_ALPHA), np.minimum(config.beta, DEFAULT_SUPERVISED_BETA)
        model = cls._from_clusters(clusters, replace(config, alpha=alpha, beta=beta))
        model = model.run_em_steps(table, CLUSTER_REFINEMENT_STEPS)
        expected = table.run_e_step(model.cell_part_given_class, model.word_given_part)
        counts = model.cell_part_given_class * expected.ratio_products
        moments = config.grid.compute_moments(counts.sum(0))
        return ClusterStatistics(expected.word_counts, counts.sum(1, dtype=np.float64).T, moments)

    @classmethod
    def _initialize_model(cls, table: ClassCountTable, config: FitConfig, restart_index: int) -> Self:
        stats, grid = cls.fit_spatial_clusters(table, config, restart_index), config.grid
        membership = merge_spatial_clusters(stats.moments, stats.word_counts, config.n_parts, grid, restart_index)
        word_counts, class_counts, moments = (membership @ statistic for statistic in stats)
        part_given_class = compute_posterior_mean(class_counts.T, config.alpha)
        return cls._from_clusters(SpatialClusters(part_given_class, word_counts, grid.fit_gaussians(moments)), config)

    @cached_property
    def cell_part_given_class(self) -> np.ndarray:
        cell_given_part = self.cell_grid.compute_cell_probabilities(self.part_gaussians)
        return to_float32_weights(to_float32_weights(self.part_given_class)[:, None] * cell_given_part)

    def _run_m_step(self, ratio_products: np.ndarray) -> Self:
        cell_part_counts = (self.cell_part_given_class * ratio_products).sum(0)
        means, covariances = self.cell_grid.fit_gaussians(self.cell_grid.compute_moments(cell_part_counts))
        return replace(super()._run_m_step(ratio_products), part_means=means, part_covariances=covariances)

    @classmethod
    def _sample_cell_part_fields(cls, config: FitConfig, rng: np.random.Generator, std_scale: float) -> dict[str, Any]:
        parts = Gaussians.from_prior(config.n_parts, center=0.5, max_offset=0.3, std=0.06 * std_scale, rng=rng)
        fields = {"part_means": parts.means, "part_covariances": parts.covariances, "grid": np.array(config.grid)}
        return super()._sample_cell_part_fields(config, rng, std_scale) | fields

    def _sample_token_fields(self, token_classes: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        parts = sample_categorical(self.part_given_class, token_classes, rng)
        return {"parts": parts, "positions": self.part_gaussians.sample_points(parts, rng).astype(np.float32)}

    def compute_layout_ellipses(self) -> list[LayoutEllipse]:
        ellipses = []
        for class_index, weights in enumerate(self.part_given_class):
            ellipses += build_layout_ellipses(class_index, "part", weights, self.part_gaussians)
        return ellipses
