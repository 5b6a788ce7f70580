"""Synthetic inputs for the tests of `vwlda.analysis`."""

import io
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

SAMPLE_IMAGES_DIRECTORY = Path(__file__).parents[2] / "sample_images"


def compress_as_jpeg(image, quality):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def crop_image(image, left, top, scale=0.9):
    """Crop `image` to `scale` times its size. `left` and `top` are fractions of its width and height."""
    width, height = image.size
    return image.crop((left * width, top * height, (left + scale) * width, (top + scale) * height))


NEAR_DUPLICATE_TRANSFORMS = {
    "recompressed": lambda image: compress_as_jpeg(image, 25),
    "halved": lambda image: image.reduce(2),
    "cropped": lambda image: crop_image(image, 0.05, 0.05),
    "cropped at a corner": lambda image: crop_image(image, 0.1, 0),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "rotated by 90 degrees": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "rotated by 180 degrees": lambda image: image.transpose(Image.Transpose.ROTATE_180),
    "transposed": lambda image: image.transpose(Image.Transpose.TRANSPOSE),
    "transposed on the antidiagonal": lambda image: image.transpose(Image.Transpose.TRANSVERSE),
    "letterboxed": lambda image: compress_as_jpeg(ImageOps.expand(image, (0, 35), "black"), 80),
    "framed": lambda image: ImageOps.expand(image, 22, "white"),
    "padded and rotated": lambda image: ImageOps.expand(image, (0, 0, 70, 0), "gray").rotate(270, expand=True),
    "grayscale": lambda image: image.convert("L"),
}


def make_thumbnails(images):
    return [np.atleast_3d(cv2.resize(np.asarray(image), (64, 64), interpolation=cv2.INTER_AREA)) for image in images]


def make_clustered_embeddings(n_samples, n_clusters, n_dimensions=32, noise_std=0.6):
    """Return float32 unit vectors scattered around random centers, and the cluster index of each."""
    rng = np.random.default_rng(0)
    labels = np.arange(n_samples) % n_clusters
    centers = rng.normal(size=(n_clusters, n_dimensions))
    vectors = centers[labels] + noise_std * rng.normal(size=(n_samples, n_dimensions))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), labels


def is_same_partition(first_labels, second_labels):
    """Return whether two label arrays are equal up to a renaming of the labels."""
    return np.array_equal(np.equal.outer(first_labels, first_labels), np.equal.outer(second_labels, second_labels))
