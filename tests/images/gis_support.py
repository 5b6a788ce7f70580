"""Writers of georeferenced test files, and access to the samples that the readers return."""

import numpy as np
import rasterio

from tests.images.support import make_smooth_noise, to_uint8
from vwlda.images.decode import ImageReader
from vwlda.options.extraction import ExtractSettings

RGB = to_uint8(make_smooth_noise(48, 64, 3))
UTM_TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def write_raster(path, samples, crs="EPSG:32633", transform=UTM_TRANSFORM, driver="GTiff", attributes=None, **options):
    """Write `samples`, with bands on the last axis, and set the data set `attributes`, such as `scales`."""
    bands = np.atleast_3d(samples).transpose(2, 0, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", driver, *bands.shape[::-1], crs, transform, bands.dtype, **options) as dataset:
        dataset.write(bands)
        for name, value in (attributes or {}).items():
            setattr(dataset, name, value)
    return path


def write_vrt(path, source_names, body=""):
    """Write a 64 x 48 VRT whose bands are the first bands of `source_names`, which are relative to `path`."""
    bands = "".join(
        f'<VRTRasterBand dataType="Byte"><Description>name {index}</Description><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{name}</SourceFilename></SimpleSource></VRTRasterBand>'
        for index, name in enumerate(source_names)
    )
    georeference = "<SRS>EPSG:32633</SRS><GeoTransform>500000,10,0,4000000,0,-10</GeoTransform>"
    path.write_text(f'<VRTDataset rasterXSize="64" rasterYSize="48">{georeference}{bands}{body}</VRTDataset>')
    return path


def read_raster(image_input, **settings):
    return ImageReader(image_input, ExtractSettings(**settings)).sample_raster()
