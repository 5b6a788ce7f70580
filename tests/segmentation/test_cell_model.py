"""The likelihood and the posterior of a cell against direct formulas, and the recovery of planted parameters."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from vwlda.segmentation.cell_model import WORD_EVIDENCE_WEIGHT, CellLikelihood, CellModel, estimate_word_log_ratios
from vwlda.segmentation.label_map import compute_posteriors
from vwlda.segmentation.part_colors import MIN_COLOR_SIGMA, PartColors
from vwlda.segmentation.superpixels import convert_to_lab

N_PARTS, N_WORDS = 3, 7


def sample_gaussians(n_channels, n_cells, rng):
    means = rng.uniform(10, 70, (N_PARTS, n_channels))
    factors = rng.normal(0, 3, (N_PARTS, n_channels, n_channels))
    parts = rng.integers(N_PARTS, size=n_cells)
    colors = means[parts] + np.einsum("nij,nj->ni", factors[parts], rng.standard_normal((n_cells, n_channels)))
    return means, factors @ factors.mT, parts, colors.astype(np.float32)


@pytest.mark.parametrize("n_channels", [3, 6])
def test_planted_gaussians_are_recovered(n_channels):
    means, covariances, parts, colors = sample_gaussians(n_channels, 60_000, np.random.default_rng(0))
    part_colors = PartColors.fit(colors, parts, N_PARTS)
    np.testing.assert_allclose(part_colors.means, means, atol=0.3)
    expected = covariances + MIN_COLOR_SIGMA**2 * np.eye(n_channels)
    np.testing.assert_allclose(part_colors.covariances, expected, rtol=0.05, atol=1.5)


def test_many_bands_are_reduced_and_still_separate_the_parts():
    _, _, parts, colors = sample_gaussians(12, 3000, np.random.default_rng(0))
    part_colors = PartColors.fit(colors, parts, N_PARTS + 1)  # The last part is empty.
    part_colors.validate_arrays(N_PARTS + 1)
    assert part_colors.means.shape == (N_PARTS + 1, 6)
    assert np.mean(part_colors.compute_log_densities(colors).argmax(axis=1) == parts) > 0.99


def test_single_cell_of_many_bands_gives_valid_gaussians():
    part_colors = PartColors.fit(np.full((1, 8), 40, np.float32), np.zeros(1, int), 2)
    np.testing.assert_allclose(part_colors.covariances, [MIN_COLOR_SIGMA**2 * np.eye(6)] * 2, atol=1e-2)


def test_word_ratios_approach_the_planted_topics():
    rng = np.random.default_rng(0)
    topics = rng.dirichlet(np.full(N_WORDS, 5), N_PARTS)
    counts = np.column_stack([rng.multinomial(200_000, topic) for topic in topics])
    np.testing.assert_allclose(estimate_word_log_ratios(counts), np.log(topics / topics.mean(axis=0)).T, atol=0.03)


@pytest.mark.parametrize("has_colors", [True, False])
def test_grid_likelihood_matches_per_cell_reference(has_colors):
    rng = np.random.default_rng(0)
    _, _, parts, colors = sample_gaussians(3, 500, rng)
    log_ratios = rng.standard_normal((N_WORDS, N_PARTS)).astype(np.float32)
    model = CellModel(PartColors.fit(colors, parts, N_PARTS), log_ratios, 0.4, np.ones(N_PARTS, np.float32))
    # Some tokens lie outside the grid, within and beyond the reach of the kernel.
    words, positions = rng.integers(N_WORDS, size=200), rng.uniform(0, 8, (200, 2))
    origin, cell_size = np.array([2.0, 3.0]), np.array([0.25, 0.35])
    guide = rng.integers(0, 256, (6, 9, 3), np.uint8)

    actual = CellLikelihood(model, 1.5, 0.7, words, positions).compute_on_grid(origin, cell_size, guide, has_colors)

    token_cells = np.floor((positions - origin) / cell_size)
    for row, column, part in np.ndindex(6, 9, N_PARTS):
        offsets = (token_cells - (column, row)) * cell_size / 0.4
        weights = np.exp(-(offsets**2).sum(axis=1) / 2) * (np.abs(offsets) <= 3).all(axis=1)
        expected = 0.7 * WORD_EVIDENCE_WEIGHT * weights @ log_ratios[words, part] / (weights.sum() + 0.5)
        if has_colors:
            gaussian = multivariate_normal(model.part_colors.means[part], model.part_colors.covariances[part])
            expected += gaussian.logpdf(1.5 * convert_to_lab(guide)[row, column]) + 1.5 * np.log(2 * np.pi)
        assert actual[row, column, part] == pytest.approx(expected, rel=1e-3, abs=1e-2)


def test_posteriors_follow_bayes_rule_and_keep_cells_without_a_prior_empty():
    priors = np.array([[[0.9, 0.1], [0, 0]]], np.float32)
    likelihoods = np.array([[[0.01, 0.27], [0.5, 0.5]]], np.float32)
    np.testing.assert_allclose(
        compute_posteriors(priors, np.log(likelihoods) - 500), [[[0.25, 0.75], [0, 0]]], atol=1e-4
    )
