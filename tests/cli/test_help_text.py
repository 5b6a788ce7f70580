"""Tests of the content of `--help` and of the modules that the command line imports."""

import re
import subprocess
import sys

import pytest
from typer.main import get_command

from vwlda.cli import run_command_line
from vwlda.cli.app import app
from vwlda.cli.commands import COMMANDS
from vwlda.options.extraction import DESCRIPTOR_NAMES
from vwlda.options.fitting import FIT_METHODS, MODEL_NAMES

NUMERICAL_LIBRARIES = {"numpy", "scipy", "numba", "cv2", "sklearn", "pyarrow", "PIL"}
TYPER_COMMANDS = get_command(app).commands


@pytest.fixture
def get_help(capsys, monkeypatch):
    """A function that returns the help that a command line prints at 80 columns, without color codes."""
    monkeypatch.setenv("COLUMNS", "80")

    def read_help(*arguments, expected_status=0):
        assert run_command_line(arguments) == expected_status
        return re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)

    return read_help


def list_imported_modules(*arguments):
    """Return the names of the modules that a new process has imported after it ran the command line `arguments`."""
    script = "import sys, vwlda.cli; assert not vwlda.cli.run_command_line(); print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return set(process.stderr.split())


def test_main_help_lists_every_command_in_a_panel(get_help):
    help_text = get_help("--help")
    assert set(re.findall(r"^[│|] (\w+)  ", help_text, re.MULTILINE)) == set(COMMANDS)
    assert help_text.index("Pipeline stages") < help_text.index(" extract  ") < help_text.index("Apply a model")
    assert get_help("-h") == get_help(expected_status=2) == help_text


@pytest.mark.parametrize("name", COMMANDS)
def test_command_help_shows_every_flag_and_a_valid_example(name, get_help):
    help_text = get_help(name, "-h")
    command = TYPER_COMMANDS[name]
    flags = {flag for option in command.params for flag in option.opts + option.secondary_opts if flag[0] == "-"}
    assert flags <= set(help_text.split())
    assert "…" not in help_text  # Rich truncates text that does not fit its column.

    example = " ".join(help_text.split(f"Example: vwlda {name}")[1].split())
    values = command.make_context(name, example.split()).params
    values.pop("as_json", None)
    COMMANDS[name].options_class(**values)


def test_run_help_describes_every_choice_and_the_default_fit(get_help):
    help_text = get_help("run", "--help")
    described = set(re.findall(r"^   ([a-z][\w-]+)  +[A-Z]", help_text, re.MULTILINE))
    assert described == {*MODEL_NAMES, *FIT_METHODS, *DESCRIPTOR_NAMES} - {"imported"}
    assert "The default fit is --model lda --method variational" in help_text
    assert help_text.index(" Gibbs sampling ") < help_text.index("--burn-in") < help_text.index(" Execution ")


def test_help_imports_no_numerical_library():
    modules = list_imported_modules("run", "--help")
    assert "rich" in modules
    assert not modules & NUMERICAL_LIBRARIES


def test_commands_do_not_import_rich(tmp_path):
    modules = list_imported_modules("sample", "-o", tmp_path / "bars.parquet", "--images", "2", "--bars")
    assert "numpy" in modules
    assert "rich" not in modules
