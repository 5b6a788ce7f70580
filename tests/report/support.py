"""Helpers that read a report's JSON, drive its page in a browser, and edit Parquet tables."""

import base64
import json
import os
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

HTML_INJECTION_TEXT = '</script><img src=x onerror="window.ran=1">&amp;'
PHONE_VIEWPORT = {"width": 390, "height": 700}
DESKTOP_VIEWPORT = {"width": 1280, "height": 800}

# The routes without an argument that every report has, and the content key that each indexed route refers to.
_LIST_ROUTES = ("overview", "objects", "parts", "groups", "images", "classes", "fit")
_CHECK_ROUTES = ("checks", "odd", "copies", "doubted")
_INDEXED_ROUTES = {
    "object": "objects",
    "part": "parts",
    "group": "clusters",
    "image": "ids",
    "class": "classes",
    "cell": "confusionCells",
}
# These strings appear in the markup if a script renders a missing or invalid value.
_INVALID_VALUE_PATTERN = re.compile(r"undefined|NaN|null|\[object|Infinity|false")

# Sets the URL fragment, and resolves with the heading once that view is rendered.
_OPEN_VIEW_SCRIPT = """async (fragment) => {
    location.hash = fragment;
    const deadline = performance.now() + 30000;
    while (document.querySelector("main").dataset.address !== location.hash) {
        if (performance.now() > deadline) throw new Error(`${fragment} was not rendered within 30 s`);
        await new Promise((resolve) => setTimeout(resolve));
    }
    return document.querySelector("h1").innerText;
}"""
_INSPECT_VIEWS_SCRIPT = rf"""async (fragments) => {{
    const openView = {_OPEN_VIEW_SCRIPT};
    const tabFragments = Array.from(document.querySelectorAll("nav a"), (link) => link.hash);
    const views = [];
    for (const fragment of new Set([...fragments, ...tabFragments])) {{
        const heading = await openView(fragment);
        const markup = document.querySelector("main").innerHTML.replace(/blob:null|base64,[^"]*| d="[-\d., MZ]*"/g, "");
        views.push([fragment, heading, markup, document.documentElement.scrollWidth]);
    }}
    return views;
}}"""


def _unpack_array(node):
    if "dtype" not in node:
        return node
    values = np.frombuffer(base64.b64decode(node["data"]), node["dtype"]).astype(int)
    return values.reshape(-1, node["width"]) if node["width"] > 1 else values


def read_report_content(report_path):
    """Return the JSON of a report, with packed arrays decoded and the image IDs added as `ids`."""
    text = re.search(r'type="application/json">(.*?)</script>', report_path.read_text(encoding="utf-8"))[1]
    content = json.loads(text, object_hook=_unpack_array)
    directories, file_names = content["images"]["directory"], content["images"]["fileName"]
    ids = [directories["categories"][code] + name for code, name in zip(directories["codes"], file_names, strict=True)]
    return content | {"ids": ids}


def list_embedded_images(report_path):
    """Return the indices of the images whose JPEG the report embeds."""
    return {preview["image"] for preview in read_report_content(report_path)["previews"] if preview["jpeg"]}


def decode_run_lengths(encoded_map):
    return np.repeat(encoded_map["values"], encoded_map["lengths"]).reshape(encoded_map["size"][::-1])


def find_executable_or_skip(*names):
    """Return the path of the first of `names` on PATH. If there is none, skip the test, or fail it in CI."""
    executable = next(filter(None, map(shutil.which, names)), None)
    if not executable:
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test(f"{names[0]} is not on PATH")
    return executable


def wait_for_view(page, fragment_prefix):
    """Wait for a view whose URL fragment starts with `fragment_prefix`, and return its heading."""
    page.wait_for_selector(f'main[data-address^="{fragment_prefix}"]')
    return page.inner_text("h1")


def open_view(page, fragment):
    """Navigate to `fragment` without reloading, and return the view's heading."""
    return page.evaluate(_OPEN_VIEW_SCRIPT, fragment)


def assert_all_views_render(page, report_path):
    """Assert that every type of view renders without invalid values and without overflowing a phone's width."""
    content = read_report_content(report_path)
    fragments = [f"#{route}" for route in (*_LIST_ROUTES, *_CHECK_ROUTES, "images/part-0")]
    for route, key in _INDEXED_ROUTES.items():
        if content[key]:
            fragments += [f"#{route}/0", f"#{route}/{len(content[key]) - 1}"]
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto(report_path.as_uri())
    for fragment, heading, markup, scroll_width in page.evaluate(_INSPECT_VIEWS_SCRIPT, fragments):
        assert heading != "No such page", fragment
        assert not _INVALID_VALUE_PATTERN.findall(markup), fragment
        assert scroll_width <= PHONE_VIEWPORT["width"], fragment


def get_card_titles(cards):
    return cards.evaluate_all("cards => cards.map(card => card.title)")


def copy_parquet_with_columns(source_path, output_path, **columns):
    """Copy a Parquet table to `output_path` with the values of `columns` replaced, and return that path."""
    table = pq.read_table(source_path)
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values, table[name].type))
    pq.write_table(table, output_path)
    return output_path


def read_parquet_column(path, name):
    return pq.read_table(path, columns=[name])[name].to_pylist()
