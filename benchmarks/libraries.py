"""What each command would lose by calling a library in place of vwlda's own implementation of an algorithm.

    python -m benchmarks.libraries RUN_DIRECTORY

RUN_DIRECTORY is the output of `vwlda run` on labelled images. A library's cost is its import time, given what the
commands import anyway, plus the difference in running time on inputs of the sizes that occur in the command. Both
implementations run on one thread.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import cv2
import numpy as np
import pyarrow.parquet as pq
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix, silhouette_score
from sklearn.neighbors import NearestNeighbors
from sklearn.utils.extmath import randomized_svd

from benchmarks.timing import VWLDA, measure_call, measure_command
from vwlda.analysis import duplicates
from vwlda.analysis.alignment import ALIGNMENT_PYRAMID_LEVELS, compare_thumbnails
from vwlda.analysis.clusters import compute_silhouette_score
from vwlda.analysis.neighbors import build_knn_graph
from vwlda.classifier.metrics import compute_classification_metrics
from vwlda.core.clustering import initialize_kmeans_plusplus, run_kmeans
from vwlda.core.corpus import THUMBNAIL_SIDE
from vwlda.core.linalg import normalize_rows
from vwlda.core.parallel import open_thread_pool
from vwlda.core.pca import compute_pca, compute_randomized_pca

N_REPEATS = 3
_IMPORT_SCRIPT = """
import gc, time
gc.set_threshold(200_000)  # As the command line does.
import cv2, numba, pyarrow.parquet, scipy.linalg, scipy.sparse, scipy.special
start = time.perf_counter()
import {}
print(time.perf_counter() - start)
"""


class Alternative(NamedTuple):
    """An algorithm, the command that would pay most for the library, and a call of each implementation."""

    algorithm: str
    command: str
    module: str
    call_library: Callable[[], object]
    call_vwlda: Callable[[], object]


def record_aligned_pairs(word_table: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the batches of thumbnail pairs that near-duplicate detection aligns for `word_table`."""
    column = pq.read_table(word_table, columns=["miniature"])["miniature"].to_pylist()
    thumbnails = [np.frombuffer(data, np.uint8).reshape(THUMBNAIL_SIDE, THUMBNAIL_SIDE, -1) for data in column]
    with patch.object(duplicates, "compare_thumbnails", wraps=compare_thumbnails) as spy:
        duplicates.find_near_duplicates(thumbnails)
    return [call.args[:2] for call in spy.call_args_list]


def align_by_ecc(batches: list[tuple[np.ndarray, np.ndarray]]) -> None:
    """Align every pair with OpenCV, on the same pyramid, and stop at a level where the correlation is too low."""
    for pair in (pair for batch in batches for pair in zip(*batch, strict=True)):
        warp = np.eye(2, 3, dtype=np.float32)
        with suppress(cv2.error):  # ECC raises if it diverges.
            for side, n_steps, max_distance in ALIGNMENT_PYRAMID_LEVELS:
                first, second = (cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA) for image in pair)
                criteria = cv2.TERM_CRITERIA_COUNT, n_steps, 0
                correlation, warp = cv2.findTransformECC(first, second, warp, cv2.MOTION_AFFINE, criteria)
                warp[:, 2] *= 2
                if 1 - correlation >= max_distance:
                    break


def iter_alternatives(word_table: Path) -> Iterator[Alternative]:
    """Yield the alternatives. Except for alignment, their running time hardly depends on the data, which is random."""
    rng, n_images = np.random.default_rng(0), pq.read_metadata(word_table).num_rows
    histograms = rng.standard_normal((5000, 1280), np.float32)
    superpixels = normalize_rows(rng.standard_normal((30_000, 120), np.float32))
    embeddings = normalize_rows(rng.standard_normal((n_images, 96), np.float32))
    labels, predicted = rng.integers(15, size=(2, n_images))
    batches = record_aligned_pairs(word_table)
    yield Alternative(
        "Randomized PCA",
        "fit",
        "sklearn.utils.extmath",
        partial(randomized_svd, histograms, 64, n_oversamples=16, n_iter=2),
        partial(compute_randomized_pca, histograms, 64, rng),
    )
    yield Alternative(
        "k-means and k-means++",
        "fit",
        "sklearn.cluster",
        partial(KMeans(128, max_iter=10, tol=0).fit, superpixels),
        lambda: run_kmeans(superpixels, initialize_kmeans_plusplus(superpixels, 128, rng), 10),
    )
    yield Alternative(
        "Exact PCA",
        "group",
        "sklearn.decomposition",
        partial(PCA(64).fit, embeddings),
        lambda: compute_pca(embeddings.T @ embeddings, 64),
    )
    yield Alternative(
        "Nearest neighbors",
        "group",
        "sklearn.neighbors",
        lambda: NearestNeighbors(n_neighbors=15).fit(embeddings).kneighbors(),
        partial(build_knn_graph, embeddings, 15),
    )
    yield Alternative(
        "Silhouette score",
        "group",
        "sklearn.metrics",
        partial(silhouette_score, embeddings[:1200], labels[:1200], metric="cosine"),
        partial(compute_silhouette_score, embeddings[:1200], labels[:1200]),
    )
    yield Alternative(
        "Classification metrics",
        "classify",
        "sklearn.metrics",
        partial(confusion_matrix, labels, predicted),
        partial(compute_classification_metrics, labels, predicted, np.ones(n_images), range(15)),
    )
    yield Alternative(
        "Affine alignment",
        "check",
        "cv2",
        partial(align_by_ecc, batches),
        lambda: [compare_thumbnails(*batch) for batch in batches],
    )


def measure_commands(run_directory: Path) -> dict[str, float]:
    """Return the minimum wall time of each command, in seconds."""
    model, words = run_directory / "model.npz", run_directory / "words.parquet"
    with TemporaryDirectory() as directory:
        commands = {name: [name, model, words] for name in ("group", "classify", "check")}
        commands["fit"] = ["fit", words, "-o", Path(directory, "model.npz")]
        return {
            name: min(measure_command(*VWLDA, *arguments).seconds for _ in range(N_REPEATS))
            for name, arguments in commands.items()
        }


def measure_import(module: str) -> float:
    command = sys.executable, "-c", _IMPORT_SCRIPT.format(module)
    return min(float(measure_command(*command).output) for _ in range(N_REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_directory", type=Path)
    arguments = parser.parse_args()
    command_seconds = measure_commands(arguments.run_directory)
    print("| Algorithm | Library | Import | Library's call | vwlda's call | Command | Added time |")
    print("| --- " * 7 + "|")
    with open_thread_pool(1):
        for algorithm, command, module, *calls in iter_alternatives(arguments.run_directory / "words.parquet"):
            seconds = [measure_import(module), *(measure_call(call, N_REPEATS)[0] for call in calls)]
            added_fraction = (seconds[0] + seconds[1] - seconds[2]) / command_seconds[command]
            cells = [algorithm, f"`{module}`", *(f"{value * 1000:,.0f} ms" for value in seconds)]
            cells += [f"`{command}`, {command_seconds[command]:.1f} s", f"{added_fraction:.0%}"]
            print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
