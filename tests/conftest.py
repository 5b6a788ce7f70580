"""Fixtures and sample data that all test packages share."""

import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import vwlda

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SAMPLES = Path(__file__).parent.parent / "sample_images"


def copy_scenes(directory, per_class, classes=("coast", "forest", "street")):
    """Copy the first `per_class` sample images of each of `classes` to `directory`/CLASS, and return `directory`."""
    for class_name in classes:
        (directory / class_name).mkdir(parents=True)
        for image_path in sorted((SAMPLES / class_name).glob("*.jpg"))[:per_class]:
            shutil.copy(image_path, directory / class_name)
    return directory


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A directory of 45 images in three class subdirectories. Tests must not modify it."""
    return copy_scenes(tmp_path_factory.mktemp("scenes") / "scenes", 15)


@pytest.fixture(scope="session")
def finished_run(scenes, tmp_path_factory):
    """The output directory of `run` on `scenes`, with 200 words and 8 parts. Tests must not modify it."""
    output_directory = tmp_path_factory.mktemp("run") / "out"
    vwlda.run(scenes, output_directory, words=200, parts=8)
    return output_directory
