"""Benchmarks of LDA against tomotopy, with the same corpus, threads, fixed priors and perplexity evaluator.

Quality is held-out perplexity, so lower is better. vwlda's times include counting the words, while tomotopy's exclude
adding the documents. Neither includes JIT compilation.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import tomotopy

from benchmarks.timing import Comparison, Measurement, measure_call
from vwlda.core.corpus import Corpus
from vwlda.core.parallel import open_thread_pool, split_range
from vwlda.io.formats.lda_c import read_lda_c
from vwlda.models.base import TrainingContext
from vwlda.models.evaluation.perplexity import compute_perplexity, split_tokens
from vwlda.models.lda.model import LdaModel
from vwlda.models.math.count_blocks import MAX_BLOCK_IMAGES
from vwlda.options.common import DEFAULT_SEED
from vwlda.options.fitting import FitSettings

# tomotopy's default Dirichlet priors.
ALPHA, BETA = 0.1, 0.01
# tomotopy's Gibbs sweeps for training and for inference.
N_SWEEPS, N_INFERENCE_SWEEPS = 200, 20
N_PARTS = 64
_PEER_NAME = f"tomotopy, {N_SWEEPS} sweeps"


def _convert_to_documents(corpus: Corpus) -> list[list[str]]:
    names = np.array([str(word) for word in range(corpus.n_words)], object)
    return [names[words].tolist() for words in np.split(corpus.words, corpus.offsets[1:-1])]


def _fit_tomotopy(train: Corpus, n_parts: int, n_jobs: int) -> tuple[float, tomotopy.LDAModel, LdaModel]:
    """Return the training time, tomotopy's model, and an `LdaModel` with the same topics."""
    peer = tomotopy.LDAModel(k=n_parts, alpha=ALPHA, eta=BETA, seed=1)
    peer.optim_interval = 0
    for words in filter(None, _convert_to_documents(train)):
        peer.add_doc(words)
    seconds, _ = measure_call(lambda: peer.train(N_SWEEPS, workers=n_jobs))
    counts = np.full((n_parts, train.n_words), BETA)  # tomotopy has no column for a word that is not in `train`.
    counts[:, list(map(int, peer.used_vocabs))] = [peer.get_topic_word_dist(k, normalize=False) for k in range(n_parts)]
    priors = np.full(n_parts, ALPHA), np.full(train.n_words, BETA)
    return seconds, peer, LdaModel(counts / counts.sum(1, keepdims=True), *priors, np.empty((0, 0)))


def _measure_vwlda(train: Corpus, test: Corpus, n_parts: int, n_jobs: int, method: str) -> Measurement:
    settings = FitSettings(parts=n_parts, method=method, alpha=ALPHA, beta=BETA)

    def fit_model(corpus: Corpus) -> LdaModel:
        with open_thread_pool(n_jobs) as executor:
            return LdaModel.fit(TrainingContext(lambda: [corpus], corpus.n_words, executor=executor), settings)[0]

    fit_model(train.select_images(np.argsort(train.token_counts)[-2:]))  # Compile the kernels.
    seconds, model = measure_call(partial(fit_model, train))
    return Measurement(seconds, _evaluate_model(model, test))


def _evaluate_model(model: LdaModel, test: Corpus) -> float:
    observed, held_out = split_tokens(test, DEFAULT_SEED)
    return compute_perplexity(model.score_held_out_words(observed, held_out), held_out.token_counts)


def _compare_inference(peer: tomotopy.LDAModel, model: LdaModel, test: Corpus, n_jobs: int) -> Comparison:
    """Compare inference under the same topics, so that the perplexities differ only through the proportions."""
    observed, held_out = split_tokens(test.select_images(test.token_counts > 0), DEFAULT_SEED)

    def evaluate_proportions(proportions: np.ndarray) -> float:
        probabilities = (proportions @ model.word_given_part)[held_out.image_indices, held_out.words]
        return compute_perplexity(np.log(probabilities), held_out.token_counts)

    documents = [peer.make_doc(words) for words in _convert_to_documents(observed)]
    seconds, (proportions, _) = measure_call(
        lambda: peer.infer(documents, iterations=N_INFERENCE_SWEEPS, workers=n_jobs)
    )
    peer_result = Measurement(seconds, evaluate_proportions(np.array(proportions)))
    indices = np.arange(len(observed))
    batches = [observed.select_images(indices[rows]) for rows in split_range(len(observed), MAX_BLOCK_IMAGES)]
    with open_thread_pool(n_jobs) as executor:
        seconds, chunks = measure_call(lambda: list(executor.map_tasks(model.infer_proportions, batches)))
    result = Measurement(seconds, evaluate_proportions(np.concatenate(chunks)))
    return Comparison("Proportions for new images", f"tomotopy infer, {N_INFERENCE_SWEEPS} sweeps", peer_result, result)


def compare_on_images(
    train: Corpus, test: Corpus, n_jobs: int, part_counts: Sequence[int] = (16, N_PARTS, 256)
) -> Iterator[Comparison]:
    """Compare both fitting methods at each of the `part_counts`, and inference at N_PARTS."""
    for n_parts in part_counts:
        seconds, peer, peer_model = _fit_tomotopy(train, n_parts, n_jobs)
        peer_result = Measurement(seconds, _evaluate_model(peer_model, test))
        for method, name in (("variational", "LDA"), ("gibbs", "LDA by Gibbs")):
            result = _measure_vwlda(train, test, n_parts, n_jobs, method)
            yield Comparison(f"{name}, M = {n_parts}", _PEER_NAME, peer_result, result)
        if n_parts == N_PARTS:
            yield _compare_inference(peer, peer_model, test, n_jobs)


def compare_on_text(path: Path, n_jobs: int) -> Iterator[Comparison]:
    """Compare variational LDA on a sparse corpus in LDA-C format, with every tenth document held out."""
    corpus = read_lda_c(path)
    is_test = np.arange(len(corpus)) % 10 == 0
    train, test = corpus.select_images(~is_test), corpus.select_images(is_test)
    seconds, _, peer_model = _fit_tomotopy(train, N_PARTS, n_jobs)
    peer_result = Measurement(seconds, _evaluate_model(peer_model, test))
    result = _measure_vwlda(train, test, N_PARTS, n_jobs, "variational")
    yield Comparison(f"LDA on sparse text, M = {N_PARTS}", _PEER_NAME, peer_result, result)
