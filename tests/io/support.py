"""Paths of the files that released versions wrote. Never regenerate them: a new format gets a new directory."""

from pathlib import Path

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"
FORMAT_2 = FORMAT_1.with_name("2")
FORMAT_3 = FORMAT_1.with_name("3")
