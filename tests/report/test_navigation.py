"""Routes, keyboard shortcuts, search, history and typed names, tested in Chromium."""

import json

import vwlda
from tests.report.support import HTML_INJECTION_TEXT, get_card_titles, open_view, read_report_content, wait_for_view
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.names_file import read_legend


def search_images(page, query):
    """Type `query` into the search field, and return the IDs of the listed images."""
    page.fill("[type=search]", "no such image")  # Discards the results of the previous query.
    assert page.locator(".image-card").count() == 0
    page.fill("[type=search]", query)
    return get_card_titles(page.locator(".image-card"))


def fetch_names_file(page):
    with page.expect_download() as download:
        page.click("text=Save names")
    return download.value.path().read_bytes()


def test_arrow_key_pages_through_confusion_cell_and_escape_returns(page, report):
    page.goto(f"{report.url}#classes")
    page.get_by_label(f"{len(report.mislabelled_ids)} images of street classified as coast").click()
    assert wait_for_view(page, "#cell/") == "street classified as coast"
    image_ids = get_card_titles(page.locator(".image-card"))
    assert sorted(image_ids) == report.mislabelled_ids
    page.click(".image-card")
    for image_id in image_ids[1:]:
        page.wait_for_selector(".prediction")
        page.reload()
        page.keyboard.press("ArrowRight")
        assert wait_for_view(page, f"#image/{image_id}") == image_id
    page.keyboard.press("Escape")
    assert wait_for_view(page, "#cell/") == "street classified as coast"


def test_keyboard_controls_search_paging_and_overlay(page, report):
    page.goto(f"{report.url}#part/1")
    page.keyboard.press("/")
    page.keyboard.type("sky")
    page.keyboard.press("Enter")  # Focuses the first result.
    page.keyboard.press("Enter")
    assert wait_for_view(page, "#part/") == "Part 5: sky"
    page.go_back()
    assert page.wait_for_selector(".part-card:focus").get_attribute("href") == "#part/5"
    open_view(page, "#image/0")
    page.keyboard.press("ArrowRight")
    assert wait_for_view(page, "#image/coast/") == "coast/coast_001.jpg"
    page.keyboard.press("Escape")
    assert wait_for_view(page, "#images") == "45 images"
    assert page.locator(".region").count() == 0
    page.keyboard.press("m")
    assert page.locator(".image-card:has(.region)").count() == 45


def test_search_finds_file_by_id_name_or_windows_path(page, report):
    page.goto(report.url)
    for query in ("forest/forest_003.jpg", "FOREST_003", r'"C:\scenes\forest\forest_003.jpg"'):
        assert search_images(page, query) == ["forest/forest_003.jpg"], query


def test_search_by_part_index_or_name_matches_similar_command(page, report, finished_run):
    matches = vwlda.similar(finished_run / "model.npz", report.words_path, part=5, top=3)["matches"]
    page.goto(f"{report.url}#images")
    for query in ("part 5", "Sky"):
        assert search_images(page, query)[:3] == [match["image"] for match in matches], query


def test_search_finds_cluster_by_either_keyword(page, report):
    page.goto(f"{report.url}#group/1")
    expected_ids = get_card_titles(page.locator(".image-card"))
    assert expected_ids
    for query in ("cluster 1", "group 1"):
        assert search_images(page, query) == expected_ids, query


def test_history_and_reload_restore_scroll_position_query_and_overlay(page, report):
    def assert_state_restored():
        wait_for_view(page, "#images")
        assert page.evaluate("Math.round(scrollY)") == 300
        assert page.input_value("[type=search]") == "train"
        assert page.get_by_label("Parts").is_checked()

    page.goto(f"{report.url}#parts")
    page.fill("[type=search]", "train")
    page.get_by_label("Parts").check()
    page.evaluate("scrollTo(0, 300)")
    search_title = page.title()
    page.evaluate("history.back()")
    wait_for_view(page, "#parts")
    assert page.title() != search_title
    assert page.input_value("[type=search]") == ""
    page.evaluate("history.forward()")
    assert_state_restored()
    page.reload()
    assert_state_restored()
    page.click("nav >> text=Images")
    page.wait_for_selector("h1:text-is('45 images')")


