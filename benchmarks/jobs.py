"""Benchmarks of whole commands: against chains of other libraries, across models, and across data set sizes.

Each suite takes a `directory` with train/CLASS/* and test/CLASS/*, a thread count, and a directory for its outputs.
"""

import json
import shutil
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pyarrow.parquet as pq
from sklearn.metrics import balanced_accuracy_score

import vwlda
from benchmarks import chains
from benchmarks.timing import VWLDA, CommandResult, Comparison, Measurement, measure_call, measure_command
from vwlda.options.extraction import DEFAULT_DINOV2_WEIGHTS
from vwlda.options.fitting import MODEL_NAMES

# The commands that read the model and the word table of `run`, with the name of their output file.
_DOWNSTREAM_OUTPUTS = {
    "classify": "predictions.csv",
    "infer": "parts.csv",
    "score": "scores.csv",
    "report": "report.html",
    "similar": "neighbours.csv",
    "group": "groups.csv",
    "check": "checks.csv",
}
# These are also timed through the Python API, which excludes the startup time.
_API_COMMANDS = ("similar", "group", "check")


def _measure_fresh_run(directory: Path, output: Path, n_jobs: int) -> CommandResult:
    shutil.rmtree(output, ignore_errors=True)
    return measure_command(*VWLDA, "run", directory, "-o", output, "--jobs", n_jobs)


def _ensure_run_output(directory: Path, n_jobs: int, temp_directory: Path) -> Path:
    """Return the output directory of `run`, which reuses the files of any previous suite."""
    vwlda.run(directory, temp_directory / "run", jobs=n_jobs)
    return temp_directory / "run"


def _measure_chain(name: str, directory: Path, n_jobs: int) -> Measurement:
    result = measure_command(sys.executable, "-m", "benchmarks.chains", name, directory, n_jobs)
    return Measurement(result.seconds, f"{float(result.output.split()[-1]):.1%}, {result.gigabytes:.2f} GB")


def compare_with_fastest_chain(directory: Path, n_jobs: int, temp_directory: Path) -> Iterator[Comparison]:
    """Compare the median of three runs with the fastest chain, and with an incremental run."""
    output = temp_directory / "run"
    _measure_fresh_run(directory, output, n_jobs)  # Compile the kernels, and load the images into the page cache.
    median = sorted(_measure_fresh_run(directory, output, n_jobs) for _ in range(3))[1]
    accuracy = json.loads((output / "metrics.json").read_text())["mean_class_accuracy"]
    result = Measurement(median.seconds, f"{accuracy:.1%}, {median.gigabytes:.2f} GB")
    yield Comparison("`run`, report included", "`fastest` chain", _measure_chain("fastest", directory, n_jobs), result)
    incremental = _measure_incremental_run(directory, n_jobs, temp_directory)
    yield Comparison("`run` again, with 1% more images", "the first `run`", Measurement(median.seconds), incremental)


def _measure_incremental_run(directory: Path, n_jobs: int, temp_directory: Path) -> Measurement:
    """Run on a copy of `directory` with every 100th image hidden, then time a second run with all images."""
    images = shutil.copytree(directory, temp_directory / "growing", copy_function=shutil.copyfile)
    output = temp_directory / "incremental"
    hidden_paths = {path: path.rename(path.with_name(f".{path.name}")) for path in sorted(images.glob("*/*/*"))[::100]}
    _measure_fresh_run(images, output, n_jobs)
    for path, hidden_path in hidden_paths.items():
        hidden_path.rename(path)
    return Measurement(measure_command(*VWLDA, "run", images, "-o", output, "--jobs", n_jobs).seconds)


def compare_with_fisher_chain(directory: Path, n_jobs: int, temp_directory: Path) -> Iterator[Comparison]:
    peer = _measure_chain("fisher", directory, n_jobs)
    seconds = _measure_fresh_run(directory, temp_directory / "run", n_jobs).seconds
    yield Comparison("`run`, report included", "`fisher` chain, SVM tuned", peer, Measurement(seconds))


