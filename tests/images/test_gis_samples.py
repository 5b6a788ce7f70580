"""The samples of GIS files: codecs, masks, scale and offset, band names, VRTs, and the absence of network access."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.enums import ColorInterp
from rasterio.vrt import WarpedVRT

from tests.images.gis_support import RGB, read_raster, write_raster, write_vrt
from tests.images.support import write_tiff
from vwlda import limits
from vwlda.images.decode import ImageReader, UnreadableImageError
from vwlda.images.raster import Window
from vwlda.images.sources import ImageSource
from vwlda.images.windows import split_into_windows

VALID_MASK = np.broadcast_to(np.arange(64) >= 20, (48, 64))
FLOATS = np.where(VALID_MASK, RGB[..., 0] + np.float32(1000.3), np.float32("nan"))


@pytest.mark.parametrize("has_georeference", [True, False])
@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (FLOATS, {"compress": "lerc", "nodata": np.nan}),
        (np.dstack([RGB, VALID_MASK * np.uint8(255)]), {"compress": "lerc_zstd", "photometric": "rgb", "alpha": "yes"}),
        (RGB, {"compress": "jpeg", "photometric": "minisblack"}),
        (RGB, {"compress": "jpeg", "interleave": "band"}),
        (RGB, {"compress": "jpeg", "photometric": "rgb"}),
        (np.dstack([RGB, RGB]), {"compress": "jpeg", "interleave": "band"}),
        (RGB, {"driver": "JP2OpenJPEG", "REVERSIBLE": "YES", "QUALITY": 100}),  # declared as grayscale
    ],
    ids=["lerc nan", "lerc alpha", "jpeg gray", "jpeg planar", "jpeg rgb", "jpeg 6 bands", "jpeg 2000"],
)
def test_samples_equal_those_of_gdal(tmp_path, samples, options, has_georeference):
    georeference = {} if has_georeference else {"crs": None, "transform": None}
    path = write_raster(tmp_path / "a", samples, **georeference, **options)
    with rasterio.open(path) as dataset:
        expected = dataset.read().transpose(1, 2, 0)
    assert np.array_equal(read_raster(path).samples, expected, equal_nan=True)
    assert np.array_equal(read_raster(path.read_bytes()).samples, expected, equal_nan=True)


def test_ycbcr_geotiff_is_decoded_by_gdal_except_for_earlier_models(tmp_path):
    options = {"compress": "jpeg", "photometric": "ycbcr"}
    path, plain_path = write_raster(tmp_path / "a.tif", RGB, **options), tmp_path / "plain.tif"
    with rasterio.open(path) as dataset:
        assert np.array_equal(read_raster(path).samples, dataset.read().transpose(1, 2, 0))
    expected = read_raster(write_raster(plain_path, RGB, None, None, **options)).samples
    assert np.array_equal(read_raster(path, reading_version=2).samples, expected)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_mask_file_sets_valid_mask(tmp_path, name):
    write_raster(tmp_path / name, RGB, driver="GTiff" if name == "a.tif" else "PNG")
    flags = "".join(f'<Item name="INTERNAL_MASK_FLAGS_{band}">2</Item>' for band in (1, 2, 3))
    tags = [(42112, "s", 0, f"<GDALMetadata>{flags}</GDALMetadata>")]
    write_tiff(tmp_path / f"{name}.msk", VALID_MASK * np.uint8(255), extratags=tags)
    image = ImageReader(tmp_path / name).read_image(None)
    assert np.array_equal(image.valid_mask, VALID_MASK) and np.array_equal(image.pixels[:, 20:], RGB[:, 20:])


@pytest.mark.parametrize("is_paletted", [False, True])
def test_aux_xml_sets_nodata(tmp_path, is_paletted):
    palette = {"colormap": np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))} if is_paletted else {}
    path = write_tiff(tmp_path / "a.tif", np.where(VALID_MASK, RGB[..., 0] | 1, 8).astype(np.uint8), **palette)
    band = '<PAMRasterBand band="1"><NoDataValue>8</NoDataValue></PAMRasterBand>'
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert np.array_equal(ImageReader(path).read_image(None).valid_mask, VALID_MASK)


@pytest.mark.parametrize("profile", ["GDALGeoTIFF", "BASELINE"], ids=["tags", "aux.xml"])
@pytest.mark.parametrize("nodata", [0, 65535])
def test_scale_offset_and_names_apply_to_each_band(tmp_path, profile, nodata):
    stored = np.where(VALID_MASK[..., None], RGB * np.uint16(20) + 1000, nodata).astype(np.uint16)
    scales, offsets, names = (1e-4, 2e-4, 1), (-0.1, 0, 5), ("nir", "red", "green")
    attributes = {"scales": scales, "offsets": offsets, "descriptions": names}
    path = write_raster(tmp_path / "a.tif", stored, nodata=nodata, attributes=attributes, PROFILE=profile)
    raster = read_raster(path)
    assert raster.band_names == names and np.array_equal(raster.valid_mask, VALID_MASK)
    assert np.allclose(raster.samples[:, 20:], stored[:, 20:] * scales + offsets, rtol=1e-6)
    earlier_raster = read_raster(path, reading_version=2)
    assert np.array_equal(earlier_raster.samples, stored) and earlier_raster.nodata == nodata


@pytest.mark.parametrize("names", [("Band 1", "Band 2", "Band 3"), ("a", "a", "b"), ("a", "", "b")])
def test_names_that_do_not_identify_bands_are_ignored(tmp_path, names):
    assert read_raster(write_raster(tmp_path / "a.tif", RGB, attributes={"descriptions": names})).band_names == ()


def test_nested_vrt_is_read_in_windows_by_concurrent_threads(tmp_path, monkeypatch):
    for index, driver in enumerate(("GTiff", "PNG", "HFA")):
        write_raster(tmp_path / f"bands/{index}", RGB[..., index], driver=driver)
    write_vrt(tmp_path / "bands/inner.vrt", ["0"])
    path = write_vrt(tmp_path / "a.vrt", ["bands/inner.vrt", "bands/1", "bands/2"])
    assert read_raster(path).band_names == ("name 0", "name 1", "name 2")
    assert {file.name for file in ImageSource(path).list_files()} == {"a.vrt", "inner.vrt", "0", "1", "1.aux.xml", "2"}
    monkeypatch.setattr(limits, "MAX_PIXELS", 16 * 16)
    monkeypatch.setattr("vwlda.images.raster_reader._SAMPLE_WINDOW_SIZE", 4)
    reader, windows = ImageReader(path), split_into_windows(64, 48, 16)
    assert reader.metadata.pixel_size == (10, 10, "metre")
    with ThreadPoolExecutor(4) as executor:
        images = executor.map(lambda window: next(reader.read_windows([window])), windows)
    assert all(np.array_equal(image.pixels, RGB[window.slices]) for image, window in zip(images, windows, strict=True))


def test_warped_vrt_is_read(tmp_path):
    source_path = write_raster(tmp_path / "a.tif", RGB)
    with rasterio.open(source_path) as source, WarpedVRT(source, crs="EPSG:3857") as warped:
        rasterio.shutil.copy(warped, tmp_path / "a.vrt", driver="VRT")
        expected = warped.read().transpose(1, 2, 0)
    assert np.array_equal(read_raster(tmp_path / "a.vrt").samples, expected)


def test_strongly_downscaled_window_is_averaged(tmp_path):
    write_raster(tmp_path / "a.tif", RGB)
    (image,) = ImageReader(write_vrt(tmp_path / "a.vrt", ["a.tif"])).read_windows([Window(8, 4, 40, 32)], scale=1 / 4)
    block_means = RGB[4:36, 8:48, 0].reshape(8, 4, 10, 4).mean(axis=(1, 3))
    assert np.abs(image.pixels - block_means).max() <= 0.5


@pytest.mark.parametrize(("source_name", "reason"), [("absent.tif", "absent.tif' does not exist"), ("a.vrt", "VRT")])
def test_vrt_with_absent_or_cyclic_source_is_rejected(tmp_path, source_name, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        read_raster(write_vrt(tmp_path / "a.vrt", [source_name]))


@pytest.fixture
def local_server():
    """The URL of a file on a local HTTP server. The test fails if the server receives a request."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline)
            return False

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.tif"
        server.shutdown()
    assert requests == []


