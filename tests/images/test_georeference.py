"""Georeferences: where they are found, the ground areas that they give, and how they reach a map."""

import os
from contextlib import closing

import numpy as np
import pytest
import rasterio
import rasterio.warp
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from tests.images.gis_support import RGB, UTM_TRANSFORM, read_raster, write_raster
from tests.images.support import GEOTIFF_TAGS, make_exif, write_tiff
from vwlda.core.parallel import SERIAL_EXECUTOR
from vwlda.images.decode import ImageReader
from vwlda.images.pixel_areas import compute_pixel_areas
from vwlda.images.raster import Window
from vwlda.images.tiled_map import TiledTiffWriter
from vwlda.options.extraction import ExtractSettings

WORLD_FILE = "10\n0\n0\n-10\n500005\n3999995\n"
MERCATOR_TRANSFORM = Affine(1, 0, 1e6, 0, -1, 8_399_738)  # at 60 degrees north
WHOLE_IMAGE = Window(0, 0, 64, 48)


def measure_area(path, window=WHOLE_IMAGE):
    return np.broadcast_to(compute_pixel_areas(ImageReader(path).metadata, window), window.size[::-1]).sum()


def compute_reference_area(crs, transform, window):
    """Apply the shoelace formula to the outline of `window`, in an equal-area projection that is centered on it."""
    corners = [(window.left, window.top), (window.right, window.top), (window.right, window.bottom)]
    corners += [(window.left, window.bottom), corners[0]]
    outline = np.vstack([np.linspace(corners[index], corners[index + 1], 50) for index in range(4)])
    x, y = np.reshape(transform, (3, 3))[:2] @ [*outline.T, np.ones(len(outline))]
    (longitude,), (latitude,) = rasterio.warp.transform(crs, "EPSG:4326", [x.mean()], [y.mean()])
    x, y = np.array(rasterio.warp.transform(crs, f"+proj=laea +lon_0={longitude} +lat_0={latitude} +datum=WGS84", x, y))
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def write_map(source_path):
    """Write an empty map of the image at `source_path`, and return its path."""
    metadata, map_path = ImageReader(source_path).metadata, source_path.with_name("map.tif")
    with closing(TiledTiffWriter(metadata.width, metadata.height, np.uint8, 255)) as writer:
        writer.write_file(map_path, metadata, SERIAL_EXECUTOR)
    return map_path


@pytest.mark.parametrize(
    ("crs", "transform", "options"),
    [
        ("EPSG:2263+6360", Affine(1, 0, 980_000, 0, -1, 200_000), {}),  # US survey feet, with a vertical CRS
        ("EPSG:2222", Affine(3, 4, 700_000, 4, -3, 900_000), {}),  # international feet, rotated
        ("+proj=utm +zone=33 +datum=WGS84 +units=km", Affine(0.01, 0, 500, 0, -0.01, 4000), {}),
        ("EPSG:4326", Affine(1e-5, 0, 10, 0, -1e-5, 60), {"GEOTIFF_KEYS_FLAVOR": "ESRI_PE"}),
        ("EPSG:4326", Affine(0.2, 0, 175, 0, -0.2, -60), {}),  # across the antimeridian
        ("EPSG:4807", Affine(1e-3, 0, 1, 0, -1e-3, 54), {}),  # grads
        ("EPSG:3857", MERCATOR_TRANSFORM, {"GEOTIFF_KEYS_FLAVOR": "ESRI_PE"}),
        ("ESRI:102100", MERCATOR_TRANSFORM, {}),
        ("EPSG:3395", MERCATOR_TRANSFORM, {}),  # ellipsoidal Mercator
        (
            'PROJCS["Réseau",GEOGCS["Réseau",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],'
            'UNIT["degree",0.0174532925199433]],PROJECTION["Mercator_1SP"],PARAMETER["central_meridian",7],'
            'PARAMETER["scale_factor",1],UNIT["metre",1]]',
            MERCATOR_TRANSFORM,
            {},
        ),
        ("EPSG:4087", MERCATOR_TRANSFORM, {}),  # equirectangular
        ("EPSG:3413", Affine(5e4, 0, -5e5, 0, -5e4, 5e5), {}),  # polar stereographic, around the pole
    ],
)
def test_areas_are_true_and_map_keeps_georeference(tmp_path, crs, transform, options):
    path = write_raster(tmp_path / "a.tif", RGB, crs, transform, **options)
    for window in (WHOLE_IMAGE, Window(41, 3, 20, 10)):
        assert measure_area(path, window) == pytest.approx(compute_reference_area(crs, transform, window), rel=1e-3)
    with rasterio.open(path) as source, rasterio.open(write_map(path)) as label_map:
        assert (label_map.transform, label_map.nodata) == (source.transform, 255)
        assert label_map.crs.to_proj4() == source.crs.to_proj4()


