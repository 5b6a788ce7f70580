"""Compute the figures in docs/collection.md, with baselines: `python -m benchmarks.collection TRIAL DIRECTORY`.

classes   DIRECTORY has a subdirectory per class. Measures retrieval and clustering without labels.
labels    DIRECTORY has a subdirectory per class. Measures the detection of 5% corrupted labels.
places    DIRECTORY has query/ and ref/, two traversals of a route whose frames correspond in name order.
defects   DIRECTORY has train/good/, test/good/, and a subdirectory of test/ for each type of defect.
copies    Adds edited copies to the images in DIRECTORY, and measures near-duplicate detection.
layouts   The same, with rotated and padded copies.
junk      Adds 1% of corrupted images, and of images from --foreign, and measures outlier detection.

The first four trials pass other options, such as --seed and --descriptor, to `vwlda run`.
"""

import argparse
import csv
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from sklearn.cluster import KMeans
from sklearn.metrics import roc_auc_score

from benchmarks.grouping import compute_matched_accuracy
from benchmarks.timing import VWLDA, measure_command

# The columns of a CSV file, as arrays of strings.
Table = dict[str, np.ndarray]
ImageTransform = Callable[[Image.Image], Image.Image]

_RNG = np.random.default_rng(0)
# Prints each image's lowest quality score, and the sets of duplicates.
_CLEANVISION_SCRIPT = """
import json, sys
from cleanvision import Imagelab
lab = Imagelab(sys.argv[1], verbose=False)
lab.find_issues(n_jobs=int(sys.argv[2]), verbose=False)
scores = lab.issues[[name for name in lab.issues if name.endswith("_score") and "duplicates" not in name]].min(axis=1)
print(json.dumps([scores.to_dict(), lab.info["exact_duplicates"]["sets"] + lab.info["near_duplicates"]["sets"]]))
"""


def _crop_randomly(image: Image.Image) -> Image.Image:
    left, top = _RNG.random(2) / 10
    return image.crop((left * image.width, top * image.height, (left + 0.9) * image.width, (top + 0.9) * image.height))


def _make_noise(image: Image.Image, mean: float, std: float) -> Image.Image:
    return Image.fromarray(_RNG.normal(mean, std, np.asarray(image).shape).clip(0, 255).astype(np.uint8))


def _make_text_page(image: Image.Image) -> Image.Image:
    page = Image.new(image.mode, image.size, "white")
    for top in range(4, image.height, 14):
        ImageDraw.Draw(page).text((4, top), "".join(_RNG.choice(list("etaoinshrdlu  "), 80)), "black")
    return page


