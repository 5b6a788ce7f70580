"""Every view of the report renders in Chromium, for each model and each type of input."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vwlda
from tests.report.support import DESKTOP_VIEWPORT, assert_all_views_render, open_view
from tests.support import write_parquet
from vwlda.options.fitting import MODEL_NAMES

FORMAT_1_DIRECTORY = Path(__file__).parent.parent / "formats" / "1"


@pytest.fixture
def open_report(page, tmp_path):
    """Return a function that writes a report, checks all its views, leaves it open, and returns the summary."""

    def write_and_open(model_path, input_path, **options):
        summary = vwlda.write_report(model_path, input_path, tmp_path / "report.html", **options)
        assert_all_views_render(page, tmp_path / "report.html")
        return summary

    return write_and_open


@pytest.mark.parametrize("model_name", MODEL_NAMES[1:])
def test_supervised_models_render_with_their_layout_ellipses(page, open_report, finished_run, tmp_path, model_name):
    words_path, model_path = finished_run / "words.parquet", tmp_path / "model.npz"
    vwlda.fit(words_path, model_path, model=model_name, parts=None if model_name == "bag" else 6, iterations=2)
    open_report(model_path, words_path)
    open_view(page, "#class/1")
    assert page.locator(".ellipse-chart:has(ellipse)").count() == {"constellation": 1, "scene": 2}.get(model_name, 0)
    if model_name == "scene":
        assert page.locator(".ellipse-chart .badge.object").first.inner_text().startswith("object ")
        open_view(page, page.locator(".ellipse-chart a[href^='#object']").last.get_attribute("href"))
        assert page.locator(".image-card .outline").count()
        assert page.locator(".part-card").count()


@pytest.mark.parametrize("model_name", ["lda", "scene"])
def test_format_1_files_render(page, open_report, model_name):
    directory = FORMAT_1_DIRECTORY
    open_report(directory / f"{model_name}.npz", directory / "words.parquet", images=directory / "images")
    open_view(page, "#image/coast/1.png")
    assert page.locator(".region").count()
    assert page.is_visible(".prediction")


def test_single_image_renders_with_evidence(page, open_report, finished_run, scenes):
    open_report(finished_run / "model.npz", scenes / "forest/forest_000.jpg")
    open_view(page, "#image/0")
    assert page.locator("section:has-text('Evidence for forest') .bar-row").count()


def test_large_raster_renders_whole_with_its_map(page, scenes, tmp_path):
    paths = sorted(scenes.rglob("*.jpg"))[::4]
    tiles = [np.asarray(Image.open(path).convert("RGB").resize((200, 200))) for path in paths]
    raster = np.vstack([np.hstack(tiles[start : start + 4]) for start in (0, 4, 8)])
    (tmp_path / "images").mkdir()
    Image.fromarray(raster).save(tmp_path / "images/raster.png")
    vwlda.run(tmp_path / "images", tmp_path / "out", window=200, words=60, parts=6)
    assert_all_views_render(page, tmp_path / "out/report.html")
    page.set_viewport_size(DESKTOP_VIEWPORT)
    for fragment, selector in (("#overview", ".image-card"), ("#image/raster.png", ".panel > .preview-box")):
        open_view(page, fragment)
        assert page.eval_on_selector(f"{selector} img", "image => image.decode().then(() => image.naturalWidth)") == 800
        assert page.locator(f"{selector} .region").count() > 1


def test_bars_dataset_shows_true_parts_and_gibbs_snapshots(page, open_report, tmp_path):
    words_path, model_path = tmp_path / "bars.parquet", tmp_path / "model.npz"
    vwlda.sample(None, words_path, images=200, length=100, bars=True)
    vwlda.fit(words_path, model_path, parts=10, method="gibbs", start="random", iterations=200)
    open_report(model_path, words_path)
    open_view(page, "#overview")
    cells_by_chart = page.eval_on_selector_all(
        ".pair .word-chart",
        """charts => charts.map(chart => [...chart.children]
            .filter(cell => cell.getAttribute("fill-opacity") > 0.4)
            .map(cell => [cell.x.baseVal.value, cell.y.baseVal.value]))""",
    )
    fitted_parts, true_parts = cells_by_chart[::2], cells_by_chart[1::2]
    horizontal_bars = [[[x, y] for x in range(5)] for y in range(5)]
    vertical_bars = [[[x, y] for y in range(5)] for x in range(5)]
    assert sorted(true_parts) == sorted(horizontal_bars + vertical_bars)
    assert sum(actual == expected for actual, expected in zip(fitted_parts, true_parts, strict=True)) >= 7
    row_titles = page.locator(".sweep-table [scope=row]").all_inner_texts()
    assert row_titles[:2] == ["Start", "Sweep 1"]
    assert row_titles[-2:] == ["Fitted", "True"]


def test_sampled_table_has_maps_but_no_pixels(page, open_report, finished_run, tmp_path):
    vwlda.sample(finished_run / "model.npz", tmp_path / "words.parquet", images=62, length=50)
    open_report(finished_run / "model.npz", tmp_path / "words.parquet")
    open_view(page, "#images")
    page.click("text=Show more (2 left)")
    assert page.locator(".image-card:has(.region)").count() == 62
    assert page.locator("img").count() == 0


def test_lda_c_corpus_with_one_part_and_empty_document_renders(page, open_report, tmp_path):
    (tmp_path / "words.ldac").write_text("2 0:3 1:1\n1 2:4\n0\n")
    vwlda.fit(tmp_path / "words.ldac", tmp_path / "model.npz", parts=1)
    open_report(tmp_path / "model.npz", tmp_path / "words.ldac")
    assert page.locator("nav >> text=Classes").count() == 0


def test_hundreds_of_blank_images_render(page, open_report, finished_run, tmp_path):
    (tmp_path / "blank").mkdir()
    for index in range(310):
        Image.new("L", (300, 1)).save(tmp_path / f"blank/{index}.png")
    summary = open_report(finished_run / "model.npz", tmp_path / "blank")
    assert summary["n_shown"] == summary["n_pictures"] == 310
    open_view(page, "#image/309.png")
    assert "has no words" in page.inner_text("main")


def test_confusion_matrix_is_truncated_with_hundreds_of_classes(page, open_report, tmp_path):
    rows = range(600)
    words_path = write_parquet(
        tmp_path / "words.parquet",
        image=list(map(str, rows)),
        # In the 200 test rows, most tokens are the word of the next class.
        word=[[row % 200] * 3 + [(row + row // 400) % 200] * (row // 200 * 4) for row in rows],
        label=[f"class {row % 200}" for row in rows],
        split=["train"] * 400 + ["test"] * 200,
    )
    vwlda.fit(words_path, tmp_path / "model.npz", model="bag")
    open_report(tmp_path / "model.npz", words_path)
    page.set_viewport_size(DESKTOP_VIEWPORT)
    open_view(page, "#classes")
    assert page.locator(".confusion-matrix [scope=row]").count() == 30
    assert page.locator(".class-list .bar-row").count() == 200
