"""Microscope files: their sub-images, Z projection, pixel sizes and channel names."""

import numpy as np
import pytest
import tifffile

from tests.images.gis_support import RGB, read_raster
from tests.images.support import encode_with_tifffile
from vwlda.errors import VwldaError
from vwlda.images.decode import ImageReader, UnreadableImageError
from vwlda.images.raster import Window
from vwlda.images.sources import ImageSource, list_fragments, require_single_image

HYPERSTACK = np.random.default_rng(0).integers(0, 256, (3, 4, 2, 20, 24), np.uint16)  # TZCYX


def read_channels(path, fragment="", **settings):
    return read_raster(ImageSource(path, fragment), **settings).samples.transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True}),  # ImageJ's layout above 4 GB
        ("TZCYX", {"imagej": True, "compression": "zlib"}),
        ("TZCYX", {"ome": True}),
        ("CZTYX", {"ome": True, "tile": (16, 16), "compression": "zlib"}),
        ("ZTCYX", {}),
    ],
)
def test_each_time_point_is_an_image_with_projected_z_planes(tmp_path, axes, options):
    samples = HYPERSTACK.transpose(["TZCYX".index(axis) for axis in axes])
    tifffile.imwrite(path := tmp_path / "a.tif", samples, photometric="minisblack", metadata={"axes": axes}, **options)
    assert list_fragments(path) == ["time=0", "time=1", "time=2"]
    for time, stack in enumerate(HYPERSTACK):
        assert np.array_equal(read_channels(path, f"time={time}"), stack.max(axis=0))
        assert np.array_equal(read_channels(path, f"time={time}", plane=4), stack[3])
    assert np.array_equal(read_channels(path, plane="max"), HYPERSTACK[0].max(axis=0))
    assert read_raster(path).n_frames == 1
    with pytest.raises(UnreadableImageError, match="4 Z planes, but --plane is 5"):
        read_channels(path, plane=5)
    with pytest.raises(UnreadableImageError, match="no image time=3"):
        read_channels(path, "time=3")


def test_positions_and_time_points_are_combined(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", HYPERSTACK, photometric="minisblack", metadata={"axes": "TRCYX"})
    assert list_fragments(path) == [f"position={position}&time={time}" for position in range(4) for time in range(3)]
    assert np.array_equal(read_channels(path, "position=3&time=1"), HYPERSTACK[1, 3])
    with pytest.raises(VwldaError, match=r"contains 12 images.*a\.tif#position=0&time=0"):
        require_single_image(path)
    assert ImageSource.from_user_path(f"{path}#position=3&time=1") == ImageSource(path, "position=3&time=1")


def test_each_series_has_its_own_size_and_metadata(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        for index, names in enumerate((["DAPI", "GFP"], ["RFP", "Cy5"])):
            metadata = {"axes": "CYX", "PhysicalSizeX": 0.5 + index, "Channel": {"Name": names}}
            writer.write(HYPERSTACK[index, 0, :, index:], metadata=metadata)
        writer.write(RGB, metadata={"Name": "macro image"})
    assert list_fragments(path) == ["series=0", "series=1"]
    reader = ImageReader(ImageSource(path, "series=1"))
    assert reader.metadata.pixel_size == (1.5, 1.5, "micrometre") and reader.metadata.height == 19
    assert reader.sample_raster().band_names == ("RFP", "Cy5")
    assert np.array_equal(read_channels(path, "series=1"), HYPERSTACK[1, 0, :, 1:])


def test_series_of_other_sizes_are_images_but_thumbnails_are_not(tmp_path):
    plane = HYPERSTACK[0, 0, 0]
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        for samples in (plane, plane[:15, :17], plane[::4, ::4], RGB):
            writer.write(samples)
    assert list_fragments(path) == ["series=0", "series=1"]
    assert np.array_equal(read_channels(path, "series=1")[0], plane[:15, :17])


@pytest.mark.parametrize("n_planes", [3, 4])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_declared_axis_that_is_stored_as_rgb_samples_is_not_color(tmp_path, n_planes, compression):
    samples = HYPERSTACK[:2, :n_planes, 0]
    options = {"photometric": "rgb", "planarconfig": "separate", "compression": compression}
    tifffile.imwrite(path := tmp_path / "a.tif", samples, metadata={"axes": "CZYX"}, **options)
    assert np.array_equal(read_channels(path), samples.max(axis=1))
    assert np.array_equal(read_channels(path, plane=2), samples[:, 1])
    tifffile.imwrite(path := tmp_path / "b.tif", samples[0], metadata={"axes": "TYX"}, **options)
    assert list_fragments(path) == [f"time={time}" for time in range(n_planes)]
    assert np.array_equal(read_channels(path, "time=2"), samples[:1, 2])


@pytest.mark.parametrize("metadata", [None, {}])
def test_pages_without_declared_axis_are_z_planes_if_high_bit_depth_or_requested(tmp_path, metadata):
    stack = HYPERSTACK[0, :, 0]
    tifffile.imwrite(path := tmp_path / "a.tif", stack, photometric="minisblack", metadata=metadata)
    assert np.array_equal(read_channels(path)[0], stack.max(axis=0)) and read_raster(path).n_frames == 1
    assert np.array_equal(read_channels(path, reading_version=2)[0], stack[0])
    assert np.array_equal(read_channels(path, bands=(1, 2)), stack)
    tifffile.imwrite(path, stack.astype(np.uint8), photometric="minisblack", metadata=metadata)
    assert np.array_equal(read_channels(path)[0], stack[0]) and read_raster(path).n_frames == 4
    assert np.array_equal(read_channels(path, plane="max")[0], stack.max(axis=0))
    assert np.array_equal(read_channels(path, plane=3)[0], stack[2])


def test_file_of_multi_file_set_has_only_its_own_planes(tmp_path):
    pixels = 'DimensionOrder="XYCZT" Type="uint16" SizeX="24" SizeY="20" SizeC="2" SizeZ="4" SizeT="1"'
    images = "".join(
        f'<Image ID="Image:{index}"><Pixels {pixels} PhysicalSizeX="{index + 1}"><TiffData IFD="0" PlaneCount="8">'
        f'<UUID FileName="{index}.ome.tif">urn:uuid:{index}</UUID></TiffData></Pixels></Image>'
        for index in range(2)
    )
    for index in range(2):
        xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{index}">{images}</OME>'
        path = tmp_path / f"{index}.ome.tif"
        tifffile.imwrite(path, HYPERSTACK[index], photometric="minisblack", description=xml, metadata=None, ome=False)
        assert list_fragments(path) == [""] and ImageReader(path).metadata.pixel_size.width == index + 1
        assert np.array_equal(read_channels(path), HYPERSTACK[index].max(axis=0))


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "metadata": {"axes": "ZYX"}},
        {"description": "ImageJ=1.54\nimages=4\n", "metadata": None},
        {"volumetric": True},
        {"volumetric": True, "tile": (3, 16, 16), "compression": "zlib"},
    ],
)
def test_windows_of_z_stack_are_projected(options):
    stack = HYPERSTACK[0, :, 0].astype(np.uint8)
    reader, window = ImageReader(encode_with_tifffile(stack, photometric="minisblack", **options)), Window(5, 3, 14, 15)
    assert np.array_equal(next(reader.read_windows([window])).pixels, stack.max(axis=0)[window.slices])