@pytest.mark.parametrize("template", ["{}", "/vsicurl/{}", "/vsizip//vsicurl/{}", "WMS:{}", "vrt://{}"])
def test_remote_vrt_source_is_rejected_at_any_depth(tmp_path, local_server, template):
    inner_path = write_vrt(tmp_path / "inner.vrt", [template.format(local_server)])
    write_raster(tmp_path / "masked.tif", RGB)
    (tmp_path / "masked.tif.msk").write_bytes(inner_path.read_bytes())
    write_raster(tmp_path / "pyramid.tif", RGB)
    (tmp_path / "pyramid.tif.ovr").write_bytes(inner_path.read_bytes())
    assert np.array_equal(read_raster(tmp_path / "pyramid.tif").samples, RGB)
    outer_paths = [write_vrt(tmp_path / f"{name}.vrt", [name]) for name in ("inner.vrt", "masked.tif", "pyramid.tif")]
    for path in [inner_path, tmp_path / "masked.tif", *outer_paths]:
        with pytest.raises(UnreadableImageError, match="is not a local file"):
            read_raster(path)


def test_web_service_description_and_remote_overviews_are_rejected(tmp_path, local_server):
    service = f'<GDAL_WMS><Service name="TiledWMS"><ServerUrl>{local_server}</ServerUrl></Service></GDAL_WMS>'
    (tmp_path / "service.xml").write_text(service)
    with pytest.raises(UnreadableImageError, match=r"service\.xml' is damaged or in an unsupported format"):
        read_raster(write_vrt(tmp_path / "a.vrt", ["service.xml"]))
    path = write_raster(tmp_path / "a.tif", RGB)
    metadata = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{local_server}</MDI></Metadata>'
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{metadata}</PAMDataset>")
    assert np.array_equal(read_raster(path).samples, RGB)  # GDAL reads only its header.
    with pytest.raises(UnreadableImageError, match="refers to the overviews"):
        read_raster(write_vrt(tmp_path / "b.vrt", ["a.tif"]))


