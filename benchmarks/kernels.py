"""Benchmarks of single stages against their fastest peers, on the same input and with the same number of threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import cv2
import faiss
import numkong
import numpy as np
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC
from superkmeans import SuperKMeans

import vwlda
from benchmarks import chains
from benchmarks.chains import CELL_SIZES, KMEANS_SAMPLE_SIZE, N_WORDS, list_images, read_gray, sample_rows
from benchmarks.timing import Comparison, Measurement, measure_call
from vwlda.core.corpus import Corpus, compute_offsets
from vwlda.core.parallel import open_thread_pool, split_range
from vwlda.encoding.integer_pca import IntegerPCA
from vwlda.encoding.kmeans import SAMPLE_FRACTION_SCHEDULE, fit_kmeans
from vwlda.encoding.quantizer import VectorQuantizer
from vwlda.features.dense_sift import compute_sift_grid


def _compute_vwlda_sift(gray: np.ndarray) -> list[np.ndarray]:
    return [compute_sift_grid(gray, 4 * cell_size, 8).vectors.reshape(-1, 128) for cell_size in CELL_SIZES]


@cache
def _extract_descriptors(directory: Path, split: str) -> list[np.ndarray]:
    return [np.concatenate(_compute_vwlda_sift(read_gray(path))) for path in list_images(directory, split)[0]]


def _compute_words(train: list[np.ndarray], images: list[np.ndarray], n_jobs: int, seed: int = 0) -> list[np.ndarray]:
    """Fit a codebook to the `train` descriptors, and return the words of each entry of `images`."""
    rng = np.random.default_rng(seed)
    sample = rng.permutation(sample_rows(train, KMEANS_SAMPLE_SIZE))
    with open_thread_pool(n_jobs) as executor:
        quantizer = VectorQuantizer(fit_kmeans(sample, N_WORDS, rng, executor), IntegerPCA.fit(sample))
        return [words for words, _ in executor.map_tasks(quantizer, images)]


def build_sift_corpora(directory: Path, n_jobs: int) -> tuple[Corpus, Corpus]:
    """Return the training and test corpora of dense SIFT at two scales, quantized with one codebook."""
    train, test = _extract_descriptors(directory, "train"), _extract_descriptors(directory, "test")
    words = _compute_words(train, train + test, n_jobs)
    corpus = Corpus(N_WORDS, compute_offsets(list(map(len, words))), np.concatenate(words))
    return corpus.select_images(np.arange(len(train))), corpus.select_images(np.arange(len(train), len(corpus)))


def compare_dense_sift(directory: Path, n_jobs: int) -> Iterator[Comparison]:
    """Compare with VLFeat. Quality is the cross-validated accuracy of an SVM on word counts, for three codebooks."""
    paths, labels = list_images(directory, "train")

    def evaluate_descriptors(descriptors: list[np.ndarray]) -> str:
        accuracies = []
        for seed in range(3):
            words_by_image = _compute_words(descriptors, descriptors, n_jobs, seed)
            features = np.sqrt([np.bincount(words, minlength=N_WORDS) / len(words) for words in words_by_image])
            gram = rbf_kernel(features, gamma=1 / (N_WORDS * features.var()))
            accuracies.append(cross_val_score(SVC(C=10, kernel="precomputed"), gram, labels, cv=10))
        return f"{np.mean(accuracies):.1%}"

    images = [read_gray(path) for path in paths[:: max(1, len(paths) // 300)]]
    with open_thread_pool(1):
        # Only the lengths are retained, so that the descriptors are freed immediately.
        peer_seconds, _ = measure_call(
            lambda: [len(chains.compute_vlfeat_sift(gray, size)) for gray in images for size in CELL_SIZES], 3
        )
        seconds, _ = measure_call(lambda: [len(_compute_vwlda_sift(gray)) for gray in images], 3)
    peer_descriptors = [chains.extract_root_sift(path)[1] for path in paths]
    peer = Measurement(peer_seconds / len(images), evaluate_descriptors(peer_descriptors))
    result = Measurement(seconds / len(images), evaluate_descriptors(_extract_descriptors(directory, "train")))
    yield Comparison("Dense SIFT, an image, one thread", "VLFeat flat window", peer, result)


def _search_with_faiss(centroids: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the exact squared distance from each float32 vector to its nearest centroid."""
    index = faiss.IndexFlatL2(centroids.shape[1])
    index.add(np.asarray(centroids, np.float32))
    return index.search(vectors, 1)[0]


