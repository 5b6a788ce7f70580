"""Measure the time until a report's first paint in Chromium, and the time to open its slowest view.

python -m benchmarks.report out/report.html
"""

import argparse
import shutil
import statistics
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

_OFFLINE_FLAGS = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
)
# Resolves to the page's clock, in seconds, after the next paint.
_AWAIT_PAINT_SCRIPT = (
    "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000))))"
)


def measure_views(browser: Browser, report: Path) -> dict[str, float]:
    """Return the seconds until the first screen is painted, and until each view is, by URL fragment."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto(report.absolute().as_uri(), wait_until="domcontentloaded")
    seconds = {"first screen": page.evaluate(_AWAIT_PAINT_SCRIPT)}
    for address in [*page.eval_on_selector_all("nav a", "links => links.map(link => link.hash)"), "#image/0"]:
        start = page.evaluate("address => (location.hash = address, performance.now() / 1000)", address)
        page.wait_for_selector(f'main[data-address="{address}"]')
        seconds[address] = page.evaluate(_AWAIT_PAINT_SCRIPT) - start
    page.close()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE_FLAGS.split())
        for report in options.reports:
            runs = [measure_views(browser, report) for _ in range(options.repeats)]
            medians = {view: statistics.median(run[view] for run in runs) for view in runs[0]}
            load_seconds = medians.pop("first screen")
            slowest = max(medians, key=medians.__getitem__)
            megabytes = report.stat().st_size / 1e6
            times = f"first screen in {load_seconds:.2f} s, {slowest} in {medians[slowest]:.2f} s"
            print(f"{report}: {megabytes:.1f} MB, {times}")


if __name__ == "__main__":
    main()
