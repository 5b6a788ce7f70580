"""Classification pipelines built from other libraries: `python -m benchmarks.chains CHAIN DIRECTORY JOBS`.

CHAIN is `fastest` or `fisher`. Each prints its mean per-class accuracy, and imports only the libraries that it needs.
Both use dense SIFT from VLFeat's shared library (Debian: libvlfeat1), with 16- and 32-pixel patches at a stride of 8.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from sklearn.metrics import balanced_accuracy_score
from sklearn.svm import SVC

N_WORDS, N_PARTS, KMEANS_SAMPLE_SIZE = 1024, 64, 256_000
# The SIFT cell sizes, in pixels. A patch is four cells wide.
CELL_SIZES = (4, 8)


class _DsiftFilter(ctypes.Structure):
    """The leading fields of VlDsiftFilter in vl/dsift.h."""

    _fields_ = (
        ("sizes_and_bounds", ctypes.c_int * 13),
        ("use_flat_window", ctypes.c_int),
        ("window_size", ctypes.c_double),
        ("n_keypoints", ctypes.c_int),
        ("descriptor_length", ctypes.c_int),
        ("keypoints", ctypes.POINTER(ctypes.c_double)),
        ("descriptors", ctypes.POINTER(ctypes.c_float)),
    )


@cache
def load_vlfeat() -> ctypes.CDLL:
    library = ctypes.CDLL("libvl.so.1")
    library.vl_dsift_new_basic.restype = ctypes.POINTER(_DsiftFilter)
    return library


def list_images(directory: Path, split: str) -> tuple[list[Path], np.ndarray]:
    """Return the sorted paths under `directory`/`split`/CLASS/, and the class name of each."""
    paths = sorted((directory / split).glob("*/*"))
    return paths, np.array([path.parent.name for path in paths])


def read_gray(path: Path, max_side: int = 512) -> np.ndarray:
    gray = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    scale = max_side / max(gray.shape)
    return gray if scale >= 1 else cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)


def compute_vlfeat_sift(gray: np.ndarray, cell_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, 2) pixel positions and the float32 (n, 128) descriptors of VLFeat's flat-window dense SIFT."""
    smoothed = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), cell_size / 6)
    vlfeat = load_vlfeat()
    pointer = vlfeat.vl_dsift_new_basic(*gray.shape[::-1], 8, cell_size)
    dsift = pointer.contents
    dsift.use_flat_window = 1
    vlfeat.vl_dsift_process(pointer, ctypes.c_void_p(smoothed.ctypes.data))
    positions = np.ctypeslib.as_array(dsift.keypoints, (dsift.n_keypoints, 4))[:, :2].astype(np.float32)
    descriptors = np.ctypeslib.as_array(dsift.descriptors, (dsift.n_keypoints, 128)).copy()
    vlfeat.vl_dsift_delete(pointer)
    return positions, descriptors