@pytest.mark.parametrize(
    ("crs", "transform", "expected"),
    [
        ("EPSG:32633", UTM_TRANSFORM, (10, 10)),
        ("EPSG:3857", MERCATOR_TRANSFORM, (0.5013, 0.5004)),
        ("EPSG:4326", Affine(1e-5, 0, 10, 0, -1e-5, 60), (0.5580, 1.1141)),
        ('LOCAL_CS["site",UNIT["foot",0.3048]]', UTM_TRANSFORM, (3.048, 3.048)),
    ],
)
def test_pixel_size_is_ground_size(tmp_path, crs, transform, expected):
    pixel_size = ImageReader(write_raster(tmp_path / "a.tif", RGB, crs, transform).read_bytes()).metadata.pixel_size
    assert pixel_size.unit == "metre" and pixel_size[:2] == pytest.approx(expected, rel=2e-4)


def test_unknown_epsg_code_does_not_prevent_reading(tmp_path):
    tags = [*GEOTIFF_TAGS[:2], (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 1234))]
    path = write_tiff(tmp_path / "a.tif", RGB, extratags=tags)
    assert np.array_equal(read_raster(path).samples, RGB)
    assert ImageReader(write_map(path)).metadata.georeference.transform == UTM_TRANSFORM


def test_pixels_outside_projection_domain_do_not_prevent_areas(tmp_path):
    path = write_raster(tmp_path / "a.tif", RGB, "ESRI:54009", Affine(5.7e5, 0, -1.824e7, 0, -3.8e5, 9.12e6))
    assert measure_area(path, Window(28, 20, 8, 8)) == pytest.approx(64 * 5.7e5 * 3.8e5, rel=0.1)
    assert np.isfinite(measure_area(path))


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_crs_with_non_ascii_name_reaches_map(tmp_path, encoding):
    citation = "Réseau géodésique|".encode(encoding)
    keys = 1024, 0, 1, 1, 1026, 34737, len(citation), 0, 2048, 0, 1, 4326, 3072, 0, 1, 32767, 3074, 0, 1, 16033
    tags = [*GEOTIFF_TAGS[:2], (34735, "H", 28, (1, 1, 0, 6, *keys, 3076, 0, 1, 9001)), (34737, "s", 0, citation)]
    path = write_tiff(tmp_path / "a.tif", RGB, extratags=tags)
    assert measure_area(path) == 64 * 48 * 100
    with rasterio.open(write_map(path)) as label_map:
        assert (label_map.crs.to_epsg(), label_map.transform) == (32633, UTM_TRANSFORM)


@pytest.mark.skipif(os.name == "nt" or os.uname().sysname == "Darwin", reason="File names must be Unicode there.")
def test_path_that_is_not_utf8_is_read_and_written(tmp_path):
    path = write_tiff(tmp_path / os.fsdecode(b"caf\xe9") / "a.tif", RGB, extratags=GEOTIFF_TAGS)
    assert ImageReader(write_map(path)).metadata.georeference.transform == UTM_TRANSFORM


