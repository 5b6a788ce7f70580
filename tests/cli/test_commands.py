"""End-to-end tests of the commands: their summaries, argument parsing and exit statuses."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import vwlda
from tests.support import read_numeric_columns, run_cli
from vwlda.cli import run_command_line
from vwlda.cli.commands import COMMANDS


@pytest.fixture
def run_in_process(capsys):
    """A function that runs a command line in this process, asserts success and returns its standard output."""

    def run_arguments(*arguments):
        exit_status = run_command_line(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert exit_status == 0, captured.err
        return captured.out

    return run_arguments


def test_stages_chain_and_record_their_provenance(run_in_process, scenes, tmp_path):
    paths = [tmp_path / name for name in ("features", "codebook.npz", "words.parquet", "model.npz", "predictions.csv")]
    features, codebook, words, model, predictions = paths
    output = run_in_process("extract", scenes, "-o", features)
    assert "3 classes: coast (15), forest (15), street (15)\n  Split: 36 train, 9 test" in output
    assert "Codebook of 90 words" in run_in_process("codebook", features, "-o", codebook, "--words", 90)
    assert "Words of 45 images" in run_in_process("words", features, "--codebook", codebook, "-o", words)
    gibbs_options = ["--method", "gibbs", "--chains", 2, "--iterations", 30, "--alpha", "0.1,0.2,0.3"]
    assert "2 chains" in run_in_process("fit", words, "-o", model, "--parts", 3, *gibbs_options)
    assert np.load(model)["alpha"].tolist() == [0.1, 0.2, 0.3]
    output = run_in_process("classify", model, features, "-o", predictions)
    assert "from parts alone" in output
    assert output.endswith("\nAccuracy 100.0%; mean per-class accuracy 100.0%\n")
    assert "Recommended: --words 90" in run_in_process("tune", words, "--parts", "2,4")
    output = run_in_process("evaluate", features, "--train-per-class", 3, "--repeats", 1, "--words", 30)
    assert "lda, parts alone" in output

    info = {path: json.loads(run_in_process("info", path, "--json")) for path in paths}
    assert [header["kind"] for header in info.values()] == ["features", "codebook", "words", "model", "predictions"]
    assert info[model]["made_from"] == info[words]["fingerprint"]
    assert info[words]["made_from"] == info[features]["fingerprint"]
    assert info[words]["codebook"] == info[codebook]["fingerprint"]
    info_lines = run_in_process("info", model).splitlines()
    assert "n_parts: 3" in info_lines
    assert "classes: coast, forest, street" in info_lines


def test_commands_print_their_summaries(run_in_process, scenes, finished_run, tmp_path):
    model, words = finished_run / "model.npz", finished_run / "words.parquet"
    output = run_in_process("classify", model, scenes / "street" / "street_003.jpg")
    assert output.splitlines()[1].split()[:2] == ["street_003.jpg", "street"]
    assert "8 parts in 45 images" in run_in_process("infer", model, words, "-o", tmp_path / "parts.csv")
    assert "Perplexity" in run_in_process("score", model, words)
    assert "coast/" in run_in_process("similar", model, words, "--to", "coast/coast_000.jpg")
    assert "Exported 45 images" in run_in_process("export", words, "-o", tmp_path / "words.ldac")
    output = run_in_process("sample", "-o", tmp_path / "sample.parquet", "--images", 5, "--words", 9, "--parts", 2)
    assert "Words of 5 images" in output


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("extract in -o out", {"store_descriptors": None, "descriptors": None, "strict": False, "max_side": 384}),
        ("extract in -o out --no-store-descriptors", {"store_descriptors": False}),
        ("extract in -o out --store-descriptors --strict", {"store_descriptors": True, "strict": True}),
        ("extract in -o out --descriptor color --descriptor sift", {"descriptors": ("color", "sift")}),
        ("extract in --output=out -j3 --bands 4,3,2", {"output": Path("out"), "jobs": 3, "bands": (4, 3, 2)}),
        ("extract -o out -- -in", {"images": Path("-in")}),
        ("run in -o out --no-labels --test-fraction .5", {"no_labels": True, "test_fraction": 0.5}),
        ("words in --codebook c.npz -o out", {"codebook": Path("c.npz")}),
        ("tune in", {"parts": None, "words": None}),
        ("tune in --parts 2,4 --parts 8 -o a.svg", {"parts": (2, 4, 8), "plot": Path("a.svg")}),
        ("evaluate in --train-per-class 2 --model bag --model lda", {"models": ("bag", "lda")}),
        ("sample -o out --images 2 --model scene --length 1.5", {"model": None, "model_name": "scene", "length": 1.5}),
        ("sample m.npz -o out --images 2", {"model": Path("m.npz"), "model_name": None}),
    ],
)
def test_arguments_are_parsed_into_options(command_line, expected, monkeypatch):
    name, *arguments = command_line.split()

    def raise_with_keywords(**keywords):
        raise RuntimeError(keywords)

    monkeypatch.setitem(vars(vwlda), name, raise_with_keywords)
    with pytest.raises(RuntimeError) as raised:
        run_command_line([name, *arguments])
    options = COMMANDS[name].options_class(**raised.value.args[0])
    assert {key: getattr(options, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("command_line", "expected_status", "message"),
    [
        ("fit x -o m.npz --parts 0", 2, "--parts is 0"),
        ("fit x -o m.npz --parts many", 2, "'--parts'"),
        ("fit x -o m.npz --alpha -1", 2, "--alpha is -1"),
        ("fit x -o m.npz --beta nan", 2, "--beta is nan"),
        ("fit x -o m.npz --beta a", 2, "--beta is 'a'"),
        ("fit x -o m.npz --model [/b]", 2, "--model is '[/b]'; give one of lda, bag"),
        ("fit x -o m.npz --[red]y", 2, "--[red]y"),
        ("fit x", 2, "(see `vwlda fit --help`)"),
        ("[bold]fit", 2, "No such command '[bold]fit'"),
        ("extract . -o f --descriptor surf", 2, "give one of dense-sift"),
        ("extract . -o f", 1, "no images"),
        ("classify m.npz . -o p.xlsx", 2, ".csv or .parquet"),
        ("classify m.npz .", 1, "m.npz does not exist"),
        ("info [red]:smile:[/b]\x1b", 1, "[red]:smile:[/b]\\x1b"),
    ],
)
def test_errors_print_one_plain_line(command_line, expected_status, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_command_line(command_line.split()) == expected_status
    stdout, stderr = capsys.readouterr()
    assert (stdout, len(stderr.splitlines())) == ("", 1)
    assert stderr.startswith("Error: ")
    assert message in stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "expected_status", "message"),
    [
        (KeyboardInterrupt(), 130, ""),
        (MemoryError(), 1, "Out of memory"),
        (PermissionError(13, "Permission denied", "a.npz"), 1, "a.npz: Permission denied"),
    ],
)
def test_system_errors_map_to_exit_statuses(error, expected_status, message, monkeypatch, capsys):
    def raise_error(**keywords):
        raise error

    monkeypatch.setitem(vars(vwlda), "info", raise_error)
    assert run_command_line(["info", "a.npz"]) == expected_status
    assert message in capsys.readouterr().err


def test_process_exits_with_the_status_of_the_command():
    assert run_cli("--version").stdout == f"vwlda {vwlda.__version__}\n"
    assert run_cli("fit", expected_exit_code=2).stderr.startswith("Error: Missing argument")


def test_generic_cpu_without_writable_cache_gives_the_same_results(scenes, finished_run, tmp_path):
    package = tmp_path / "vwlda"
    shutil.copytree(Path(vwlda.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not apply to root, but no user can create a directory at the path of a file.
    for directory in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (directory / "__pycache__").touch()
    home = str(package / "__pycache__" / "home")
    env = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": "", "HOME": home, "XDG_CACHE_HOME": home}
    process = run_cli("run", scenes, "-o", "out", "--words", 200, "--parts", 8, env=env, cwd=tmp_path)
    assert process.stderr.count("Compiling") == 1
    assert not list(tmp_path.rglob("*.nbi"))
    for name in ("codebook.npz", "words.parquet"):
        assert (tmp_path / "out" / name).read_bytes() == (finished_run / name).read_bytes()
    expected = read_numeric_columns(finished_run / "predictions.csv", "p_")
    np.testing.assert_allclose(read_numeric_columns(tmp_path / "out" / "predictions.csv", "p_"), expected, atol=1e-3)