def make_imagej_options(resolution, **units):
    text = "".join(f"{key}={unit}\n" for key, unit in units.items())
    return {
        "description": f"ImageJ=1.54\n{text}".encode(),
        "metadata": None,
        "resolution": resolution,
        "resolutionunit": 1,
    }


PHILIPS_DESCRIPTION = (
    '<DataObject ObjectType="DPUfsImport"><Attribute Name="DICOM_PIXEL_SPACING">"0.02" "0.02"</Attribute>'
    '<DataObject ObjectType="PixelDataRepresentation">'
    '<Attribute Name="DICOM_PIXEL_SPACING">"0.00025" "0.0005"</Attribute></DataObject></DataObject>'
)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"description": "Aperio Image Library v12\r\n64x48|MPP = 1,996000|a = 1", "metadata": None}, (1.996, 1.996)),
        ({"description": PHILIPS_DESCRIPTION, "software": "Philips DP v1.0", "metadata": None}, (0.5, 0.25)),
        ({"ome": True, "metadata": {"PhysicalSizeX": "0,25", "PhysicalSizeY": "0,5"}}, (0.25, 0.5)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 2, "PhysicalSizeXUnit": "Å"}}, (2e-4, 2e-4)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 352.78, "PhysicalSizeY": 352.78}}, None),  # 72 dpi
        (make_imagej_options((2, 0.002), unit="um", yunit="nm"), (0.5, 0.5)),
        (make_imagej_options((0.5, 0.5), unit="\\u00C5"), (2e-4, 2e-4)),
        (make_imagej_options((0.5, 0.5), unit="\N{ANGSTROM SIGN}"), (2e-4, 2e-4)),
        (make_imagej_options((0.5, 0.5), unit="Angstroms"), (2e-4, 2e-4)),
        (make_imagej_options((4, 4), unit="\\u00B5m"), (0.25, 0.25)),
        (make_imagej_options((4, 4), unit="micrometres"), (0.25, 0.25)),
        (make_imagej_options((4, 4), unit="pixel"), None),
        (make_imagej_options((50_800, 50_800), unit="inch"), (0.5, 0.5)),
        (make_imagej_options((350, 350), unit="inch"), None),
        ({"resolution": (2, 4), "resolutionunit": "MICROMETER"}, (0.5, 0.25)),
        ({"resolution": (2000, 2000), "resolutionunit": "MILLIMETER"}, (0.5, 0.5)),
        (make_imagej_options((118.11, 118.11), unit="cm"), None),  # 300 dpi
    ],
)
def test_pixel_size_is_parsed(options, expected):
    pixel_size = ImageReader(encode_with_tifffile(RGB[..., 0], **options)).metadata.pixel_size
    assert pixel_size == (expected and pytest.approx((*expected, "micrometre")))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["DAPI", "GFP"] * 4, ("DAPI", "GFP")), (["c:1/2 - a", "c:2/2 - a"] * 4, ()), (["1.tif", "2.tif"] * 4, ())],
)
def test_imagej_labels_name_channels(labels, expected):
    data = encode_with_tifffile(HYPERSTACK[0], imagej=True, metadata={"axes": "ZCYX", "Labels": labels})
    assert read_raster(data).band_names == expected