@pytest.mark.parametrize(
    ("name", "world_file_name"),
    [("a.png", "a.pgw"), ("a.JPG", "a.JGW"), ("a.tif", "a.tfw"), ("a.bmp", "a.bmpw"), ("a.jp2", "a.wld")],
)
def test_world_file_gives_transform_and_prj_file_gives_crs(tmp_path, name, world_file_name):
    Image.fromarray(RGB).save(path := tmp_path / name)
    expected_samples = read_raster(path).samples
    assert not ImageReader(path).metadata.is_large_raster
    (tmp_path / world_file_name).write_text(WORLD_FILE)
    metadata = ImageReader(path).metadata
    assert metadata.is_large_raster and metadata.pixel_size is None
    assert np.array_equal(read_raster(path).samples, expected_samples)
    with rasterio.open(write_map(path)) as label_map:
        assert (label_map.transform, label_map.crs) == (UTM_TRANSFORM, None)
    (tmp_path / "a.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    assert measure_area(path) == 64 * 48 * 100


def test_unrelated_file_with_sidecar_suffix_is_ignored(tmp_path):
    path = write_tiff(tmp_path / "a.tif", RGB)
    for name in ("a.tab", "a.aux"):
        (tmp_path / name).write_text("area\tmean\n")
    assert not ImageReader(path).metadata.is_large_raster and np.array_equal(read_raster(path).samples, RGB)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.jp2"])
def test_world_file_does_not_make_format_2_model_split_image(tmp_path, name):
    Image.fromarray(RGB).save(path := tmp_path / name)
    (tmp_path / "a.wld").write_text(WORLD_FILE)
    metadata = ImageReader(path, ExtractSettings(reading_version=2)).metadata
    assert metadata.georeference.transform == UTM_TRANSFORM and not metadata.is_large_raster
    assert ImageReader(path).metadata.is_large_raster


def test_world_file_refers_to_stored_pixels(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png", exif=make_exif(6))
    (tmp_path / "a.pgw").write_text(WORLD_FILE)
    reader = ImageReader(path)
    assert (reader.metadata.width, reader.metadata.height) == (64, 48)
    assert np.array_equal(reader.read_image(None).pixels, RGB)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {"driver": "PNG"}),  # GDAL writes an .aux.xml file.
        ("a.tif", {"PROFILE": "BASELINE"}),
        ("a.jp2", {"driver": "JP2OpenJPEG", "REVERSIBLE": "YES", "QUALITY": 100, "GMLJP2": "NO"}),
        ("a.jp2", {"driver": "JP2OpenJPEG", "REVERSIBLE": "YES", "QUALITY": 100, "GeoJP2": "NO"}),
    ],
)
def test_aux_xml_and_jpeg_2000_georeference_reaches_map(tmp_path, name, options):
    path = write_raster(tmp_path / name, RGB, **options)
    assert np.array_equal(ImageReader(path).read_image(None).pixels, RGB)
    with rasterio.open(write_map(path)) as label_map:
        assert (label_map.crs.to_epsg(), label_map.transform) == (32633, UTM_TRANSFORM)


def test_ground_control_points_give_areas_and_reach_map(tmp_path):
    gcps = [GroundControlPoint(row, col, 5e5 + 2 * col, 4e6 - 3 * row) for row in (0, 48) for col in (0, 64)]
    path = write_raster(tmp_path / "a.tif", RGB, transform=None, gcps=gcps)
    assert measure_area(path) == pytest.approx(64 * 48 * 6)
    with rasterio.open(write_map(path)) as label_map:
        map_gcps, crs = label_map.gcps
    assert crs.to_epsg() == 32633
    assert [(gcp.row, gcp.col, gcp.x, gcp.y) for gcp in map_gcps] == [(gcp.row, gcp.col, gcp.x, gcp.y) for gcp in gcps]


@pytest.mark.parametrize("profile", ["GDALGeoTIFF", "BASELINE"], ids=["tag", "rpb file"])
def test_rpcs_give_areas_and_reach_map(tmp_path, profile):
    # The model is linear, with 0.002 degrees for 32 columns and for 24 rows.
    basis = np.eye(20)
    lines, samples = (basis[0].tolist(), (-basis[2]).tolist(), 24, 24), (basis[0].tolist(), basis[1].tolist(), 32, 32)
    rpcs = RPC(0, 500, 25, 0.002, *lines, 55, 0.002, *samples)
    path = write_raster(tmp_path / "a.tif", RGB, None, None, rpcs=rpcs, PROFILE=profile)
    expected = compute_reference_area("EPSG:4326", Affine(0.002 / 32, 0, 54.998, 0, -0.002 / 24, 25.002), WHOLE_IMAGE)
    assert measure_area(path) == pytest.approx(expected, rel=1e-3)
    with rasterio.open(write_map(path)) as label_map:
        assert (label_map.rpcs.lat_off, label_map.rpcs.samp_num_coeff) == (25, basis[1].tolist())