EDITS: dict[str, ImageTransform] = {
    "recompressed": lambda image: image,  # It is saved at a low JPEG quality.
    "halved": lambda image: image.reduce(2),
    "cropped": _crop_randomly,
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
}
LAYOUT_EDITS: dict[str, ImageTransform] = {
    "rotated": lambda image: image.rotate(90 * int(_RNG.integers(1, 4)), expand=True),
    "letterboxed": lambda image: ImageOps.expand(image, (0, image.height // 4), "black"),
    "framed": lambda image: ImageOps.expand(image, image.height // 8, "white"),
}
CORRUPTIONS: dict[str, ImageTransform] = {
    "noise": lambda image: _make_noise(image, 128, _RNG.uniform(30, 80)),
    "lens cap": lambda image: _make_noise(image, _RNG.uniform(3, 15), _RNG.uniform(1, 4)),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(_RNG.uniform(0.015, 0.05) * image.width)),
    "overexposed": lambda image: image.point(lambda level: 3 * level + 120),
    "dark": lambda image: image.point(lambda level: level // 12),
    "text": _make_text_page,
}


def find_images(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.suffix.lower() in Image.registered_extensions())


def open_image(path: Path) -> Image.Image:
    image = Image.open(path)
    return image if image.mode == "L" else image.convert("RGB")


def read_table(path: Path) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {name: np.array(values) for name, *values in zip(*csv.reader(file), strict=True)}


def get_class_names(image_paths: np.ndarray) -> np.ndarray:
    return np.array([Path(path).parent.name for path in image_paths])


def is_in_top_k(scores: np.ndarray, is_positive: np.ndarray, factor: int = 1) -> np.ndarray:
    """Return whether each positive image has one of the k highest `scores`, with k = `factor` * n_positives."""
    return np.isin(np.flatnonzero(is_positive), np.argsort(-scores, kind="stable")[: factor * is_positive.sum()])


def format_recall(categories: np.ndarray, is_detected: np.ndarray) -> str:
    """Format the overall recall, followed by the recall of each category."""
    recalls = ", ".join(f"{name} {is_detected[categories == name].mean():.0%}" for name in np.unique(categories))
    return f"{is_detected.mean():.1%} ({recalls})"


@dataclass(frozen=True)
class Experiment:
    """The options and the temporary directory of one trial. Each `evaluate_*` method yields lines to print."""

    directory: Path
    foreign_directories: list[Path]
    peer_python: str | None
    n_jobs: int
    run_arguments: list[str]
    temp_directory: Path

    @property
    def output(self) -> Path:
        return self.temp_directory / "out"

    def run_command(self, *arguments: object) -> float:
        """Run a vwlda command, and return its wall time in seconds."""
        return measure_command(*VWLDA, *arguments, "--jobs", self.n_jobs).seconds

    def run_pipeline(self, images: Path, *arguments: object) -> tuple[Path, Path]:
        """Run `vwlda run`, and return the paths of the model and the word table."""
        self.run_command("run", images, "-o", self.output, *arguments, *self.run_arguments)
        return self.output / "model.npz", self.output / "words.parquet"

    def run_query(self, *arguments: object) -> Table:
        """Run a vwlda command, and return the table that it writes."""
        path = self.temp_directory / "result.csv"
        path.unlink(missing_ok=True)
        self.run_command(*arguments, "-o", path)
        return read_table(path)

    def evaluate_retrieval_and_clustering(self) -> Iterator[str]:
        model, words = self.run_pipeline(self.directory, "--no-labels")
        for similarity in ("look", "parts"):
            matches = self.run_query("similar", model, words, "--top", 20, "--by", similarity)
            precision = np.mean(get_class_names(matches["image"]) == get_class_names(matches["match"]))
            yield f"Same class among 20, by {similarity}: {precision:.1%}"
        parts = read_table(self.output / "parts.csv")
        labels = get_class_names(parts["image"])
        n_classes = len(set(labels))
        tables = [self.run_query("group", model, words, "--groups", n_classes, "--seed", seed) for seed in range(3)]
        accuracies = ", ".join(f"{compute_matched_accuracy(labels, table['group']):.1%}" for table in tables)
        yield f"Clusters matched one to one, for three seeds: {accuracies}"
        proportions = np.array([parts[name] for name in parts if name.startswith("part_")], float).T
        clusters = KMeans(n_classes, n_init=4, random_state=0).fit_predict(np.sqrt(proportions))
        yield f"  k-means on the parts: {compute_matched_accuracy(labels, clusters):.1%}"
        yield f"Clusters selected: {len(set(read_table(self.output / 'groups.csv')['group']))}, for {n_classes} classes"

    def evaluate_label_errors(self) -> Iterator[str]:
        images = np.array([path.relative_to(self.directory).as_posix() for path in find_images(self.directory)])
        classes, labels = np.unique(get_class_names(images), return_inverse=True)
        corrupted = _RNG.permutation(len(images))[: len(images) // 20]
        labels[corrupted] = (labels[corrupted] + _RNG.integers(1, len(classes), len(corrupted))) % len(classes)
        labels_path = self.temp_directory / "labels.csv"
        with labels_path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("image", "label"), *zip(images, classes[labels], strict=True)])
        self.run_pipeline(self.directory, "--labels", labels_path)
        checks, predictions = read_table(self.output / "checks.csv"), read_table(self.output / "predictions.csv")
        true_classes = get_class_names(checks["image"])
        is_wrong = checks["label"] != true_classes
        recall = is_in_top_k(checks["doubt"].astype(float), is_wrong).mean()
        yield f"Wrong labels among equally many highest label error scores: {recall:.1%}"
        probabilities = np.array([predictions[f"p_{label}"][i] for i, label in enumerate(predictions["label"])], float)
        yield f"  by the label's probability: {is_in_top_k(-probabilities, is_wrong).mean():.1%}"
        yield f"The true class is suggested for {np.mean((checks['suggested'] == true_classes)[is_wrong]):.1%}"

    def evaluate_localization(self) -> Iterator[str]:
        queries, references = self.directory / "query", self.directory / "ref"
        query_frames = {path.name: index for index, path in enumerate(find_images(queries))}
        reference_frames = {path.name: index for index, path in enumerate(find_images(references))}
        for name, training_images in {"both traversals": self.directory, "ref alone": references}.items():
            model, _ = self.run_pipeline(training_images, "--no-labels")
            for similarity in ("look", "parts"):
                table = self.run_query("similar", model, queries, "--among", references, "--top", 1, "--by", similarity)
                pairs = zip(table["image"], table["match"], strict=True)
                errors = [query_frames[query] - reference_frames[match] for query, match in pairs]
                yield f"Within 2 frames, trained on {name}, by {similarity}: {np.mean(np.abs(errors) <= 2):.1%}"

    def evaluate_defects(self) -> Iterator[str]:
        model, _ = self.run_pipeline(self.directory / "train")
        checks = self.run_query("check", model, self.directory / "test")
        scores = self.run_query("score", model, self.directory / "test")
        is_defective, is_outlier = get_class_names(checks["image"]) != "good", checks["odd"] == "true"
        yield f"Area under the ROC curve: {roc_auc_score(is_defective, checks['oddness'].astype(float)):.1%}"
        yield f"  by perplexity: {roc_auc_score(is_defective, scores['perplexity'].astype(float)):.1%}"
        defective, good = is_outlier[is_defective], is_outlier[~is_defective]
        yield f"Flagged: {defective.sum()} of {len(defective)} defective, {good.sum()} of {len(good)} good"

    def evaluate_duplicates(self, edits: dict[str, ImageTransform] = EDITS) -> Iterator[str]:
        directory, paths = self._copy_images()
        originals = [paths[index] for index in _RNG.permutation(len(paths))[: min(250, len(paths) // 4)]]
        edit_names = np.resize(list(edits), len(originals))
        for path, edit_name in zip(originals, edit_names, strict=True):
            jpeg_quality = 30 if edit_name == "recompressed" else 90
            edits[edit_name](open_image(path)).save(directory / f"copy-{path.stem}.jpg", quality=jpeg_quality)
        tables, timing_summary = self._check_images(directory)
        for method, table in tables.items():
            set_ids = dict(zip(tables["vwlda"]["image"], table["copies"], strict=True))
            is_detected = np.array([set_ids[path.name] == set_ids[f"copy-{path.stem}.jpg"] != "" for path in originals])
            false_positive_rate = np.mean([set_ids[path.name] != "" for path in set(paths) - set(originals)])
            recall = format_recall(edit_names, is_detected)
            yield f"{method}: recall {recall}; false positives {false_positive_rate:.1%}"
        yield timing_summary

    def evaluate_outliers(self) -> Iterator[str]:
        directory, paths = self._copy_images()

        def make_replacement(foreign_directory: Path) -> ImageTransform:
            """Return a transform that replaces an image with a random foreign one of the same mode and size."""
            files = find_images(foreign_directory)
            return lambda image: open_image(files[_RNG.integers(len(files))]).convert(image.mode).resize(image.size)

        transforms = CORRUPTIONS | {foreign.name: make_replacement(foreign) for foreign in self.foreign_directories}
        categories = {f"junk-{i}.jpg": name for i, name in enumerate(np.resize(list(transforms), len(paths) // 100))}
        for file_name, category in categories.items():
            transforms[category](open_image(paths[_RNG.integers(len(paths))])).save(directory / file_name, quality=90)
        tables, timing_summary = self._check_images(directory)
        checks = tables["vwlda"]
        is_injected = np.isin(checks["image"], list(categories))
        row_categories = np.array([categories[image] for image in checks["image"][is_injected]])
        for method, table in tables.items():
            is_detected = is_in_top_k(table["oddness"].astype(float), is_injected, factor=2)
            yield f"{method}: among twice as many highest anomaly scores {format_recall(row_categories, is_detected)}"
        is_outlier = checks["odd"] == "true"
        recall, false_positive_rate = is_outlier[is_injected].mean(), is_outlier[~is_injected].mean()
        yield f"Flagged: {recall:.1%} of the added images, {false_positive_rate:.1%} of the others"
        yield timing_summary

    def _copy_images(self) -> tuple[Path, list[Path]]:
        """Copy the images to one flat directory that others can be added to. Return it, and the new paths."""
        directory = self.temp_directory / "images"
        directory.mkdir()
        paths = find_images(self.directory)
        return directory, [Path(shutil.copy(path, directory / f"{i}{path.suffix}")) for i, path in enumerate(paths)]

    def _check_images(self, directory: Path) -> tuple[dict[str, Table], str]:
        """Return vwlda's checks and, with --peer, cleanvision's in the same row order, and a line of wall times."""
        timing_summary = f"Seconds: run {self.run_command('run', directory, '-o', self.output):.1f}"
        tables = {"vwlda": read_table(self.output / "checks.csv")}
        if self.peer_python:
            seconds = self.run_command("check", self.output / "model.npz", directory)
            peer = measure_command(self.peer_python, "-c", _CLEANVISION_SCRIPT, directory, self.n_jobs)
            scores_by_path, duplicate_sets = json.loads(peer.output.splitlines()[-1])
            quality_scores = {Path(path).name: score for path, score in scores_by_path.items()}
            set_ids = {Path(path).name: str(index) for index, paths in enumerate(duplicate_sets) for path in paths}
            tables["cleanvision"] = {
                "oddness": np.array([-quality_scores[image] for image in tables["vwlda"]["image"]]),
                "copies": np.array([set_ids.get(image, "") for image in tables["vwlda"]["image"]]),
            }
            timing_summary += f", check on the images {seconds:.1f}, cleanvision {peer.seconds:.1f}"
        return tables, timing_summary


TRIALS: dict[str, Callable[[Experiment], Iterator[str]]] = {
    "classes": Experiment.evaluate_retrieval_and_clustering,
    "labels": Experiment.evaluate_label_errors,
    "places": Experiment.evaluate_localization,
    "defects": Experiment.evaluate_defects,
    "copies": Experiment.evaluate_duplicates,
    "layouts": lambda experiment: experiment.evaluate_duplicates(LAYOUT_EDITS),
    "junk": Experiment.evaluate_outliers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--foreign", type=Path, nargs="*", default=[], help="directories of out-of-distribution images")
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter with cleanvision installed, to compare with")
    parser.add_argument("--jobs", type=int, default=2)
    options, run_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temp_name:
        experiment = Experiment(
            options.directory, options.foreign, options.peer, options.jobs, run_arguments, Path(temp_name)
        )
        for line in TRIALS[options.trial](experiment):
            print(line, flush=True)


if __name__ == "__main__":
    main()
