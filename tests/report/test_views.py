"""The content of the report's views, tested in Chromium."""

import shutil

import numpy as np
from PIL import Image

import vwlda
from tests.report.support import (
    DESKTOP_VIEWPORT,
    HTML_INJECTION_TEXT,
    PHONE_VIEWPORT,
    assert_all_views_render,
    copy_parquet_with_columns,
    decode_run_lengths,
    get_card_titles,
    list_embedded_images,
    open_view,
    read_parquet_column,
    wait_for_view,
)
from tests.support import read_csv, write_parquet
from vwlda.report import budget


def parse_concept_index(title):
    """Return the index in a title such as "Part 5: sky"."""
    return int(title.split()[1].rstrip(":"))


def get_concept_keys(elements):
    return elements.evaluate_all("elements => elements.map(element => element.dataset.concept)")


def test_overview_shows_objects_and_clusters_and_links_to_images(page, report):
    page.goto(report.url)
    for selector in (".object-card", ".cluster-card"):
        assert page.locator(selector).first.bounding_box()["y"] < 400
        assert page.locator(f"{selector} img").first.evaluate("image => image.decode().then(() => image.naturalWidth)")
    assert page.locator(".region").count() == 0
    page.click(".object-card")
    object_index = parse_concept_index(wait_for_view(page, "#object/"))
    expected_parts = [index for index, part in enumerate(report.content["parts"]) if part["object"] == object_index]
    assert sorted(map(parse_concept_index, get_card_titles(page.locator(".part-card")))) == expected_parts
    image_id = page.get_attribute(".image-card", "title")
    page.click(".image-card")
    assert wait_for_view(page, "#image/") == image_id
    assert page.locator(f'.region[data-concept="object_{object_index}"]').count() == 1


def test_part_is_outlined_in_all_its_top_images(page, report):
    page.goto(f"{report.url}#part/0")
    for part in range(8):
        open_view(page, f"#part/{part}")
        lengths = page.eval_on_selector_all(".image-card .outline", "paths => paths.map(path => path.getTotalLength())")
        assert len(lengths) == page.locator(".image-card").count() > 0
        assert min(lengths) > 0


def test_regions_enclose_their_cells_and_dim_on_legend_hover(page, report):
    preview = max(report.content["previews"], key=lambda preview: len(set(preview["map"]["values"])))
    page.goto(f"{report.url}#image/{preview['image']}")
    page.get_by_label("Parts").check()
    part_map = decode_run_lengths(preview["map"])
    # One string crosses the browser protocol much faster than an array with an entry per cell.
    rendered_keys = page.evaluate(
        """([rowCount, columnCount]) => {
            const regions = [...document.querySelectorAll(".region")];
            return Array.from({ length: rowCount * columnCount }, (_, cell) => {
                const center = new DOMPoint((cell % columnCount) + 0.5, Math.floor(cell / columnCount) + 0.5);
                return regions.find((region) => region.isPointInFill(center))?.dataset.concept;
            }).join();
        }""",
        list(part_map.shape),
    ).split(",")
    n_correct = sum(key == f"part_{part}" for key, part in zip(rendered_keys, part_map.ravel(), strict=True))
    assert n_correct > 0.97 * part_map.size
    legend_row = page.locator("section:has-text('Top parts') .bar-row").first
    legend_row.hover()
    assert get_concept_keys(page.locator(".region:not(.dimmed)")) == get_concept_keys(legend_row)


def test_misclassification_evidence_is_visible_without_scrolling(page, report):
    page.goto(f"{report.url}#image/{report.mislabelled_ids[0]}")
    prediction_text = page.inner_text(".prediction")
    assert prediction_text.startswith("Predicted coast (")
    assert "but labelled street (" in prediction_text
    assert prediction_text.count("%") == 2
    assert page.locator(".prediction").bounding_box()["y"] < 200
    evidence_panel = page.locator("section:has-text('Evidence for coast')")
    part_keys = get_concept_keys(evidence_panel.locator(".bar-row"))
    assert part_keys
    assert part_keys == get_concept_keys(evidence_panel.locator("> .preview-box .outline"))
    assert evidence_panel.locator(".bar-row").first.bounding_box()["y"] < 760
    top_part = report.content["parts"][int(part_keys[0].removeprefix("part_"))]
    assert dict(top_part["topClasses"]).get(0, 0) > 0.05  # Class 0 is coast.
    assert page.get_by_text("Evidence for street").bounding_box()["y"] < 400
    assert "log odds" not in page.inner_text("main")


def test_similar_images_match_similar_command(page, report, finished_run):
    image_id = report.mislabelled_ids[0]
    matches = vwlda.similar(finished_run / "model.npz", report.words_path, to=image_id)["matches"]
    page.goto(f"{report.url}#image/{image_id}")
    cards = page.locator("section:has-text('Similar images') .card")
    assert get_card_titles(cards) == [match["image"] for match in matches]


def test_cluster_view_matches_groups_table(page, finished_run):
    members = [row for row in read_csv(finished_run / "groups.csv") if row["group"] == "0"]
    members.sort(key=lambda row: int(row["rank"]))
    page.goto(f"{(finished_run / 'report.html').as_uri()}#group/0")
    assert get_card_titles(page.locator(".image-card")) == [row["image"] for row in members]


def test_label_error_view_lists_mislabelled_images(page, report):
    page.goto(f"{report.url}#doubted")
    assert set(report.mislabelled_ids) <= set(get_card_titles(page.locator(".image-card")))


