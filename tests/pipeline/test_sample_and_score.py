"""Synthetic data: `sample` generates known parts, `fit` estimates them, and `score` measures their recovery."""

from itertools import permutations

import numpy as np
import pyarrow.parquet as pq
import pytest

import vwlda
from tests.support import run_cli, write_parquet
from vwlda.cli.summaries.learning import format_convergence
from vwlda.errors import SettingError
from vwlda.io.formats.model_file import ModelFile
from vwlda.models.bars import make_bar_parts
from vwlda.models.evaluation.recovery import PartRecovery
from vwlda.models.lda.diagnostics import compute_chain_diagnostics, compute_part_similarity
from vwlda.options.fitting import MODEL_NAMES


@pytest.fixture(scope="module")
def bars_table(tmp_path_factory):
    table = tmp_path_factory.mktemp("bars") / "bars.parquet"
    vwlda.sample(None, table, images=300, length=100, bars=True)
    return table


def fit_model(table, directory, **options):
    vwlda.fit(table, directory / "model.npz", jobs=1, **options)
    return ModelFile.from_file(directory / "model.npz").model


def read_token_column(table, name):
    return np.concatenate(pq.read_table(table)[name].to_pylist())


def test_bars_are_the_rows_and_columns_of_the_word_grid(bars_table):
    words, parts = read_token_column(bars_table, "word"), read_token_column(bars_table, "part")
    assert (np.where(parts < 5, words // 5, 5 + words % 5) == parts).all()
    assert len(set(zip(words, parts, strict=True))) == 50


@pytest.mark.parametrize("method_options", [{}, {"method": "gibbs"}, {"method": "gibbs", "collapsed": True}], ids=str)
def test_random_initialization_converges_to_the_bars(bars_table, tmp_path, method_options):
    true_parts = make_bar_parts(25)
    early_model = fit_model(bars_table, tmp_path, parts=10, start="random", iterations=2, **method_options)
    assert compute_part_similarity(true_parts, early_model.word_given_part) < 0.6
    model = fit_model(bars_table, tmp_path, parts=10, start="random", **method_options)
    assert compute_part_similarity(true_parts, model.word_given_part) > 0.9
    assert model.trace[0, 0] < model.trace[0, 20] < model.trace[0, -1]
    if method_options:
        assert model.snapshot_sweeps[:5].tolist() == [0, 1, 2, 5, 10]
        assert compute_part_similarity(true_parts, model.snapshots[0]) < 0.5
        assert compute_part_similarity(true_parts, model.snapshots[-1]) > 0.85
    else:
        assert not model.snapshots.size


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_recovers_parts_sampled_from_its_priors(tmp_path, name):
    table, sizes = tmp_path / "words.parquet", {"parts": 3} | ({"objects": 2} if name == "scene" else {})
    vwlda.sample(None, table, images=120, length=80, model_name=name, words=60, beta=0.02, **sizes)
    columns = pq.read_table(table)
    assert len(set(columns["label"].to_pylist()) - {None}) == {"lda": 0, "bag": 3}.get(name, 4)
    assert ("object" in columns.column_names) == (name == "scene")
    x, parts, uniform_std = read_token_column(table, "x"), read_token_column(table, "part"), 256 / 12**0.5
    assert (x[parts == 0].std() < 0.95 * uniform_std) == (name in ("constellation", "scene"))

    model = fit_model(table, tmp_path, model=name, start="random", **({} if name == "bag" else sizes))
    assert name == "bag" or model.trace[0, -1] > model.trace[0, 0] + 1000
    # With few classes, the parts of the author-topic model are not identifiable.
    assert vwlda.score(tmp_path / "model.npz", table)["recovery"] > (0.6 if name == "author-topic" else 0.8)


@pytest.mark.parametrize(("n_true", "n_fitted"), [(4, 4), (3, 5), (5, 3)])
def test_part_matching_equals_brute_force_search(n_true, n_fitted):
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 30, (n_true, n_fitted))
    recovery = PartRecovery.from_counts(counts, rng.integers(1, 9, (n_true, 6)), rng.dirichlet(np.ones(6), n_fitted))
    wide_counts = counts if n_true <= n_fitted else counts.T
    n_rows, n_columns = wide_counts.shape
    expected = max(wide_counts[range(n_rows), matching].sum() for matching in permutations(range(n_columns), n_rows))
    assert recovery.token_accuracy == expected / counts.sum()
    matches = enumerate(recovery.matched_true_parts)
    assert sum(counts[true_part, part] for part, true_part in matches if true_part >= 0) == expected


def test_score_matches_relabelled_parts_when_the_table_has_more_parts(tmp_path):
    columns = {"image": list("abcd"), "word": [[0, 0, 1], [2, 2, 2], [0, 1, 2], [1, 1, 2]]}
    true_parts = [[word // 2 for word in words] for words in columns["word"]]
    training_table = write_parquet(tmp_path / "training.parquet", **columns, part=true_parts)
    fit_model(training_table, tmp_path, method="known", alpha=1, beta=0.01)
    model_path, other_parts = tmp_path / "model.npz", [[7, 7, 7], [0, 0, 0], [7, 7, 0], [7, 3, 0]]
    summary = vwlda.score(model_path, write_parquet(tmp_path / "relabelled.parquet", **columns, part=other_parts))
    assert summary["recovery"] == 11 / 12
    assert [(match["part"], match["true_part"]) for match in summary["pairing"]] == [(0, 7), (1, 0)]
    assert "Recovery 100.0%" in run_cli("score", model_path, training_table).stdout
    assert "recovery" not in vwlda.score(model_path, write_parquet(tmp_path / "without-parts.parquet", **columns))


@pytest.mark.parametrize(
    ("trace_offset", "second_parts", "expected_text", "unexpected_text"),
    [
        (0, make_bar_parts(9)[::-1], "chains agree", "not"),
        (9, make_bar_parts(9), "--iterations 800", "agree"),
        (0, np.eye(9)[:6], "fewer --parts", "same"),
    ],
)
def test_convergence_summary_gives_one_diagnosis(trace_offset, second_parts, expected_text, unexpected_text):
    traces = np.random.default_rng(0).normal(size=(2, 200)) + np.array([[0], [trace_offset]])
    diagnostics = compute_chain_diagnostics(traces, [make_bar_parts(9), second_parts], 0)
    fit_stats = {"iterations": 200, "converged": True, "chains": 2} | diagnostics
    text = "\n".join(format_convergence({"settings": {"method": "gibbs", "iterations": None}, "fit": fit_stats}))
    assert expected_text in text
    assert unexpected_text not in text
    assert "converged" not in text
    assert fit_stats["converged"] == fit_stats["chains_agree"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bars": True, "words": 30}, "square"),
        ({"bars": True, "parts": 8}, "10 bars"),
        ({"bars": True, "beta": 1}, "--beta"),
        ({"words": 9, "parts": 2, "classes": 3}, "--classes has no meaning for the lda"),
        ({"words": 9, "parts": 2, "objects": 3, "model_name": "constellation"}, "--objects"),
        ({"words": 9, "parts": 2, "classes": 3, "model_name": "bag"}, "its classes"),
        ({"model_name": "scene"}, "--words and --parts"),
        ({"model": "scene"}, "--model scene"),
        ({"model": "model.npz", "bars": True}, "--bars describes priors"),
    ],
)
def test_inconsistent_prior_options_are_rejected(tmp_path, options, message):
    with pytest.raises(SettingError, match=message):
        vwlda.sample(**{"model": None} | options, output=tmp_path / "words.parquet", images=5)