def measure_backbone_overhead(directory: Path, n_jobs: int, temp_directory: Path) -> Iterator[Comparison]:
    """Compare a DINOv2 run with its own forward passes, so that both are timed under the same machine load."""
    from vwlda.features import dinov2

    load_seconds, network = measure_call(lambda: dinov2._get_backbone(DEFAULT_DINOV2_WEIGHTS, "cpu").model)
    signed_timestamps: list[float] = []  # Start times are negated, so the sum is the total duration.
    network.register_forward_pre_hook(lambda *_: signed_timestamps.append(-time.perf_counter()))
    network.register_forward_hook(lambda *_: signed_timestamps.append(time.perf_counter()))
    seconds, summary = measure_call(
        lambda: vwlda.run(directory, temp_directory / "deep", descriptors="dinov2", jobs=n_jobs)
    )
    result = Measurement(load_seconds + seconds, f"{summary['predictions']['metrics']['mean_class_accuracy']:.1%}")
    forward_passes = Measurement(sum(signed_timestamps) / n_jobs)
    yield Comparison("`run --descriptor dinov2`", "its forward passes", forward_passes, result)


def compare_models(directory: Path, n_jobs: int, temp_directory: Path) -> Iterator[Comparison]:
    """Time `fit` for each model on the default words, then compare LDA with tomotopy and an SVM on the same words.

    Quality is mean per-class accuracy, expected calibration error and perplexity.
    """
    run_output = _ensure_run_output(directory, n_jobs, temp_directory)
    words, model = run_output / "words.parquet", temp_directory / "model.npz"
    for name in MODEL_NAMES:
        for _ in range(2):  # The first run may compile kernels.
            seconds = measure_command(*VWLDA, "fit", words, "-o", model, "--model", name, "--jobs", n_jobs).seconds
        metrics = vwlda.classify(model, words, jobs=n_jobs)["metrics"]
        figures = [f"{metrics['mean_class_accuracy']:.1%}", f"ECE {metrics['calibration_error']:.3f}"]
        if name == "lda":
            figures += [f"{head} {metrics[f'{head}_alone']['mean_class_accuracy']:.1%}" for head in ("parts", "words")]
        figures.append(f"perplexity {vwlda.score(model, words, jobs=n_jobs)['perplexity']:.0f}")
        task = f"`fit --model {name}`, {vwlda.info(model)['n_parts']} parts"
        yield Comparison(task, "", Measurement(), Measurement(seconds, ", ".join(figures)))

    # The descending sort puts "train" before "test".
    table = pq.read_table(words, columns=["split", "label", "word"]).sort_by([("split", "descending")])
    labels, n_train = np.array(table["label"].to_pylist()), table["split"].to_pylist().count("train")
    documents = [np.asarray(image_words.values) for image_words in table["word"]]
    n_parts = vwlda.info(run_output / "model.npz")["n_parts"]
    seconds, predicted = measure_call(lambda: chains.classify_by_topics(documents, labels[:n_train], n_parts, n_jobs))
    peer = Measurement(seconds, f"{balanced_accuracy_score(labels[n_train:], predicted):.1%}")
    fit_seconds, _ = measure_call(lambda: vwlda.fit(words, model, jobs=n_jobs))
    seconds, summary = measure_call(lambda: vwlda.classify(model, words, jobs=n_jobs))
    result = Measurement(fit_seconds + seconds, f"{summary['metrics']['parts_alone']['mean_class_accuracy']:.1%}")
    yield Comparison(f"Our words to labels, from {n_parts} parts alone", "tomotopy and an SVM", peer, result)


def measure_latency(directory: Path, n_jobs: int, temp_directory: Path) -> Iterator[Comparison]:
    """Measure the median time to classify one image, and the startup time."""
    model_path, image = _ensure_run_output(directory, n_jobs, temp_directory) / "model.npz", temp_directory / "one.jpg"
    test_paths, _ = chains.list_images(directory, "test")
    cv2.imwrite(str(image), cv2.resize(cv2.imread(str(test_paths[0])), (256, 256)))
    model = vwlda.load(model_path)
    model.predict(image)
    seconds = float(np.median([measure_call(lambda: model.predict(image))[0] for _ in range(200)]))
    yield Comparison("One 256-pixel image, loaded model", "", Measurement(), Measurement(seconds))
    commands = {
        "One 256-pixel image, whole command": [*VWLDA, "classify", str(model_path), str(image)],
        "`vwlda --help`": [*VWLDA, "--help"],
        "`import vwlda`, with Python's start": [sys.executable, "-c", "import vwlda"],
    }
    for task, arguments in commands.items():
        seconds = float(np.median([measure_command(*arguments).seconds for _ in range(5)]))
        yield Comparison(task, "", Measurement(), Measurement(seconds))


