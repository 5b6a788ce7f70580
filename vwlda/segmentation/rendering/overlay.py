"""Encoders for one label map: a PNG that stores the label ids, and a JPEG overlay for viewing."""

import io
from collections.abc import Iterator

import cv2
import numpy as np
from PIL import Image

from vwlda.segmentation.blocks import map_local_labels
from vwlda.segmentation.label_map import NODATA_LABEL
from vwlda.segmentation.legend import LabelSet
from vwlda.segmentation.rendering.palette import get_label_colors, is_light_color

NODATA_LABEL_UINT16 = 65535  # nodata in a 16-bit map; an 8-bit map uses NODATA_LABEL
_OVERLAY_ALPHA = 0.42  # the opacity of the label colors
_MIN_LABEL_CLEARANCE = 0.025  # A label whose anchor has less clearance gets no text.
_ANCHOR_GRID_SIZE = 80  # Anchors are found on the map subsampled to about this many pixels per side.
_MIN_ANNOTATED_IMAGE_SIZE = 90  # pixels. Text would hide too much of a smaller image.
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def encode_label_png(local_labels: np.ndarray, label_ids: np.ndarray, label_set: LabelSet) -> bytes:
    """Encode `label_ids[local_labels]` as a PNG.

    It is 8-bit with a palette and transparent nodata if all labels and any nodata fit, and otherwise 16-bit.
    """
    n_labels = label_set.n_labels
    is_8bit = n_labels < 256 or (n_labels == 256 and local_labels.max() < NODATA_LABEL)
    nodata_value = np.uint8(NODATA_LABEL) if is_8bit else np.uint16(NODATA_LABEL_UINT16)
    labels = map_local_labels(local_labels, label_ids, nodata_value)
    image = Image.fromarray(labels)
    if is_8bit:
        image.putpalette(get_label_colors(label_set, 256).tobytes())
        if n_labels <= NODATA_LABEL and labels.max() == NODATA_LABEL:
            image.info["transparency"] = NODATA_LABEL
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def render_overlay_jpeg(
    local_labels: np.ndarray, label_ids: np.ndarray, label_set: LabelSet, gray: np.ndarray
) -> bytes:
    """Tint the `gray` image by `label_ids[local_labels]`, draw white boundaries and label names, and encode it."""
    height, width = local_labels.shape
    # Local labels that share an id are merged, so that no boundary is drawn between them.
    unique_ids, unique_indices = np.unique(label_ids, return_inverse=True)
    nodata_index = local_labels.dtype.type(len(unique_ids))
    labels = map_local_labels(local_labels, unique_indices, nodata_index)
    colors = get_label_colors(label_set, label_set.n_labels)[unique_ids]
    canvas = cv2.merge([map_local_labels(local_labels, bgr, np.uint8(0)) for bgr in colors[unique_indices].T[::-1]])
    cv2.addWeighted(canvas, _OVERLAY_ALPHA, cv2.merge([gray] * 3), 1 - _OVERLAY_ALPHA, 0, canvas)
    side = round((width * height) ** 0.5)
    line_mask = cv2.dilate(_compute_boundary_mask(labels).view(np.uint8), np.ones((1 + side // 1200,) * 2, np.uint8))
    cv2.add(canvas, np.full(4, 255.0), canvas, line_mask | (labels == nodata_index))  # saturates to white

    step = max(1, side // _ANCHOR_GRID_SIZE)
    text_height = max(13, min(side // 30, 30), side // 100)
    for label, x, y, clearance in _iter_label_anchors(np.ascontiguousarray(labels[::step, ::step])):
        if clearance >= _MIN_LABEL_CLEARANCE and label != nodata_index and side >= _MIN_ANNOTATED_IMAGE_SIZE:
            name = label_set.names.get(int(unique_ids[label]), str(unique_ids[label]))
            _draw_text_box(canvas, name, (round(x * width), round(y * height)), colors[label], text_height)
    return cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def _compute_boundary_mask(labels: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels whose right or lower neighbor has a different label."""
    is_boundary = np.zeros(labels.shape, bool)
    is_boundary[:, :-1] = labels[:, 1:] != labels[:, :-1]
    is_boundary[:-1] |= labels[1:] != labels[:-1]
    return is_boundary


def _iter_label_anchors(labels: np.ndarray) -> Iterator[tuple[int, float, float, float]]:
    """Yield (label, x, y, clearance) for each value in a map, which should be small: it is scanned per value.

    The anchor (x, y), in the unit square, is the label's pole of inaccessibility: its point that is farthest from any
    boundary or image border. The clearance is that distance, as a fraction of the longer side.
    """
    height, width = labels.shape
    interior_mask = np.zeros(labels.shape, np.uint8)
    interior_mask[1:-1, 1:-1] = ~_compute_boundary_mask(labels)[1:-1, 1:-1]
    distances = cv2.distanceTransform(interior_mask, cv2.DIST_L2, 3)
    for label in np.flatnonzero(np.bincount(labels.ravel())).tolist():
        _, max_distance, _, (x, y) = cv2.minMaxLoc(distances, (labels == label).view(np.uint8))
        clearance = round(max_distance / max(height, width), 3)
        yield label, round((x + 0.5) / width, 3), round((y + 0.5) / height, 3), clearance


def _draw_text_box(canvas: np.ndarray, text: str, center: tuple[int, int], color: np.ndarray, height: int) -> None:
    """Draw `text`, `height` pixels tall, on a box of the RGB `color`, as near `center` as the BGR `canvas` allows."""
    thickness, margin = max(1, height // 10), height // 8
    font_scale = cv2.getFontScaleFromHeight(_FONT, height, thickness)
    width = cv2.getTextSize(text, _FONT, font_scale, thickness)[0][0]
    left = max(margin, min(center[0] - width // 2, canvas.shape[1] - width - margin))
    top = max(margin, min(center[1] - height // 2, canvas.shape[0] - height - margin))
    corners = (left - margin, top - margin), (left + width + margin, top + height + margin)
    cv2.rectangle(canvas, *corners, color[::-1].tolist(), cv2.FILLED)
    cv2.rectangle(canvas, *corners, (255, 255, 255), max(1, height // 20))
    text_color = (0, 0, 0) if is_light_color(color[None])[0] else (255, 255, 255)
    cv2.putText(canvas, text, (left, top + height - margin), _FONT, font_scale, text_color, thickness, cv2.LINE_AA)
