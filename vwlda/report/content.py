"""The entry point of the report, which builds the page's JSON content within a size limit and writes the file.

The statistics are built first, and the remaining bytes go to previews, maps and thumbnails (see `budget`). The JSON is
private to assets/content.js. It refers to an image by its *page index*, which is its index among the listed images.
"""

from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment

from vwlda import __version__
from vwlda.images.ids import escape_file_name, make_absolute_path
from vwlda.io.formats.file_types import REPORT_GENERATOR_TAG
from vwlda.io.formats.names_file import MAX_LEGEND_NAME_LENGTH, format_model_tag
from vwlda.io.formats.outputs import write_atomically
from vwlda.io.loaders.source_images import SourceImageResolver
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.report.budget import MAP_BUDGET_FRACTION, AssetBudget
from vwlda.report.classes import pack_class_profiles, summarize_classes, summarize_confusion_matrix
from vwlda.report.data import ReportData
from vwlda.report.fit import summarize_model_fit, summarize_word_distributions
from vwlda.report.image_columns import build_image_columns
from vwlda.report.image_encoding import SPRITE_SHEET_COLUMNS, THUMBNAILS_PER_SHEET, get_relative_path_parts
from vwlda.report.packing import MISSING_INDEX, measure_json_size, pack_integers, truncate_to_bytes
from vwlda.report.parts import summarize_categories, summarize_label_set, summarize_parts
from vwlda.report.previews import PreviewRenderer
from vwlda.report.row_assets import render_row_assets
from vwlda.report.selection import select_listed_images
from vwlda.segmentation.legend import Legend
from vwlda.segmentation.rendering.palette import PALETTE_SIZE, get_part_colors, is_light_color

MAX_LISTED_IMAGES = 50_000
_MAX_CONTENT_BYTES = 14_600_000  # Of JSON. With the scripts, the file stays under 15 MB.
_MIN_ASSET_BYTES = 1_500_000  # Reserved for previews, maps and thumbnails.
# The scripts are concatenated into one scope, so top-level code may only use earlier ones. The last renders the page.
_SCRIPT_NAMES = (
    *("utils", "content", "elements", "names", "label_maps", "previews", "cards", "charts", "words", "scatter_plot"),
    *(f"views/{name}" for name in ("overview", "concepts", "image", "images", "map", "checks", "classes", "fit")),
    "navigation",
)


