"""The report in Firefox, whose rules for storage and file access on file:// URLs differ from Chromium's."""

import pytest
from marionette_driver import By, Wait
from marionette_driver.marionette import Marionette

import vwlda
from tests.report.support import find_executable_or_skip, list_embedded_images
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.names_file import read_legend
from vwlda.report import budget


@pytest.fixture
def firefox(tmp_path):
    """Yield a headless Firefox that downloads into `tmp_path`."""
    browser = Marionette(
        bin=find_executable_or_skip("firefox-esr", "firefox"),
        port=0,
        headless=True,
        prefs={"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)},
        gecko_log=str(tmp_path / "log"),
    )
    browser.start_session()
    yield browser
    browser.cleanup()


def test_storage_downloads_and_linked_images_work_on_file_urls(firefox, finished_run, tmp_path, monkeypatch):
    def wait_until(predicate):
        return Wait(firefox, timeout=30).until(lambda _: predicate())

    def find_element(selector):
        return wait_until(lambda: firefox.find_elements(By.CSS_SELECTOR, selector))[0]

    def open_fragment(fragment):
        firefox.navigate(report_path.as_uri() + fragment)
        find_element(f'main[data-address="{fragment}"]')

    monkeypatch.setattr(budget, "MAX_ITEMS_FULLY_PREVIEWED", 5)
    monkeypatch.setattr(budget, "MAX_PREVIEWS", 5)
    model_path, report_path = finished_run / "model.npz", tmp_path / "report.html"
    vwlda.write_report(model_path, finished_run / "words.parquet", report_path)

    for fragment, name in {"#part/0": 'sea, "rough"', "#part/3": "forêt", "#object/1": "<b>sky"}.items():
        open_fragment(fragment)
        find_element(".name-editor input").send_keys(name)
        firefox.refresh()
        assert find_element("h1").text.endswith(f": {name}")
    find_element(".name-editor button").click()
    names_path = tmp_path / "names.csv"
    wait_until(lambda: names_path.exists() and names_path.stat().st_size)
    model_file = ModelFile.from_file(model_path)
    legend = read_legend(names_path, model_file.segmenter.dendrogram, model_file.model_family_id)
    assert legend.parts.names == {0: 'sea, "rough"', 3: "forêt"}
    assert legend.objects.names == {1: "<b>sky"}

    find_element("[type=search]").send_keys("train")
    firefox.execute_script("scrollTo(0, 300)")
    firefox.refresh()
    wait_until(lambda: firefox.execute_script("return Math.round(scrollY) === 300"))
    assert find_element("[type=search]").get_property("value") == "train"

    linked_image = min(set(range(45)) - list_embedded_images(report_path))
    open_fragment(f"#image/{linked_image}")
    assert find_element(".panel img").get_property("src").startswith("file:")
    wait_until(lambda: find_element(".panel img").get_property("naturalWidth") > 0)
