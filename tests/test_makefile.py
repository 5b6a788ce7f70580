"""The Makefile passes any directory name unchanged. A stub of vwlda records its arguments."""

import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

VWLDA_STUB = """#!/bin/sh
printf '%s\\n' "$@" >> calls
[ "$1" = extract ] && mkdir -p "$3" && touch "$3/manifest.json" && exit
while [ $# -gt 0 ]; do [ "$1" = -o ] && touch "$2"; shift; done
"""


@pytest.fixture
def run_make(tmp_path):
    project = tmp_path / "my project"
    (project / ".venv/bin").mkdir(parents=True)
    shutil.copy(Path(__file__).parent.parent / "Makefile", project)
    for name in ("pyproject.toml", "requirements.lock", ".venv/.installed", "calls"):
        (project / name).touch()
    (project / ".venv/bin/vwlda").write_text(VWLDA_STUB)
    (project / ".venv/bin/vwlda").chmod(0o755)

    def invoke_make(*arguments):
        # An enclosing `make test` must not pass on its variables.
        process = subprocess.run(["env", "-u", "MAKEFLAGS", "make", *arguments], cwd=project, capture_output=True)
        output_directories = [str(path.parent.relative_to(project)) for path in project.rglob("report.html")]
        return process.stderr.decode(), (project / "calls").read_text("utf-8").splitlines(), output_directories

    return invoke_make


@pytest.mark.parametrize(
    ("images", "expected_directory"),
    [
        ("my photos/", "my_photos"),
        ("Anna's photos", "Anna_s_photos"),
        ("a/photos (1)", "photos__1_"),
        ("12:30", "12_30"),
        ("100%", "100_"),
        ("cost$5", "cost_5"),
        ("R&D", "R_D"),
        ('#1; "best" `of` *[2]=\\', "_1___best___of____2___"),
        ("-été, 山", "-été,_山"),
    ],
)
def test_any_directory_name_is_passed_unchanged(run_make, images, expected_directory):
    errors, calls, output_directories = run_make(f"IMAGES={images}", "FIT=--alpha '0.1'")
    assert (errors, output_directories) == ("", [f"build/{expected_directory}"])
    assert images in calls and "0.1" in calls


@pytest.mark.parametrize("output", ["my results", "R&D", "a:b", "cost$5", "100%"])
def test_unsupported_output_name_is_rejected(run_make, output):
    errors, calls, _ = run_make(f"OUT={output}")
    assert f"OUT={output} contains" in errors
    assert calls == []
