"""Run the benchmark suites, and print the results as Markdown tables."""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks import chains, jobs, kernels, lda
from benchmarks.timing import Comparison
from vwlda.core.parallel import count_available_cores

DEFAULT_SUITES = ("run", "fisher", "latency", "sift", "kmeans", "nearest", "photos", "lda", "models")
SUITES = (*DEFAULT_SUITES, "deep")


def _format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def _format_quality(quality: str | float | None) -> str:
    return "" if quality is None else quality if isinstance(quality, str) else f"{quality:,.1f}"


def _format_comparisons(comparisons: Iterable[Comparison]) -> Iterator[list[str]]:
    yield ["Work", "Peer", "Peer's time", "Ours", "Times faster", "Peer's quality", "Our quality"]
    for task, peer_name, peer, result in comparisons:
        speedup = f"{peer.seconds / result.seconds:.1f}" if peer.seconds and result.seconds else ""
        times = _format_seconds(peer.seconds), _format_seconds(result.seconds)
        yield [task, peer_name, *times, speedup, _format_quality(peer.quality), _format_quality(result.quality)]


def _print_table(rows: Iterable[list[str]]) -> None:
    """Print each row as soon as it is available. The first row is the header."""
    for index, cells in enumerate(rows):
        print(f"| {' | '.join(cells)} |", flush=True)
        if index == 0:
            print("|" + " --- |" * len(cells), flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("directory", type=Path, help="contains train/CLASS/* and test/CLASS/*")
    parser.add_argument(
        "--only", nargs="+", choices=[*SUITES, "scale"], default=DEFAULT_SUITES, help="deep and scale run only if named"
    )
    parser.add_argument("--text", type=Path, help="an LDA-C corpus, to compare LDA on sparse text")
    parser.add_argument("--jobs", type=int, default=count_available_cores())
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "The training result may differ")  # From tomotopy, with several threads.
    directory, n_jobs = options.directory.resolve(), options.jobs
    if not all(chains.list_images(directory, split)[0] for split in ("train", "test")):
        parser.error(f"{directory} must contain train/CLASS/* and test/CLASS/*")
    if {"run", "fisher", "sift"} & set(options.only):
        try:
            chains.load_vlfeat()
        except OSError:
            parser.error("VLFeat's shared library is missing. On Debian or Ubuntu: apt-get install libvlfeat1")
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        suites: dict[str, Callable[[], Iterable[Comparison]]] = {
            "run": lambda: jobs.compare_with_fastest_chain(directory, n_jobs, temp_directory),
            "fisher": lambda: jobs.compare_with_fisher_chain(directory, n_jobs, temp_directory),
            "deep": lambda: jobs.measure_backbone_overhead(directory, n_jobs, temp_directory),
            "latency": lambda: jobs.measure_latency(directory, n_jobs, temp_directory),
            "sift": lambda: kernels.compare_dense_sift(directory, n_jobs),
            "kmeans": lambda: kernels.compare_kmeans(directory, n_jobs),
            "nearest": lambda: kernels.compare_quantizers(directory, n_jobs),
            "photos": lambda: kernels.compare_photo_extraction(directory, n_jobs, temp_directory),
            "lda": lambda: lda.compare_on_images(*kernels.build_sift_corpora(directory, n_jobs), n_jobs),
            "models": lambda: jobs.compare_models(directory, n_jobs, temp_directory),
        }
        selected = [suites[name] for name in SUITES if name in options.only]
        if options.text:
            selected.append(lambda: lda.compare_on_text(options.text, n_jobs))
        if selected:
            _print_table(_format_comparisons(comparison for run_suite in selected for comparison in run_suite()))
        if "scale" in options.only:
            _print_table(jobs.build_scaling_table(directory, n_jobs, temp_directory))


if __name__ == "__main__":
    main()
