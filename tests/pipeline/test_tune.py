"""The `tune` command and its selection rules."""

import json
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest

import vwlda
from tests.conftest import copy_scenes
from tests.report.support import copy_parquet_with_columns, read_parquet_column
from tests.support import write_parquet
from vwlda import tune
from vwlda.errors import SettingError, VwldaError
from vwlda.io.formats.file_types import read_declared_file_type
from vwlda.models.evaluation.model_selection import search_part_counts, select_recommended_trial


def make_trial(n_words, n_parts, perplexity, baseline_perplexity, accuracy=None, classifier_accuracy=None):
    return {
        "words": n_words,
        "parts": n_parts,
        "perplexity": perplexity,
        "baseline_perplexity": baseline_perplexity,
        "accuracy": accuracy,
        "classifier_accuracy": classifier_accuracy,
    }


@pytest.mark.parametrize("true_part_count", [3, 6])
def test_true_part_count_is_recommended_for_lda_c_input(tmp_path, true_part_count):
    vwlda.sample(None, tmp_path / "words.parquet", images=200, words=100, parts=true_part_count, alpha=0.2, beta=0.05)
    vwlda.export(tmp_path / "words.parquet", tmp_path / "words.ldac")
    summary = tune(tmp_path / "words.ldac", jobs=1)
    trials = {trial["parts"]: trial for trial in summary["rows"]}
    assert summary["recommended"]["parts"] == true_part_count
    assert trials[true_part_count]["stability"] > 0.98 > trials[max(trials)]["stability"]
    assert trials[true_part_count]["accuracy"] is None


@pytest.mark.parametrize("seed", range(3))
def test_ten_parts_are_recommended_for_the_bars(tmp_path, seed):
    vwlda.sample(None, tmp_path / "bars.parquet", images=400, length=100, bars=True, seed=seed)
    assert tune(tmp_path / "bars.parquet", seed=seed, jobs=1)["recommended"]["parts"] == 10


def test_one_part_is_recommended_for_uniform_words(tmp_path):
    words = np.random.default_rng(0).integers(0, 30, (80, 100)).tolist()
    table = write_parquet(tmp_path / "words.parquet", image=list(map(str, range(80))), word=words)
    summary = tune(table, parts=[4, 1], plot=tmp_path / "plot.svg")
    assert summary["recommended"]["parts"] == 1
    assert "better than one part" in summary["reason"]


def test_result_is_independent_of_test_images_and_jobs(finished_run, tmp_path):
    table = finished_run / "words.parquet"
    rows = zip(read_parquet_column(table, "word"), read_parquet_column(table, "split"), strict=True)
    modified_words = [[0] * len(words) if split == "test" else words for words, split in rows]
    modified_table = copy_parquet_with_columns(table, tmp_path / "words.parquet", word=modified_words)
    summary = tune(table, jobs=1, parts=[4])
    assert summary == tune(modified_table, jobs=2, parts=[4]) == json.loads(json.dumps(summary))
    assert summary["n_images"] == 36
    assert summary["rows"][0]["accuracy"] > 0.9
    assert summary["rows"][0]["classifier_accuracy"] > 0.9


def test_vocabulary_sizes_are_compared_and_plotted(tmp_path):
    summary = tune(copy_scenes(tmp_path / "images", 5), parts=[2, 4], words=[60, 20], plot=tmp_path / "plot.svg")
    assert [(trial["words"], trial["parts"]) for trial in summary["rows"]] == [(20, 2), (20, 4), (60, 2), (60, 4)]
    assert read_declared_file_type(tmp_path / "plot.svg") == "plot"
    radii = [marker.get("r") for marker in ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}circle")]
    assert (len(radii), radii.count("6")) == (12, 3)


def test_near_duplicates_are_sampled_once(finished_run, tmp_path):
    table = finished_run / "words.parquet"
    pixel_hashes = read_parquet_column(table, "content")
    duplicate_keys = [pixel_hashes[row // 4 * 4] for row in range(len(pixel_hashes))]
    modified_table = copy_parquet_with_columns(table, tmp_path / "words.parquet", copy_of=duplicate_keys)
    assert tune(modified_table, parts=[2])["n_images"] <= len(set(duplicate_keys))


def test_vocabulary_size_is_selected_by_gain_and_not_by_perplexity():
    trial_tables = [[make_trial(10, 4, 9, 10)], [make_trial(1000, 4, 500, 1000)]]
    assert select_recommended_trial(trial_tables)[0]["words"] == 1000


@pytest.mark.parametrize(("part_accuracy", "classifier_accuracy", "expected"), [(0.5, 0.895, 10), (0.85, 0.87, 1000)])
def test_vocabulary_size_is_selected_by_classifier_accuracy(part_accuracy, classifier_accuracy, expected):
    small_trial = make_trial(10, 4, 9, 10, part_accuracy, classifier_accuracy)
    large_trial = make_trial(1000, 4, 500, 1000, 0.8, 0.9)
    assert select_recommended_trial([[small_trial], [large_trial]])[0]["words"] == expected


@pytest.mark.parametrize(("accuracies", "expected"), [((0.8, 0.7), 4), ((0.8, 0.8), 8), ((None, None), 8)])
def test_accuracy_selects_the_part_count_while_perplexity_decreases(accuracies, expected):
    trials = [make_trial(100, 4, 60, 100, accuracies[0]), make_trial(100, 8, 50, 100, accuracies[1])]
    best_trial, reason = select_recommended_trial([trials])
    assert best_trial["parts"] == expected
    assert "still falling" in reason


def test_search_finds_any_optimum_and_tries_its_neighbors():
    for optimum, decay in product(range(3, 60), (0.0, 0.002, 0.05)):

        def run_trial(n_parts, optimum=optimum, decay=decay):
            gain = min(n_parts / optimum, 1 - decay * np.log(n_parts / optimum))
            return make_trial(100, n_parts, 100 / np.exp(gain), 100)

        trials = search_part_counts(run_trial, 2000)
        assert select_recommended_trial([trials])[0]["parts"] == optimum
        assert {optimum - 1, optimum + 1} <= {trial["parts"] for trial in trials}
        assert len(trials) < 24


def test_invalid_options_and_too_few_images_are_rejected(finished_run, tmp_path):
    for options in ({"parts": [0]}, {"words": [100, 200]}, {"seed": -1}, {"plot": tmp_path / "plot.png"}):
        with pytest.raises(SettingError):
            tune(finished_run / "words.parquet", **options)
    with pytest.raises(VwldaError, match="needs 5 training images"):
        tune(write_parquet(tmp_path / "words.parquet", image=["a", "b"], word=[[0, 1], [1, 1]]))
