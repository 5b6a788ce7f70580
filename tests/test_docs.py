"""Tests of the manual: its examples run, its links resolve, and its command reference matches the options."""

import os
import re
import shlex
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest
from typer.main import get_command

from tests.conftest import copy_scenes
from vwlda.cli import run_command_line
from vwlda.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND_REFERENCE = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
TYPER_COMMANDS = get_command(app).commands
# The examples can refer to CLASS/CLASS_000.jpg to CLASS/CLASS_005.jpg, for the classes coast, forest and street.
IMAGES_PER_CLASS = 6


def find_flags(text):
    return set(re.findall(r"(?<![\w#-])--?[a-z][a-z-]*", text))


def find_examples(page):
    """Return `(language, code)` for the code blocks of `page` that are tagged sh or python. bash blocks are not run."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def is_plain_command(line):
    """Return whether `line` is a `vwlda` command that uses no shell feature other than quoting and comments."""
    return line.startswith("vwlda ") and not re.search(r"[|&;<>()$`*?~\[{]", line.partition(" #")[0])


def run_shell_example(code):
    """Run the plain `vwlda` lines of `code` in this process, which avoids their startup time, and the rest in `sh`."""
    for is_plain, lines in groupby(code.replace("\\\n", "").splitlines(), is_plain_command):
        if is_plain:
            for line in lines:
                assert run_command_line(shlex.split(line, comments=True)[1:]) == 0, line
        else:
            subprocess.run(["sh", "-ec", "\n".join(lines)], check=True)


@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    for name in ("photos", "sample_images"):
        copy_scenes(tmp_path / name, IMAGES_PER_CLASS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {}
    for language, code in find_examples(page):
        if language == "python":
            exec(code, namespace)
        else:
            run_shell_example(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_reference_lists_every_command_and_option():
    documented_flags = find_flags(COMMAND_REFERENCE)
    for name, command in TYPER_COMMANDS.items():
        assert f"| `{name} " in COMMAND_REFERENCE
        for parameter in command.params:
            flags = {*parameter.opts, *parameter.secondary_opts}
            assert parameter.param_type_name == "argument" or flags & documented_flags, flags


def test_reference_lists_only_existing_flags():
    parameters = [parameter for command in (get_command(app), *TYPER_COMMANDS.values()) for parameter in command.params]
    flags = {flag for parameter in parameters for flag in parameter.opts + parameter.secondary_opts}
    assert find_flags(COMMAND_REFERENCE) - flags <= {"--help", "-h"}
