"""The statistics of a collection on planted data, and the embedding parameters that follow from them."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from vwlda.segmentation.feature_config import (
    CollectionStatistics,
    SuperpixelFeatureConfig,
    compute_correlation_length,
    compute_explained_variance,
)


@pytest.mark.parametrize("sigma", [1, 2, 3])
def test_correlation_length_of_smoothed_noise_is_twice_the_sigma(sigma):
    rng = np.random.default_rng(0)
    values = gaussian_filter(rng.standard_normal((12, 64, 64, 2)), (0, sigma, sigma, 0), mode="wrap")
    values += 5 * rng.standard_normal((12, 1, 1, 2))  # Differences between images do not count,
    is_valid = np.ones((12, 64, 64), bool)
    values[:, :8], is_valid[:, :8] = 100, False  # and nor does nodata.
    assert compute_correlation_length(values, is_valid) == pytest.approx(2 * sigma, rel=0.1)


@pytest.mark.parametrize("expected", [0, 0.3, 0.8])
def test_explained_variance_is_unbiased_with_few_values_per_group(expected):
    rng = np.random.default_rng(0)
    groups = rng.integers(2000, size=6000)
    signal, noise = rng.standard_normal((2000, 4))[groups], rng.standard_normal((6000, 4))
    values = expected**0.5 * signal + (1 - expected) ** 0.5 * noise
    assert compute_explained_variance(values, groups, 2000) == pytest.approx(expected, abs=0.03)


def derive_config(correlation_length, color_reliability, has_windows=False):
    statistics = CollectionStatistics(correlation_length, color_reliability)
    return SuperpixelFeatureConfig.from_statistics(statistics, has_deep_words=False, has_windows=has_windows)


def test_small_objects_shrink_the_context_and_reliable_colors_confine_it():
    photos, tissue, cells = derive_config(2.5, 0.15), derive_config(0.6, 0.15), derive_config(2.5, 0.45)
    assert tissue.word_sigma_spatial == pytest.approx(photos.word_sigma_spatial / 4)
    assert tissue.mean_embedding_fraction > photos.mean_embedding_fraction == 0
    assert cells.word_sigma_color < derive_config(2.5, 0.23).word_sigma_color < photos.word_sigma_color


def test_means_of_a_window_have_no_weight():
    config = derive_config(0.6, 0.15, has_windows=True)
    assert config.mean_color_fraction == config.mean_embedding_fraction == 0
