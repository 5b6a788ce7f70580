"""Evaluate label maps against ground-truth masks: `python -m benchmarks.maps DIRECTORY --parts 32 --objects 21`.

DIRECTORY contains images/ and masks/, with a PNG mask of the same stem for each image. A mask pixel is a class index,
or 255 if it is unlabelled. Mean IoU and purity map each part to its majority class. One-to-one accuracy maps each
object to a different class. The baselines are k-means on per-pixel features. The ablations remove terms of the fitted
model, and keep its parts.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans

import vwlda
from vwlda.features import extract_features, resolve_backbone_settings
from vwlda.io.formats.model_file import ModelFile
from vwlda.options.extraction import ExtractSettings
from vwlda.segmentation.part_colors import PartColors

UNLABELLED = 255
KMEANS_SAMPLE_SIZE = 50_000
# Maps an image to a (height, width, n_features) grid, which may have a lower resolution.
FeatureFunction = Callable[[np.ndarray], np.ndarray]


class SegmentationMetrics(NamedTuple):
    """Scores from 0 to 1, under three mappings from predicted labels to classes."""

    mean_iou: float  # each label maps to its majority class; the mean over the classes of intersection over union
    purity: float  # the pixel accuracy under the same mapping
    one_to_one: float  # the optimal one-to-one assignment
    majority_baseline: float  # all labels map to the most frequent class


def compute_segmentation_metrics(pairs: Iterable[tuple[np.ndarray, np.ndarray]]) -> SegmentationMetrics:
    """Compute the metrics of (label map, mask) `pairs`, on every second row and column."""
    counts = np.zeros((1 << 16, UNLABELLED))
    for label_map, mask in pairs:
        predicted, expected = label_map[::2, ::2], mask[::2, ::2]
        is_labelled = expected != UNLABELLED
        np.add.at(counts, (predicted[is_labelled], expected[is_labelled]), 1)
    joint = counts[counts.any(axis=1)][:, counts.any(axis=0)] / counts.sum()
    confusion = np.eye(joint.shape[1])[joint.argmax(axis=1)].T @ joint
    correct = confusion.diagonal()
    mean_iou = np.mean(correct / (confusion.sum(axis=0) + confusion.sum(axis=1) - correct))
    matched = joint[linear_sum_assignment(joint, maximize=True)]
    return SegmentationMetrics(mean_iou, correct.sum(), matched.sum(), joint.sum(axis=0).max())


def read_image(path: Path) -> np.ndarray:
    return tifffile.imread(path) if path.suffix == ".tif" else np.asarray(Image.open(path))


def load_masks(directory: Path) -> dict[Path, np.ndarray]:
    """Return the ground-truth mask of each image, by image path."""
    paths = sorted((directory / "images").iterdir())
    return {path: read_image(directory / "masks" / f"{path.stem}.png") for path in paths}


def evaluate_model(masks: dict[Path, np.ndarray], output: Path, level: str) -> SegmentationMetrics:
    """Evaluate the maps of `output`/model.npz at `level`, which is "parts" or "objects"."""
    vwlda.infer(output / "model.npz", output / "words.parquet", maps=output / "maps")
    label_maps = (read_image(next(output.glob(f"maps/{path.name}.{level}.*"))) for path in masks)
    return compute_segmentation_metrics(zip(label_maps, masks.values(), strict=True))


def remove_model_terms(model_path: Path, should_remove_colors: bool) -> None:
    """Rewrite a model so that neither its topic proportions nor its word distributions affect a map."""
    model_file = ModelFile.from_file(model_path)
    assert model_file.prototypes
    cell_model = model_file.prototypes.cell_model
    cell_model = replace(cell_model, part_colors=PartColors()) if should_remove_colors else cell_model
    prototypes = replace(model_file.prototypes, topic_weight=0, cell_model=cell_model)
    replace(model_file, prototypes=prototypes).write_file(model_path)


def evaluate_vwlda(
    masks: dict[Path, np.ndarray], output: Path, seed: int, options: argparse.Namespace
) -> dict[str, SegmentationMetrics]:
    """Run the pipeline from `output`/features with `seed`, and return the metrics of each variant."""
    vwlda.learn_codebook(output / "features", output / "codebook.npz", seed=seed)
    vwlda.words(output / "features", output / "codebook.npz", output / "words.parquet")
    fit_model = partial(vwlda.fit, output / "words.parquet", output / "model.npz", model=options.model, seed=seed)
    fit_model(objects=options.objects)
    results = {"objects": evaluate_model(masks, output, "objects")}
    fit_model(parts=options.parts)
    results["parts"] = evaluate_model(masks, output, "parts")
    for name in ("parts without topics", "parts without topics or colors") if options.ablations else ():
        remove_model_terms(output / "model.npz", should_remove_colors="colors" in name)
        results[name] = evaluate_model(masks, output, "parts")
    return results


def compute_color_features(pixels: np.ndarray) -> np.ndarray:
    """Return the pixels as float32, reduced to at most 1,200 per side."""
    scale = min(1, 1200 / max(pixels.shape))
    return cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA).astype(np.float32)


def compute_filter_features(pixels: np.ndarray) -> np.ndarray:
    """Return the square roots of smoothed color, gradient magnitude and Laplacian at four scales, in similar ranges."""
    reduced, responses = cv2.pyrDown(compute_color_features(pixels)), []
    for sigma in (1, 2, 4, 8):
        smoothed = cv2.GaussianBlur(reduced, (0, 0), sigma)
        gradient = np.hypot(cv2.Sobel(smoothed, -1, 1, 0), cv2.Sobel(smoothed, -1, 0, 1))
        responses += [smoothed, sigma * gradient, 8 * sigma**2 * np.abs(cv2.Laplacian(smoothed, -1))]
    return np.sqrt(np.dstack(responses))[::2, ::2]


def compute_token_features(settings: ExtractSettings, pixels: np.ndarray) -> np.ndarray:
    """Return the grid of DINOv2 patch tokens, smoothed and L2-normalized."""
    positions, vectors = extract_features([pixels], settings)[0]["dinov2"]
    grid = vectors.astype(np.float32).reshape(len(np.unique(positions[:, 1])), -1, vectors.shape[1])
    smoothed = gaussian_filter(grid / np.linalg.norm(grid, axis=2, keepdims=True), (1, 1, 0))
    return smoothed / np.linalg.norm(smoothed, axis=2, keepdims=True)


def evaluate_kmeans(
    masks: dict[Path, np.ndarray], compute_features: FeatureFunction, cluster_counts: list[int]
) -> list[SegmentationMetrics]:
    """Evaluate k-means on per-pixel features, for each of the `cluster_counts`."""
    grids = [compute_features(np.atleast_3d(read_image(path)).clip(0)) for path in masks]
    stride = max(1, sum(grid[..., 0].size for grid in grids) // KMEANS_SAMPLE_SIZE)
    sample = np.vstack([grid.reshape(-1, grid.shape[2])[::stride] for grid in grids])

    def segment_image(kmeans: KMeans, grid: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances = kmeans.transform(grid.reshape(-1, grid.shape[2])).reshape(*grid.shape[:2], -1)
        return cv2.resize(distances, mask.shape[::-1]).argmin(axis=2), mask

    models = (KMeans(n_clusters, n_init=2, random_state=0).fit(sample) for n_clusters in cluster_counts)
    return [
        compute_segmentation_metrics(map(partial(segment_image, kmeans), grids, masks.values())) for kmeans in models
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--parts", type=int, required=True, help="the number of parts, for mean IoU and purity")
    parser.add_argument("--objects", type=int, required=True, help="the number of objects, for one-to-one accuracy")
    parser.add_argument("--deep", action="store_true", help="use dinov2, with k-means on its tokens as the baseline")
    parser.add_argument("--model", default="lda")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds to average over")
    parser.add_argument("--ablations", action="store_true", help="also map without the topics, and without the colors")
    parser.add_argument("--labels", type=Path)
    options = parser.parse_args()
    masks, descriptors = load_masks(options.directory), ("dinov2",) if options.deep else None
    with tempfile.TemporaryDirectory() as temp_name:
        output = Path(temp_name)
        vwlda.extract(options.directory / "images", output / "features", descriptors=descriptors, labels=options.labels)
        runs = [evaluate_vwlda(masks, output, seed, options) for seed in range(options.seeds)]
    results = {name: SegmentationMetrics(*np.mean([run[name] for run in runs], axis=0)) for name in runs[0]}
    baselines: dict[str, FeatureFunction] = {"colors": compute_color_features, "filters": compute_filter_features}
    if descriptors:
        settings = resolve_backbone_settings(ExtractSettings(descriptors=descriptors))
        baselines = {"tokens": partial(compute_token_features, settings)}
    for name, compute_features in baselines.items():
        metrics = evaluate_kmeans(masks, compute_features, [options.parts, options.objects])
        results[f"k-means on {name}, as parts"], results[f"k-means on {name}, as objects"] = metrics
    for name, (mean_iou, purity, one_to_one, _) in results.items():
        scores = (
            f"one to one {one_to_one:.1%}" if "objects" in name else f"mean IoU {mean_iou:.1%}, purity {purity:.1%}"
        )
        print(f"{name:32} {scores}")
    print(f"{'majority class':32} {results['parts'].majority_baseline:.1%}")


if __name__ == "__main__":
    main()
