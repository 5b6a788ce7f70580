"""Fixtures for the report's tests: a Chromium page, and a report that many tests share."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import vwlda
from tests.report.support import (
    DESKTOP_VIEWPORT,
    HTML_INJECTION_TEXT,
    copy_parquet_with_columns,
    find_executable_or_skip,
    read_parquet_column,
    read_report_content,
)

CHROMIUM_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)


@dataclass(frozen=True)
class MislabelledReport:
    path: Path
    url: str
    content: dict
    words_path: Path
    mislabelled_ids: list[str]


@pytest.fixture(scope="package")
def chromium():
    from playwright.sync_api import sync_playwright

    executable = find_executable_or_skip("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(chromium):
    """Yield a page with empty storage. Fail the test on a script error, a console message or a network request."""
    # The scale factor leaves the layout unchanged, and saves most of the rasterization.
    context = chromium.new_context(viewport=DESKTOP_VIEWPORT, device_scale_factor=0.25)
    page = context.new_page()
    page.set_default_timeout(30_000)
    errors = []

    def record_console_message(message):
        if "ERR_FILE_NOT_FOUND" not in message.text:
            errors.append(message.text)

    def record_network_request(request):
        if not request.url.startswith(("file:", "blob:", "data:")):
            errors.append(request.url)

    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", record_console_message)
    page.on("request", record_network_request)
    yield page
    context.close()
    assert not errors


@pytest.fixture(scope="package")
def report(finished_run, tmp_path_factory):
    """Return a report whose coast test images are labelled "street", and which has markup in all user-supplied text."""
    directory = tmp_path_factory.mktemp("report")
    source_path = finished_run / "words.parquet"
    labels, ids, splits = (read_parquet_column(source_path, name) for name in ("label", "image", "split"))
    mislabelled_rows = [row for row, label in enumerate(labels) if (label, splits[row]) == ("coast", "test")]
    labels = ["street" if row in mislabelled_rows else label for row, label in enumerate(labels)]
    labels[-1] = ids[-1] = HTML_INJECTION_TEXT
    words_path = copy_parquet_with_columns(source_path, directory / "words.parquet", label=labels, image=ids)
    names_path = directory / "names.csv"
    names_path.write_text(f"2\t{HTML_INJECTION_TEXT}\n5\tsky\nobject 1\t{HTML_INJECTION_TEXT}\n")
    path = directory / "report.html"
    vwlda.write_report(finished_run / "model.npz", words_path, path, names=names_path)
    mislabelled_ids = [ids[row] for row in mislabelled_rows]
    return MislabelledReport(path, path.as_uri(), read_report_content(path), words_path, mislabelled_ids)
