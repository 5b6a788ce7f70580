"""Tests of shell completion, through the environment variables that the completion scripts set."""

import os
import shlex
import shutil
import subprocess

import pytest

from tests.support import CLI_COMMAND, run_cli

requires_bash = pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs bash")


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("vwlda c", ["codebook", "classify", "check"]),
        ("vwlda extract --no-", ["--no-labels", "--no-resample", "--no-store-descriptors"]),
        ("vwlda fit --model ", ["lda", "bag", "author-topic", "constellation", "scene"]),
        ("vwlda evaluate photos --model lda --model c", ["constellation"]),
        ("vwlda run photos --method ", ["variational", "gibbs", "known"]),
        ("vwlda extract --descriptor d", ["dense-sift", "dinov2"]),
        ("vwlda extract --orientation ", ["upright", "any"]),
        ("vwlda similar --by p", ["parts"]),
    ],
)
def test_bash_completes_commands_flags_and_choices(command_line, expected):
    env = {"_VWLDA_COMPLETE": "complete_bash", "COMP_WORDS": command_line, "COMP_CWORD": str(command_line.count(" "))}
    assert run_cli(env=env).stdout.split() == expected


@pytest.mark.parametrize("command_line", ["vwlda run ./pho", "vwlda classify model.npz ", "vwlda run photos --labels "])
def test_zsh_completes_paths_as_files(command_line):
    assert run_cli(env={"_VWLDA_COMPLETE": "complete_zsh", "_TYPER_COMPLETE_ARGS": command_line}).stdout == "_files\n"


@requires_bash
def test_installed_bash_script_completes_choices_and_falls_back_to_paths(tmp_path):
    launcher = tmp_path / "vwlda"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(CLI_COMMAND)} "$@"\n')
    launcher.chmod(0o755)
    script = """
        vwlda --install-completion > /dev/null
        vwlda --show-completion | grep -q _VWLDA_COMPLETE
        source ~/.bashrc
        complete -p vwlda
        COMP_WORDS=(vwlda fit --method g) COMP_CWORD=3; _vwlda_completion vwlda; echo "choice:${COMPREPLY[*]}"
        COMP_WORDS=(vwlda fit wor) COMP_CWORD=2; _vwlda_completion vwlda; echo "path:${COMPREPLY[*]}"
    """
    env = os.environ | {"HOME": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-ec", script], env=env, text=True)
    # With `-o default`, bash completes file names if the function returns no candidates.
    assert output.splitlines() == ["complete -o default -F _vwlda_completion vwlda", "choice:gibbs", "path:"]