def test_crs_url_in_sidecar_is_not_fetched(tmp_path, local_server):
    path = write_raster(tmp_path / "a.tif", RGB, crs=None)
    (tmp_path / "a.prj").write_text(local_server)
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset><SRS>{local_server}</SRS></PAMDataset>")
    assert ImageReader(path).metadata.pixel_size is None


def test_files_without_gis_metadata_do_not_import_rasterio(tmp_path):
    for name in ("a.jpg", "a.png", "a.jp2", "well_B1.tif", "well_B2.tif"):
        Image.fromarray(RGB[..., 0]).save(tmp_path / name)
    (tmp_path / "a.jpg.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    script = (
        "import pathlib, sys; from vwlda.images.decode import ImageReader;"
        "from vwlda.io.datasets.image_list import find_images; root = pathlib.Path(sys.argv[1]);"
        "images = [ImageReader(root / entry.id).read_image(None) for entry in find_images(root).entries];"
        "print(len(images), *sys.modules)"
    )
    n_images, *modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert n_images == "5" and "rasterio" not in modules


def test_color_interpretation_orders_bands(tmp_path):
    attributes = {"colorinterp": [ColorInterp.blue, ColorInterp.green, ColorInterp.red]}
    path = write_raster(tmp_path / "a.tif", RGB[..., ::-1], photometric="MINISBLACK", attributes=attributes)
    assert np.array_equal(ImageReader(path).read_image(None).pixels, RGB)