def write_html_report(
    output_path: Path, data: ReportData, dataset: WordDataset, legend: Legend, image_root: Path | None = None
) -> dict[str, Any]:
    """Write the report to `output_path`, and return the summary of the `report` command.

    `image_root` overrides the image directory that `dataset` records. If it is given and some source images fail to
    load while no preview is rendered, a `VwldaError` is raised.
    """
    resolver = SourceImageResolver.from_image_root(image_root, dataset.image_root, dataset.codebook)
    budget = AssetBudget(data)
    word_distributions = None if resolver else summarize_word_distributions(data.model_file.model, data.recovery)
    max_listed = MAX_LISTED_IMAGES
    while True:
        listed_images = select_listed_images(data, budget.image_indices, max_listed)
        page_indices = np.full(budget.n_images, MISSING_INDEX)
        page_indices[listed_images] = np.arange(len(listed_images))
        content = _build_base_content(data, dataset, legend, listed_images, page_indices)
        content["wordDistributions"] = word_distributions
        asset_bytes = _MAX_CONTENT_BYTES - measure_json_size(content)
        if asset_bytes >= _MIN_ASSET_BYTES or len(listed_images) <= len(budget.image_indices):
            break
        # Very long file names have used up the reserve, so list fewer images.
        max_listed = max(len(listed_images) * 4 // 5, len(budget.image_indices))

    has_thumbnails = "thumbnails" in dataset.columns
    thumbnail_images = budget.select_thumbnail_images(listed_images, asset_bytes if has_thumbnails else 0)
    request, max_preview_bytes = budget.build_render_request(thumbnail_images, asset_bytes)
    row_assets = render_row_assets(data.model_file, dataset, data.window_results, resolver, request)
    renderer = PreviewRenderer(budget, dataset, row_assets, resolver, max_preview_bytes)
    previews = renderer.render_previews(page_indices)
    listed_ids = data.image_results.rows.ids[listed_images]
    errors = {listed_ids[preview["image"]]: preview["error"] for preview in previews if preview["error"]}
    if resolver:
        has_jpeg = any(preview["jpeg"] for preview in previews)
        resolver.report_image_errors(errors, is_fatal=bool(image_root) and not has_jpeg)
    content["runStats"] = summarize_model_fit(data, dataset, row_assets, page_indices)
    asset_bytes -= measure_json_size(content["runStats"])
    sheets, sheet_images = renderer.render_sprite_sheets(thumbnail_images)
    content |= _trim_assets_to_budget(previews, sheets, page_indices[sheet_images], asset_bytes)

    n_embedded = sum(bool(preview["jpeg"]) and not preview["bounds"] for preview in content["previews"])
    # The path reveals directory names, so the page holds it only if the browser has files to load.
    linked_root = resolver.root if resolver and n_embedded < len(listed_images) else None
    content["sourceFiles"] = {
        "hasImageRoot": resolver is not None,
        "relativePathParts": get_relative_path_parts(output_path, linked_root),
        "errorCount": len(errors),
        "skippedCount": len(dataset.skip_reasons),
        "hasPositions": "positions" in dataset.columns,
    }
    html = _render_html(content)
    with write_atomically(output_path, "report") as temp_path:
        temp_path.write_bytes(html)
    return {
        "n_images": budget.n_images,
        "n_shown": len(listed_images),
        "n_pictures": n_embedded,
        "n_parts": data.model_file.model.n_parts,
        "bytes": len(html),
        "not_drawn": errors,
        "skipped": dataset.skip_reasons,
    }


def _build_base_content(
    data: ReportData, dataset: WordDataset, legend: Legend, listed_images: np.ndarray, page_indices: np.ndarray
) -> dict[str, Any]:
    """Return the JSON entries that need no further pass over `dataset`."""
    family_id, n_objects = data.model_file.model_family_id, legend.objects.n_labels
    colors = get_part_colors(PALETTE_SIZE)
    palette = zip(colors, is_light_color(colors), strict=True)
    cluster_ids = data.clusters.cluster_ids if data.clusters else None
    return {
        "title": escape_file_name(make_absolute_path(dataset.image_root or dataset.path).name),
        "version": __version__,
        "palette": [(f"#{rgb.tobytes().hex()}", bool(is_light)) for rgb, is_light in palette],
        "modelTags": {level: format_model_tag(family_id, level, n_objects) for level in ("object", "part")},
        "maxNameLength": MAX_LEGEND_NAME_LENGTH,
        "images": build_image_columns(data, listed_images, page_indices),
        "objects": summarize_label_set(data, legend.objects, page_indices),
        "parts": summarize_parts(data, legend.parts, page_indices),
        "clusters": [] if cluster_ids is None else summarize_categories(data, cluster_ids, int(cluster_ids.max()) + 1),
        "classes": summarize_classes(data),
        "classProfiles": pack_class_profiles(data.model_file),
        "confusionCells": summarize_confusion_matrix(data),
    }


def _trim_assets_to_budget(
    previews: list[dict[str, Any]], sheets: list[str], sheet_page_indices: np.ndarray, max_bytes: int
) -> dict[str, Any]:
    """Return the JSON entries for as many of the `previews` and sprite `sheets` as fit `max_bytes`.

    `AssetBudget` plans with estimated sizes, so the actual assets may not fit. Those with the lowest priority, which
    come last, are dropped. `sheet_page_indices` has the image of each thumbnail in `sheets`.
    """
    n_maps = len(truncate_to_bytes([preview["map"] for preview in previews], MAP_BUDGET_FRACTION * max_bytes))
    previews = previews[:n_maps] + [preview | {"map": None} for preview in previews[n_maps:]]
    previews = [preview for preview in previews if preview["jpeg"] or preview["map"] or preview["error"]]
    previews = truncate_to_bytes(previews, max_bytes)
    sheets = truncate_to_bytes(sheets, max_bytes - measure_json_size(previews))
    images = pack_integers(sheet_page_indices[: len(sheets) * THUMBNAILS_PER_SHEET])
    return {"previews": previews, "sprites": {"sheets": sheets, "columnCount": SPRITE_SHEET_COLUMNS, "images": images}}


def _render_html(content: dict[str, Any]) -> bytes:
    """Return the UTF-8 page with its style sheet, its scripts and `content`, which must not contain NaN or infinity."""
    environment = Environment(autoescape=True, keep_trailing_newline=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    template = environment.from_string(_read_asset("page.html"))
    script = "\n".join(_read_asset(f"{name}.js") for name in _SCRIPT_NAMES)
    style = _read_asset("page.css")
    return template.render(generator_tag=REPORT_GENERATOR_TAG, content=content, style=style, script=script).encode()


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(f"assets/{name}").read_text(encoding="utf-8")
