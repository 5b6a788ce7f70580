"""The screening of failed images from the training sample."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.analysis.support import SAMPLE_IMAGES_DIRECTORY, make_thumbnails
from vwlda.analysis.quality_features import compute_thumbnail_features, find_gross_outliers


@pytest.mark.parametrize(("n_blurred", "is_outlier"), [(6, True), (24, False)])
def test_blurred_images_are_gross_outliers_unless_they_are_common(n_blurred, is_outlier):
    images = [Image.open(path) for path in sorted(SAMPLE_IMAGES_DIRECTORY.glob("*/*.jpg"))[::2]]
    indices = np.linspace(0, len(images) - 1, n_blurred).astype(int).tolist()
    for index in indices:
        images[index] = images[index].filter(ImageFilter.GaussianBlur(10))
    mask = find_gross_outliers(compute_thumbnail_features(np.array(make_thumbnails(images))))
    assert np.flatnonzero(mask).tolist() == (indices if is_outlier else [])