def compare_kmeans(directory: Path, n_jobs: int) -> Iterator[Comparison]:
    """Compare with faiss and SuperKMeans. Quality is the mean squared quantization error of test descriptors."""
    sample = sample_rows(_extract_descriptors(directory, "train"), KMEANS_SAMPLE_SIZE)
    float_sample = sample.astype(np.float32)
    held_out = sample_rows(_extract_descriptors(directory, "test"), 200_000).astype(np.float32)
    faiss.omp_set_num_threads(n_jobs)

    def fit_faiss() -> np.ndarray:
        model = faiss.Kmeans(128, N_WORDS, seed=0)
        model.train(float_sample)
        return model.centroids

    def fit_superkmeans() -> np.ndarray:
        return SuperKMeans(n_clusters=N_WORDS, dimensionality=128, n_threads=n_jobs).train(float_sample)

    def fit_vwlda(schedule: tuple[float, ...] = SAMPLE_FRACTION_SCHEDULE) -> np.ndarray:
        with open_thread_pool(n_jobs) as executor:
            return fit_kmeans(sample, N_WORDS, np.random.default_rng(0), executor, schedule=schedule)

    def measure_fit(fit_centroids: Callable[[], np.ndarray], n_repeats: int = 3) -> Measurement:
        seconds, centroids = measure_call(fit_centroids, n_repeats)
        return Measurement(seconds, _search_with_faiss(centroids, held_out).mean())

    yield Comparison("k-means, K = 1,024", "faiss", measure_fit(fit_faiss, 1), measure_fit(fit_vwlda))
    fit_truncated = partial(fit_vwlda, SAMPLE_FRACTION_SCHEDULE[:7])
    yield Comparison("k-means, stopped early", "SuperKMeans", measure_fit(fit_superkmeans), measure_fit(fit_truncated))


def _search_with_numkong(centroids: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the index of each vector's nearest centroid, from all uint8 dot products."""
    packed = numkong.dots_pack(centroids, dtype="uint8")
    half_squared_norms = (centroids.astype(np.int32) ** 2).sum(axis=1) // 2
    products = (numkong.dots_packed(vectors[rows], packed) for rows in split_range(len(vectors), 256))
    return np.concatenate([(half_squared_norms - np.asarray(block).view(np.int32)).argmin(1) for block in products])


def compare_quantizers(directory: Path, n_jobs: int) -> Iterator[Comparison]:
    """Compare nearest-centroid search with faiss and numkong. Quality is the mean squared quantization error."""
    sample = sample_rows(_extract_descriptors(directory, "train"), 2 * KMEANS_SAMPLE_SIZE)
    pca = IntegerPCA.fit(sample)
    for n_words, n_queries in ((1024, 200_000), (16_384, 30_000)):
        with open_thread_pool(n_jobs) as executor:
            centroids = fit_kmeans(sample, min(n_words, len(sample) // 8), np.random.default_rng(0), executor)
        queries = sample_rows(_extract_descriptors(directory, "test"), n_queries)
        task = f"Nearest of {len(centroids):,} words, {len(queries):,} descriptors, one thread"
        with open_thread_pool(1):
            faiss.omp_set_num_threads(1)
            seconds, (_, distances) = measure_call(partial(VectorQuantizer(centroids, pca), queries), 3)
            result = Measurement(seconds, distances.mean())
            seconds, distances = measure_call(partial(_search_with_faiss, centroids, queries.astype(np.float32)), 2)
            yield Comparison(task, "faiss flat index", Measurement(seconds, distances.mean()), result)
            seconds, words = measure_call(partial(_search_with_numkong, centroids, queries), 2)
            distances = ((queries - centroids[words].astype(int)) ** 2).sum(axis=1)
            yield Comparison(task, "numkong uint8", Measurement(seconds, distances.mean()), result)


def compare_photo_extraction(directory: Path, n_jobs: int, temp_directory: Path) -> Iterator[Comparison]:
    """Compare `extract` on 12-megapixel JPEGs with only decoding and resizing them in OpenCV.

    Each JPEG is a mosaic of randomly tinted training images, so that it has detail and color throughout.
    """
    photos = temp_directory / "photos"
    photos.mkdir()
    paths, rng = list_images(directory, "train")[0], np.random.default_rng(0)
    for index in range(64):
        tile_paths = [paths[i] for i in rng.choice(len(paths), 48)]
        tiles = [cv2.resize(cv2.imread(str(path)), (500, 500)) * rng.uniform(0.7, 1, 3) for path in tile_paths]
        mosaic = np.array(tiles, np.uint8).reshape(6, 8, 500, 500, 3).swapaxes(1, 2).reshape(3000, 4000, 3)
        cv2.imwrite(str(photos / f"{index}.jpg"), mosaic, [cv2.IMWRITE_JPEG_QUALITY, 92])

    def read_resized(path: Path) -> np.ndarray:
        return cv2.resize(cv2.imread(str(path)), (384, 288), interpolation=cv2.INTER_AREA)

    with ThreadPoolExecutor(n_jobs) as pool:
        peer_seconds, _ = measure_call(lambda: list(pool.map(read_resized, photos.iterdir())), 2)
    outputs = (temp_directory / f"photo-features-{repeat}" for repeat in range(2))
    seconds, _ = measure_call(lambda: vwlda.extract(photos, next(outputs), jobs=n_jobs), 2)
    task = "All of `extract`, 64 JPEGs of 12 megapixels"
    yield Comparison(task, "OpenCV imread and resize", Measurement(peer_seconds), Measurement(seconds))