def test_near_duplicates_and_outliers_are_listed(page, finished_run, scenes, tmp_path):
    image_root = shutil.copytree(scenes, tmp_path / "images")
    shutil.copy(image_root / "coast/coast_000.jpg", image_root / "street/duplicate.jpg")
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    Image.fromarray(noise).save(image_root / "coast/noise.png")
    vwlda.write_report(finished_run / "model.npz", image_root, tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri() + "#copies")
    assert get_card_titles(page.locator(".duplicate-set .card")) == ["coast/coast_000.jpg", "street/duplicate.jpg"]
    assert "Their labels differ" in page.inner_text(".duplicate-set")
    open_view(page, "#odd")
    assert page.get_attribute(".image-card", "title") == "coast/noise.png"


def test_map_zooms_opens_clicked_image_and_restores_camera(page, report):
    page.goto(f"{report.url}#map")
    page.wait_for_selector("text=45 images in view")
    box = page.locator("canvas").bounding_box()
    origin, size = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])
    offsets = report.content["images"]["layout"] / 10_000 - 0.5
    scale = ((size - 60) / (2 * abs(offsets).max(axis=0))).min()  # The plot has a margin of 30 pixels.
    page.mouse.move(*(origin + size / 2 + scale * offsets[0]).tolist())
    for _ in range(3):
        page.mouse.wheel(0, -300)
    page.wait_for_selector("text=45 images in view", state="detached")
    visible_ids = get_card_titles(page.locator(".image-card"))
    assert len(visible_ids) <= 30
    page.mouse.down()
    page.mouse.up()
    assert wait_for_view(page, "#image/") in visible_ids
    page.go_back()
    wait_for_view(page, "#map")
    assert get_card_titles(page.locator(".image-card")) == visible_ids
    page.get_by_label("Classes").check()
    assert page.locator(".legend a").all_inner_texts()[:3] == ["coast", "forest", "street"]


def test_linked_images_load_from_files_and_fall_back_to_thumbnails(page, finished_run, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "MAX_ITEMS_FULLY_PREVIEWED", 5)
    monkeypatch.setattr(budget, "MAX_PREVIEWS", 5)
    # The directory and file names have characters that must be escaped in URLs.
    image_root = shutil.copytree(scenes, tmp_path / "100% #1?")
    original_ids = read_parquet_column(finished_run / "words.parquet", "image")
    ids = [image_id.replace("_", " é#%20?") for image_id in original_ids]
    for original_id, image_id in zip(original_ids, ids, strict=True):
        (image_root / original_id).rename(image_root / image_id)
    words_path = copy_parquet_with_columns(finished_run / "words.parquet", tmp_path / "words.parquet", image=ids)
    report_path = tmp_path / "out/report.html"
    vwlda.write_report(finished_run / "model.npz", words_path, report_path, images=image_root)
    assert str(tmp_path) not in report_path.read_text(encoding="utf-8")
    embedded_images = list_embedded_images(report_path)
    assert len(embedded_images) == 5

    linked_id = ids[min(set(range(45)) - embedded_images)]
    page.goto(report_path.as_uri() + "#images")
    page.get_by_title(linked_id).click()
    assert wait_for_view(page, "#image/") == linked_id
    loaded_url = page.eval_on_selector(".panel img", "image => image.decode().then(() => image.src)")
    assert loaded_url == (image_root / linked_id).as_uri()
    assert page.is_hidden("#missing-files")

    image_root.rename(tmp_path / "moved")
    page.reload()
    assert "../100% #1?/" in page.wait_for_selector("#missing-files").inner_text()
    page.wait_for_selector(".panel .preview-box:has(.missing-file) .thumbnail")


def test_markup_in_user_text_is_escaped(page, report):
    assert_all_views_render(page, report.path)
    for fragment in ("#part/2", "#object/1", "#image/44", "#class/3"):
        assert open_view(page, fragment).endswith(HTML_INJECTION_TEXT)
        assert page.locator("img[src=x]").count() == 0
    assert page.evaluate("window.ran") is None


def test_long_class_names_and_confusion_matrix_do_not_overflow(page, tmp_path):
    rows = range(240)
    words_path = write_parquet(
        tmp_path / "words.parquet",
        image=list(map(str, rows)),
        # The last 15 rows are misclassified, because most of their tokens are the word of the next class.
        word=[[row % 15] * 3 + [(row + 1) % 15] * (9 if row >= 225 else 0) for row in rows],
        label=[f"a class with a long name, number {row % 15}" for row in rows],
        split=["train"] * 120 + ["test"] * 120,
    )
    vwlda.fit(words_path, tmp_path / "model.npz", model="bag")
    vwlda.write_report(tmp_path / "model.npz", words_path, tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    for viewport in (PHONE_VIEWPORT, DESKTOP_VIEWPORT):
        page.set_viewport_size(viewport)
        for fragment in ("#image/239", "#parts", "#classes"):
            open_view(page, fragment)
            clipped_texts = page.eval_on_selector_all(
                ".caption, .bar-label, .prediction, th, td",
                """elements => elements
                    .filter(element => element.scrollWidth > element.clientWidth + 1
                        || element.getBoundingClientRect().right > innerWidth)
                    .map(element => element.textContent)""",
            )
            assert not clipped_texts, (viewport, fragment)
        assert page.locator(".confusion-matrix [scope=col]").count() == 15
        assert page.locator(".image-card").count() == 15
