"""Entry point of `python -m vwlda`."""

from vwlda.cli import main

main()
