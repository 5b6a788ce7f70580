"""The SVG plot of `tune`: one panel per metric against the number of parts, with one line per vocabulary size."""

import math
from collections.abc import Iterator
from typing import Any

from vwlda.segmentation.rendering.palette import get_part_colors

TuningRow = dict[str, Any]

# In pixels. The axes' edges are relative to their panel.
_PANEL_WIDTH, _PANEL_HEIGHT = 340, 310
_AXES_LEFT, _AXES_RIGHT, _AXES_TOP, _AXES_BOTTOM = 56, 322, 78, 262
_DASH_PATTERNS = ("none", "7 3", "2 3", "8 3 2 3")
_LINE_PALETTE_INDICES = (4, 5, 2, 6, 0, 1)  # The part colors with good contrast on white come first.
_SVG_STYLESHEET = (
    "text{font:12px system-ui,sans-serif;fill:#555e68;text-anchor:middle}"
    ".start{text-anchor:start}.end{text-anchor:end}.title{font-size:14px;font-weight:600;fill:#1b2127}"
    "line{stroke:#e3e6ea}.chosen{stroke:#1b2127;stroke-dasharray:3 3}polyline{fill:none;stroke-width:2}"
)


def render_tuning_plot(rows: list[TuningRow], best_row: TuningRow) -> str:
    """Return the SVG document for the result `rows` of `tune`, marking `best_row`, which must be one of them."""
    vocabulary_sizes = sorted({row["words"] for row in rows})
    if len(vocabulary_sizes) == 1:
        panels = [("Held-out perplexity (lower is better)", [row["perplexity"] for row in rows], "")]
    else:
        # Perplexities are comparable across vocabulary sizes only relative to their one-part baselines.
        percentages = [100 * row["perplexity"] / row["baseline_perplexity"] for row in rows]
        panels = [("Perplexity, as a share of one part's", percentages, "%")]
    panels.append(("Stability across seeds", [row["stability"] for row in rows], ""))
    if all(row["accuracy"] is not None for row in rows):
        panels.append(("Accuracy from parts alone", [100 * row["accuracy"] for row in rows], "%"))
    width, height = _PANEL_WIDTH * len(panels), _PANEL_HEIGHT + 22 * math.ceil(len(vocabulary_sizes) / 4)
    title = f"Recommended: --words {best_row['words']} --parts {best_row['parts']}"
    elements = [
        f'<svg class="vwlda" xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
        f'<title>{title}</title><style>{_SVG_STYLESHEET}</style><rect width="100%" height="100%" fill="#fff"/>',
        f'<text class="start title" x="16" y="26">{title}</text>',
    ]
    for index, panel in enumerate(panels):
        elements.append(f'<g transform="translate({index * _PANEL_WIDTH})">')
        elements += [*_render_panel(*panel, rows, best_row), "</g>"]
    for line_index, n_words in enumerate(vocabulary_sizes):
        x, y = _AXES_LEFT + 150 * (line_index % 4), _PANEL_HEIGHT + 4 + 22 * (line_index // 4)
        elements.append(_render_polyline([(x, y), (x + 28, y)], line_index))
        elements.append(f'<text class="start" x="{x + 34}" y="{y + 4}">{n_words:,} words</text>')
    return "\n".join([*elements, "</svg>\n"])


def _get_line_color(line_index: int) -> str:
    color_index = _LINE_PALETTE_INDICES[line_index] if line_index < len(_LINE_PALETTE_INDICES) else line_index + 1
    return f"#{get_part_colors(color_index + 1)[color_index].tobytes().hex()}"


def _render_polyline(points: list[tuple[float, float]], line_index: int) -> str:
    coordinates = " ".join(f"{x},{y}" for x, y in points)
    dashes = _DASH_PATTERNS[line_index % len(_DASH_PATTERNS)]
    return f'<polyline points="{coordinates}" stroke="{_get_line_color(line_index)}" stroke-dasharray="{dashes}"/>'


def _compute_axis_ticks(low: float, high: float) -> list[float]:
    """Return at least two ticks that enclose [`low`, `high`], spaced by 1, 2 or 5 times a power of ten."""
    span = max(high - low, 0.02 * abs(high)) or 1
    magnitude = 10 ** math.floor(math.log10(span / 4))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if span / (magnitude * factor) <= 5)
    last_index = math.ceil(high / step - 1e-6)
    return [step * index for index in range(min(math.floor(low / step + 1e-6), last_index - 1), last_index + 1)]


def _render_panel(
    title: str, values: list[float], unit: str, rows: list[TuningRow], best_row: TuningRow
) -> Iterator[str]:
    """Yield the SVG elements that plot `values`, one per row, against the part count on a logarithmic axis."""
    part_counts = sorted({row["parts"] for row in rows})
    ticks = _compute_axis_ticks(min(values), max(values))

    def compute_x(n_parts: int) -> float:
        log_range = math.log(part_counts[-1] / part_counts[0])
        fraction = math.log(n_parts / part_counts[0]) / log_range if log_range else 0.5
        return round(_AXES_LEFT + 8 + fraction * (_AXES_RIGHT - _AXES_LEFT - 16), 1)

    def compute_y(value: float) -> float:
        return round(_AXES_BOTTOM - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (_AXES_BOTTOM - _AXES_TOP), 1)

    yield f'<text class="start title" x="16" y="{_AXES_TOP - 18}">{title}</text>'
    yield f'<text x="{(_AXES_LEFT + _AXES_RIGHT) // 2}" y="{_AXES_BOTTOM + 34}">parts</text>'
    for tick in ticks:
        yield f'<line x1="{_AXES_LEFT}" x2="{_AXES_RIGHT}" y1="{compute_y(tick)}" y2="{compute_y(tick)}"/>'
        yield f'<text class="end" x="{_AXES_LEFT - 6}" y="{compute_y(tick) + 4}">{tick:,.7g}{unit}</text>'
    label_xs: list[float] = []  # The recommended count comes first, and overlapping labels are skipped.
    for n_parts in [best_row["parts"], *part_counts]:
        if all(abs(compute_x(n_parts) - label_x) > 20 for label_x in label_xs):
            label_xs.append(compute_x(n_parts))
            yield f'<text x="{label_xs[-1]}" y="{_AXES_BOTTOM + 17}">{n_parts}</text>'
    yield f'<line class="chosen" x1="{label_xs[0]}" x2="{label_xs[0]}" y1="{_AXES_TOP}" y2="{_AXES_BOTTOM}"/>'
    for line_index, n_words in enumerate(sorted({row["words"] for row in rows})):
        row_indices = [index for index, row in enumerate(rows) if row["words"] == n_words]
        points = [(compute_x(rows[index]["parts"]), compute_y(values[index])) for index in row_indices]
        yield _render_polyline(points, line_index)
        for index, (x, y) in zip(row_indices, points, strict=True):
            radius = 6 if rows[index] is best_row else 3
            yield f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{_get_line_color(line_index)}"/>'