def test_invalid_routes_show_error_view(page, report):
    page.goto(f"{report.url}#fit")
    for fragment in ("#part/8", "#constructor", "#image/absent.jpg", "#image/%", "#object/", "#fit/1"):
        assert open_view(page, fragment) == "No such page", fragment


def test_typed_names_survive_reload_and_download_as_names_file(page, report, finished_run, tmp_path):
    typed_names = {0: 'sea, "rough"', 1: "=1+1", 3: "1,000 trees", 4: "forêt"}
    page.goto(f"{report.url}#part/0")
    for part, name in typed_names.items():
        open_view(page, f"#part/{part}")
        page.get_by_label(f"Name of part {part}").fill(name)
    page.reload()
    for part, name in typed_names.items():
        assert open_view(page, f"#part/{part}") == f"Part {part}: {name}"
    open_view(page, "#objects")
    page.get_by_label("Name of object 0").fill("land")
    assert "--names names.csv" in page.inner_text(".name-editor")
    names_csv = fetch_names_file(page)
    (tmp_path / "names.csv").write_bytes(names_csv)
    model_file = ModelFile.from_file(finished_run / "model.npz")
    legend = read_legend(tmp_path / "names.csv", model_file.segmenter.dendrogram, model_file.model_family_id)
    assert legend.parts.names == typed_names | {2: HTML_INJECTION_TEXT, 5: "sky"}
    assert legend.objects.names == {0: "land", 1: HTML_INJECTION_TEXT}
    assert b'"=' not in names_csv
    assert model_file.model_family_id.encode() in names_csv


def test_names_load_from_the_released_local_storage_format(page, report):
    key = f"vwlda names part {report.content['modelTags']['part']}"
    value = json.dumps({"5": ["cloud", "sky"]})
    page.add_init_script(f"localStorage.setItem({json.dumps(key)}, {json.dumps(value)})")
    page.goto(f"{report.url}#part/5")
    assert page.inner_text("h1") == "Part 5: cloud"


def test_typed_names_yield_to_newer_names_file_and_are_scoped_to_the_model(page, finished_run, tmp_path):
    model_path, words_path = finished_run / "model.npz", finished_run / "words.parquet"
    report_path, names_path = tmp_path / "report.html", tmp_path / "names.csv"
    report_path.write_bytes((finished_run / "report.html").read_bytes())
    page.goto(f"{report_path.as_uri()}#part/0")
    for part in (0, 1):
        open_view(page, f"#part/{part}")
        page.get_by_label(f"Name of part {part}").fill("typed")
    assert "count the two as one" in page.inner_text("main")

    names_path.write_bytes(fetch_names_file(page).replace(b"typed", b"edited", 1))
    vwlda.write_report(model_path, words_path, report_path, names=names_path)
    page.reload()
    assert open_view(page, "#part/0") == "Part 0: edited"
    assert open_view(page, "#part/1") == "Part 1: typed"

    vwlda.fit(words_path, tmp_path / "other.npz", parts=3, iterations=2)
    vwlda.write_report(tmp_path / "other.npz", words_path, report_path)
    page.reload()
    assert page.inner_text("h1") == "Part 1"
    assert len(read_report_content(report_path)["parts"]) == 3


def test_unavailable_storage_shows_a_warning(page, report):
    page.add_init_script("Storage.prototype.setItem = () => { throw new DOMException('full'); }")
    page.goto(f"{report.url}#part/0")
    page.get_by_label("Name of part 0").fill("sand")
    assert "save the names before you leave" in page.inner_text(".name-editor")