def _write_composites(directory: Path, output: Path, n_variants: int, max_images: int | None = None) -> Path:
    """Write `n_variants` composites of each image, or of `max_images` evenly spaced images, and return `output`.

    A composite takes its right half from another image of the same class, so that it is not a near-duplicate.
    """
    for split in ("train", "test"):
        paths, labels = chains.list_images(directory, split)
        n_images = len(paths) if max_images is None else max_images // 2
        for index in range(0, len(paths), len(paths) // n_images)[:n_images]:
            class_directory = output / split / labels[index]
            class_directory.mkdir(parents=True, exist_ok=True)
            pixels = cv2.imread(str(paths[index]))
            height, width, _ = pixels.shape
            partners = np.random.default_rng(index).choice(np.flatnonzero(labels == labels[index]), n_variants, False)
            for variant, partner in enumerate(partners):
                pixels[:, width // 2 :] = cv2.resize(cv2.imread(str(paths[partner])), (width, height))[:, width // 2 :]
                is_gray = (pixels[..., 0] == pixels[..., 1]).all()
                path = class_directory / f"{index}-{variant}.jpg"
                cv2.imwrite(str(path), pixels[..., 0] if is_gray else pixels, [cv2.IMWRITE_JPEG_QUALITY, 90])
    return output


def _measure_all_commands(images: Path, output: Path, n_jobs: int) -> Iterator[tuple[str, str, float]]:
    """Yield the row label, the table cell and the wall time of each command."""

    def measure_cli(label: str, *arguments: object) -> tuple[str, str, float]:
        result = measure_command(*VWLDA, *arguments)
        return label, f"{result.seconds:.1f} s, {result.gigabytes:.2f} GB", result.seconds

    words, model = output / "words.parquet", output / "model.npz"
    shutil.rmtree(output, ignore_errors=True)
    yield measure_cli("`run`", "run", images, "-o", output, "--jobs", n_jobs)
    yield measure_cli("`run`, nothing changed", "run", images, "-o", output, "--jobs", n_jobs)
    for name, file_name in _DOWNSTREAM_OUTPUTS.items():
        yield measure_cli(f"`{name}`", name, model, words, "-o", output / file_name, "--jobs", n_jobs)
        if name in _API_COMMANDS:
            call_api = partial(getattr(vwlda, name), model, words, output=output / file_name, jobs=n_jobs)
            seconds, _ = measure_call(call_api)
            yield f"`vwlda.{name}()`", f"{seconds:.2f} s", seconds
    yield measure_cli("`export`", "export", words, "-o", output / "words.ldac", "--jobs", n_jobs)
    yield measure_cli("`info`", "info", words)


def build_scaling_table(directory: Path, n_jobs: int, temp_directory: Path) -> Iterator[list[str]]:
    """Yield the rows of a table that times every command on 20 images, and on 1 and 10 times those of `directory`."""
    datasets = [
        _write_composites(directory, temp_directory / "tiny", 1, max_images=20),
        _write_composites(directory, temp_directory / "once", 1),
        _write_composites(directory, temp_directory / "tenfold", 10),
    ]
    list(_measure_all_commands(datasets[0], temp_directory / "scale", n_jobs))  # Compile the kernels.
    columns = [list(_measure_all_commands(images, temp_directory / "scale", n_jobs)) for images in datasets]
    yield ["Work", *(f"{len(list(images.glob('*/*/*'))):,} images" for images in datasets), "Growth"]
    for row in zip(*columns, strict=True):
        labels, cells, seconds = zip(*row, strict=True)
        yield [labels[0], *cells, f"{seconds[2] / seconds[1]:.1f}"]