def extract_root_sift(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return an image's patch positions in the unit square, and its uint8 RootSIFT descriptors."""
    gray = read_gray(path)
    scales = [compute_vlfeat_sift(gray, cell_size) for cell_size in CELL_SIZES]
    positions, descriptors = map(np.concatenate, zip(*scales, strict=True))
    normalized = descriptors.clip(0) / (descriptors.sum(axis=1, keepdims=True) + 1e-9)
    return positions / np.array(gray.shape[::-1], np.float32), (512 * np.sqrt(normalized)).clip(max=255).astype("u1")


def sample_rows(arrays: list[np.ndarray], n_rows: int) -> np.ndarray:
    """Return up to `n_rows` rows of the concatenated `arrays`, in a fixed random order."""
    rows = np.concatenate(arrays)
    return rows[np.random.default_rng(0).permutation(len(rows))[:n_rows]]


def classify_by_topics(words: list[np.ndarray], train_labels: np.ndarray, n_parts: int, n_jobs: int) -> np.ndarray:
    """Fit tomotopy's LDA and an SVM to the first len(`train_labels`) images, and return predictions for the rest."""
    import tomotopy

    model = tomotopy.LDAModel(k=n_parts, seed=1)
    documents = ([str(word) for word in image_words.tolist()] for image_words in words)
    for _ in train_labels:
        model.add_doc(next(documents))
    model.train(100, workers=n_jobs)
    test_proportions, _ = model.infer(list(map(model.make_doc, documents)), iterations=20, workers=n_jobs)
    classifier = SVC(C=10).fit(np.sqrt([document.get_topic_dist() for document in model.docs]), train_labels)
    return classifier.predict(np.sqrt(test_proportions))


def run_fastest_chain(descriptors: list[np.ndarray], train_labels: np.ndarray, n_jobs: int) -> np.ndarray:
    """Predict the test labels with SuperKMeans, a faiss flat index, tomotopy and an SVM."""
    import faiss
    from superkmeans import SuperKMeans

    sample = sample_rows(descriptors[: len(train_labels)], KMEANS_SAMPLE_SIZE).astype(np.float32)
    index = faiss.IndexFlatL2(128)
    index.add(SuperKMeans(n_clusters=N_WORDS, dimensionality=128).train(sample))
    batches = (np.concatenate(descriptors[i : i + 100], dtype=np.float32) for i in range(0, len(descriptors), 100))
    words = np.concatenate([index.search(batch, 1)[1].ravel() for batch in batches])
    words_by_image = np.split(words, np.cumsum(list(map(len, descriptors)))[:-1])
    return classify_by_topics(words_by_image, train_labels, N_PARTS, n_jobs)


def run_fisher_chain(
    positions: list[np.ndarray], descriptors: list[np.ndarray], train_labels: np.ndarray
) -> np.ndarray:
    """Predict the test labels with scikit-image's improved Fisher vectors and a tuned linear SVM.

    The mixture has 128 Gaussians, over 64 principal components and the position.
    """
    from skimage.feature import fisher_vector, learn_gmm
    from sklearn.decomposition import PCA
    from sklearn.model_selection import GridSearchCV

    n_train = len(train_labels)
    pca = PCA(64, random_state=0).fit(sample_rows(descriptors[:n_train], 100_000).astype(np.float32))

    def project_image(image: int) -> np.ndarray:
        return np.c_[pca.transform(descriptors[image].astype(np.float32)) / 512, positions[image] / 2 - 0.25]

    sample = sample_rows([project_image(image) for image in range(n_train)], 100_000)
    gmm_settings = {"covariance_type": "diag", "reg_covar": 1e-4, "max_iter": 20, "random_state": 0}
    gmm = learn_gmm(sample, n_modes=128, gm_args=gmm_settings)
    vectors = np.array([fisher_vector(project_image(i), gmm, improved=True) for i in range(len(descriptors))], "f4")
    gram = vectors @ vectors[:n_train].T
    search = GridSearchCV(SVC(kernel="precomputed"), {"C": [0.3, 1, 3, 10, 100]}).fit(gram[:n_train], train_labels)
    return search.predict(gram[n_train:])


def main(chain: str, directory: Path, n_jobs: int) -> None:
    if chain not in ("fastest", "fisher"):
        sys.exit(f"CHAIN must be fastest or fisher, not {chain!r}")
    train_paths, train_labels = list_images(directory, "train")
    test_paths, test_labels = list_images(directory, "test")
    with ThreadPoolExecutor(n_jobs) as pool:
        positions, descriptors = map(list, zip(*pool.map(extract_root_sift, train_paths + test_paths), strict=True))
    if chain == "fastest":
        predicted = run_fastest_chain(descriptors, train_labels, n_jobs)
    else:
        predicted = run_fisher_chain(positions, descriptors, train_labels)
    print(balanced_accuracy_score(test_labels, predicted))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
