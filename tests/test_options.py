"""Tests that each option, declared once, reaches the command line, the Python API and the type checker."""

import inspect
import re
import subprocess
import sys
from dataclasses import MISSING
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import vwlda
from vwlda.cli.app import app
from vwlda.cli.commands import COMMANDS
from vwlda.options.evaluation import TuneOptions
from vwlda.options.fitting import FitSettings

TYPER_COMMANDS = get_command(app).commands

# mypy analyzes only the modules that determine the signatures of `fit` and `run`, and not the numerical libraries.
MYPY_CONFIG = """
[mypy]
follow_imports = skip
no_site_packages = True
[mypy-vwlda,vwlda.options.*,vwlda.pipeline,vwlda.pipeline.run,vwlda.pipeline.fit,vwlda.pipeline.fit.command]
follow_imports = silent
"""


def get_parameter_names(command_name):
    function = getattr(vwlda, COMMANDS[command_name].function_name or command_name)
    return set(inspect.signature(function).parameters)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_and_function_have_the_same_options(name):
    assert {parameter.name for parameter in TYPER_COMMANDS[name].params} - {"as_json"} == get_parameter_names(name)


def test_run_accepts_every_option_of_its_stages():
    stage_options = set().union(*map(get_parameter_names, ("extract", "codebook", "words", "fit")))
    assert stage_options - get_parameter_names("run") == {"features", "codebook", "input"}


def test_evaluate_accepts_the_model_options():
    assert {"tiles", "chains", "burn_in", "alpha", "objects"} <= get_parameter_names("evaluate")


def test_strings_and_numbers_convert_to_equal_options():
    assert FitSettings(alpha="1, 2") == FitSettings(alpha=np.array([1, 2])) == FitSettings(alpha=(1.0, 2.0))
    assert type(FitSettings(parts=np.int64(3)).parts) is int
    assert TuneOptions("~", parts=("2,4", "8")).parts == TuneOptions("~", parts=[2, 4, 8]).parts == (2, 4, 8)
    assert TuneOptions("~").input == Path.home()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": "x"}, "--alpha is 'x'"),
        ({"alpha": ","}, "--alpha is ','"),
        ({"burn_in": -1}, "--burn-in is -1"),
        ({"parts": 1.5}, "--parts is 1.5; give a whole number"),
        ({"start": "warm"}, "--start is 'warm'; give one of clusters, random"),
    ],
)
def test_invalid_value_is_reported_with_its_flag(options, message):
    with pytest.raises(vwlda.SettingError, match=message):
        FitSettings(**options)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_rejects_a_value_of_another_type(name):
    options_class = COMMANDS[name].options_class
    option_fields = options_class.get_option_fields()
    required = {option.name: 1 if option.type is int else "a" for option in option_fields if option.default is MISSING}
    for option in option_fields:
        with pytest.raises(vwlda.SettingError, match=r"^[-A-Za-z]+ is of type object; give [^\n]{6,90}\.$"):
            options_class(**required | {option.name: object()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strict": "false"}, "--strict is 'false'; give True or False."),
        ({"parts": True}, "--parts is True; give a whole number."),
        ({"parts": (4, 8)}, "--parts is (4, 8); give a whole number."),
        ({"max_side": None}, "--max-side is None; give a whole number."),
        ({"test_fraction": "0.2"}, "--test-fraction is '0.2'; give a number."),
        ({"label_column": 2}, "--label-column is 2; give a string."),
        ({"method": ["gibbs"]}, "--method is ['gibbs']; give one of variational, gibbs, known."),
        ({"descriptors": [1]}, "--descriptor is [1]; give a name or a list of names."),
        ({"output": None}, "--output is None; give a path."),
        ({"images": np.zeros((300, 300))}, "IMAGES is of type ndarray; give a path."),
        ({"images": list(range(1000))}, "IMAGES is [0, 1, 2, 3, 4, 5, ...]; give a path."),
    ],
)
def test_value_of_another_type_is_described_briefly(options, message):
    with pytest.raises(vwlda.SettingError) as error:
        vwlda.run(**{"images": "a", "output": "b"} | options)
    assert str(error.value) == message


def test_load_validates_its_arguments():
    with pytest.raises(vwlda.SettingError, match="MODEL is None; give a path"):
        vwlda.load(None)
    with pytest.raises(vwlda.SettingError, match="--jobs is '2'; give a whole number"):
        vwlda.load("model.npz", jobs="2")


def test_mypy_checks_the_keywords_of_api_functions(tmp_path):
    calls = ['fit("a", "b", parts=3, alpha=[1, 2])', 'fit("a", "b", prats=3)', 'run("a", "b", parts="3")', 'fit("a")']
    script, config = tmp_path / "script.py", tmp_path / "mypy.ini"
    script.write_text("\n".join(["import vwlda", *(f"vwlda.{call}" for call in calls)]))
    config.write_text(MYPY_CONFIG)
    command = [sys.executable, "-m", "mypy", "--config-file", config, "--cache-dir", tmp_path / "cache", script]
    process = subprocess.run(command, cwd=Path(vwlda.__file__).parent.parent, capture_output=True, text=True)
    errors = re.findall(r":(\d+): error: .*\[([a-z-]+)\]$", process.stdout, re.MULTILINE)
    assert errors == [("3", "call-arg"), ("4", "arg-type"), ("5", "call-arg")], process.stdout + process.stderr
