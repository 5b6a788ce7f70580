"""Images that are not one file: band files, VRTs and sub-images, in directory scans, labels files and splits."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from rasterio import Affine

import vwlda
from tests.images.gis_support import RGB, UTM_TRANSFORM, read_raster, write_raster, write_vrt
from tests.images.support import make_smooth_noise, to_uint8, write_tiff
from vwlda.core.sub_images import merge_sub_image_groups
from vwlda.images.decode import ImageReader, UnreadableImageError
from vwlda.images.ids import path_of
from vwlda.images.sources import ImageSource
from vwlda.io.datasets.image_list import find_images
from vwlda.io.formats.feature_store import FeatureStore
from vwlda.options.extraction import LabelOptions

GRAY = RGB[..., 0]


def write_ramp(path, pixel_size=10, offset=0, **options):
    """Write a band of 600 x 480 m, whose value is `offset` plus the easting and southing of each pixel's center."""
    rows, columns = (np.indices((480 // pixel_size, 600 // pixel_size)) + 0.5) * pixel_size
    if path.suffix == ".jp2":
        options |= {"driver": "JP2OpenJPEG", "REVERSIBLE": "YES", "QUALITY": 100}
    samples = (offset + rows + columns).astype(np.uint16)
    write_raster(path, samples, transform=Affine(pixel_size, 0, 5e5, 0, -pixel_size, 4e6), **options)
    return samples


def list_labels(root, **options):
    return {entry.id: entry.label for entry in find_images(root, LabelOptions(**options)).entries}


def test_sentinel_2_archive_is_one_image_on_finest_grid(tmp_path):
    granule = tmp_path / "S2A_MSIL2A_2020.SAFE/GRANULE/L2A_T33"
    bands = [("B8A", 20), ("B02", 10), ("B01", 60), ("B08", 10), ("B11", 20), ("B02", 20), ("SCL", 20), ("TCI", 10)]
    for index, (band, size) in enumerate(bands):
        write_ramp(granule / f"IMG_DATA/R{size}m/T33_2020_{band}_{size}m.jp2", size, 1000 * index)
    for band, size in bands[:3]:
        write_ramp(granule / f"QI_DATA/MSK_DETFOO_{band}.jp2", size)
    ramp = write_ramp(granule / "QI_DATA/MSK_CLDPRB_20m.jp2")
    ((image_id, label),) = list_labels(tmp_path).items()
    assert image_id.endswith("R60m/T33_2020_B01_60m.jp2#bands=all") and label is None
    source = ImageSource.from_id(tmp_path, image_id)
    raster = read_raster(source)
    assert raster.band_names == ("B01", "B02", "B08", "B8A", "B11") and len(source.list_files()) == 5
    expected = np.add.outer(ramp, [2000, 1000, 3000, 0, 4000])
    assert np.array_equal(raster.samples[3:-3, 3:-3], expected[3:-3, 3:-3])  # Bilinear interpolation keeps a ramp.
    metadata = ImageReader(source).metadata
    assert metadata.georeference.transform == UTM_TRANSFORM and metadata.pixel_size == (10, 10, "metre")
    (image_id,) = list_labels(directory := granule / "IMG_DATA/R10m")
    assert read_raster(ImageSource.from_id(directory, image_id)).band_names == ("B02", "B08")


def test_landsat_products_are_images_without_their_quality_layers(tmp_path):
    for directory, product in (("LC08_1", "LC08_1"), ("water", "LC08_2"), ("water", "LC08_3")):
        for band in ("SR_B2", "ST_B10", "SR_B1", "QA_PIXEL", "ST_QA"):
            write_ramp(tmp_path / directory / f"{product}_{band}.TIF", attributes={"scales": [len(band)]})
    image_ids = [f"{name}_SR_B1.TIF#bands=all" for name in ("LC08_1/LC08_1", "water/LC08_2", "water/LC08_3")]
    assert list_labels(tmp_path) == dict(zip(image_ids, [None, "water", "water"], strict=True))
    raster = read_raster(ImageSource.from_id(tmp_path, image_ids[0]))
    assert raster.band_names == ("B1", "B2", "B10") and raster.samples[0, 0].tolist() == [50, 50, 60]
    (tmp_path / "labels.csv").write_text("image,label\nLC08_1,a\nLC08_2_SR_B2.TIF,b\n" + image_ids[2] + ",c\n")
    assert list_labels(tmp_path, labels=tmp_path / "labels.csv") == dict(zip(image_ids, "abc", strict=True))


def test_previews_of_product_are_excluded(tmp_path):
    for name in ("LC08_SR_B1.TIF", "LC08_SR_B2.TIF", "S2/B02.tif", "S2/B03.tif", "S2/L2A_PVI.tif"):
        write_ramp(tmp_path / name)
    for name in ("LC08.jpg", "LC08_TIR.jpg", "LC08_QB.png", "LC08_True_color.png", "LC08_site.jpg", "S2/field.png"):
        Image.fromarray(RGB).save(tmp_path / name)
    expected = ["LC08_SR_B1.TIF#bands=all", "LC08_site.jpg", "S2/B02.tif#bands=all", "S2/field.png"]
    assert list(list_labels(tmp_path)) == expected


def test_nodata_of_coarser_band_does_not_spread(tmp_path):
    write_raster(tmp_path / "red.tif", np.full((48, 64), 500, np.int16), nodata=-9999)
    coarse = np.full((24, 32), 700, np.int16)
    coarse[:, :10] = -9999
    write_raster(tmp_path / "nir.tif", coarse, transform=Affine(20, 0, 5e5, 0, -20, 4e6), nodata=-9999)
    assert list(list_labels(tmp_path)) == ["red.tif#bands=all"]
    raster = read_raster(ImageSource(tmp_path / "red.tif", "bands=all"))
    assert raster.nodata == -9999
    assert (raster.samples[:, :19, 1] == -9999).all() and (raster.samples[:, 20:, 1] == 700).all()


def test_damaged_band_file_is_named(tmp_path):
    for band in (1, 2):
        write_ramp(tmp_path / f"a_B{band}.tif")
    (tmp_path / "a_B3.tif").write_bytes(b"II*\0")
    (image_id,) = list_labels(tmp_path)
    with pytest.raises(UnreadableImageError, match=r"a_B3\.tif"):
        read_raster(ImageSource.from_id(tmp_path, image_id))


def test_wells_map_sheets_and_color_images_are_not_bands(tmp_path):
    for index in (1, 2):
        write_tiff(tmp_path / f"well_B{index}.tif", GRAY)
        write_raster(tmp_path / f"sheet_B{index}.tif", GRAY, transform=Affine(10, 0, 640 * index, 0, -10, 4e6))
        write_raster(tmp_path / f"flight_B{index}.tif", RGB)
    assert list(list_labels(tmp_path)) == sorted(path.name for path in tmp_path.iterdir())
    (warning,) = find_images(tmp_path).warnings
    assert "read as separate images (4)" in warning and "well" not in warning


def test_vrt_replaces_its_sources_and_sidecars_are_not_images(tmp_path):
    for name in ("a.tif", "b.tif", "c.tif", "c.tif.ovr", "c.tif.msk", "c.tif.msk.ovr"):
        write_raster(tmp_path / name, GRAY)
    write_vrt(tmp_path / "inner.vrt", ["a.tif"])
    write_vrt(tmp_path / "stack.vrt", ["inner.vrt", "b.tif"])
    assert list(list_labels(tmp_path)) == ["c.tif", "stack.vrt"]


def test_sub_images_take_label_of_their_row_or_of_their_file(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.stack([GRAY] * 2), imagej=True, metadata={"axes": "TYX"})
    write_tiff(literal_path := tmp_path / "a.tif#time=0", GRAY)
    (labels_path := tmp_path / "labels.csv").write_text("image,label\na.tif#time=1,late\na,any\n")
    assert list_labels(path, labels=labels_path) == {"a.tif#time=0": "any", "a.tif#time=1": "late"}
    assert [path_of(tmp_path, image_id) for image_id in list_labels(tmp_path)] == [path, path, literal_path]


def test_sub_images_share_a_split_group_unless_a_class_has_only_their_file():
    rows = [
        ("a#series=0", "x", 5, 1),
        ("a#series=1", "x", 6, 1),
        ("b#time=0", "x", 6, 1),  # a near-duplicate of the previous row
        ("b#time=1", "x", 1, 1),
        ("c", "x", 7, 7),
        ("d#position=0&time=0", "y", 8, 8),
        ("d#position=0&time=1", "y", 9, 8),
        ("d#position=1&time=0", "y", 10, 10),
    ]
    image_ids, labels, keys, expected = zip(*rows, strict=True)
    assert merge_sub_image_groups(keys, image_ids, labels) == list(expected)


@pytest.mark.parametrize("window", [0, 32])
def test_change_to_any_file_of_an_image_invalidates_its_features(tmp_path, window):
    root = tmp_path / "images"
    for index, name in enumerate(("a_B1.tif", "a_B2.tif", "a_B3.tif", "source.tif", "plain.tif")):
        write_raster(root / name, np.roll(GRAY, index))
    write_vrt(root / "b.vrt", ["source.tif"])

    def count_reused():
        return vwlda.extract(root, tmp_path / "features", window=window, descriptors=["colour"], jobs=1)["n_reused"]

    assert (count_reused(), count_reused()) == (0, 3)
    write_raster(root / "a_B3.tif", ~GRAY)
    assert count_reused() == 2
    for name in ("source.tif", "plain.tif", "a_B2.tif"):
        band = '<PAMRasterBand band="1"><NoDataValue>100</NoDataValue></PAMRasterBand>'
        (root / f"{name}.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
        assert count_reused() == 2


def test_time_points_are_extracted_separately_and_share_a_split(tmp_path):
    for index in range(10):
        frames = to_uint8(make_smooth_noise(40, 40, 2, seed=index)).transpose(2, 0, 1)
        write_tiff(tmp_path / f"images/{'ab'[index % 2]}/{index}.tif", frames, imagej=True, metadata={"axes": "TYX"})
    for expected_reused in (0, 20):
        summary = vwlda.extract(tmp_path / "images", tmp_path / "features", test_fraction=0.4, descriptors=["colour"])
        records = FeatureStore.from_directory(tmp_path / "features").records
        assert summary["n_reused"] == expected_reused and summary["splits"] == {"train": 12, "test": 8}
        assert len({record.pixel_hash for record in records}) == len({record.duplicate_of for record in records}) == 20
        assert [record.split for record in records[::2]] == [record.split for record in records[1::2]]
