"""The georeference of a raster: reading it, copying it to a map, and locating pixels on the ground."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import rasterio.warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import CRSError
from rasterio.transform import GCPTransformer, RPCTransformer, from_gcps

from vwlda.images.gdal_files import GdalFile
from vwlda.images.raster import Georeference

_RPC_CRS = "EPSG:4326"


def read_georeference(dataset: Any, prj_path: Path | None = None) -> Georeference | None:
    """Return the georeference of a rasterio data set, if it has one. `prj_path` supplies a missing CRS."""
    transform = None if dataset.transform.is_identity or dataset.transform.is_degenerate else dataset.transform
    gcps, crs = ([], dataset.crs) if transform else dataset.gcps
    if not crs and prj_path:
        with suppress(CRSError):
            crs = CRS.from_wkt(prj_path.read_text(encoding="utf-8-sig", errors="replace"))
    if not (transform or gcps or dataset.rpcs):
        return None
    return Georeference(crs.to_wkt() if crs else None, transform, gcps, dataset.rpcs)


def write_georeference(path: Path, georeference: Georeference) -> None:
    """Make the existing TIFF at `path` a GeoTIFF."""
    with GdalFile(path, "GTiff").open_dataset("r+") as dataset:
        crs = CRS.from_wkt(georeference.crs_wkt) if georeference.crs_wkt else CRS()
        if georeference.transform:
            dataset.transform, dataset.crs = georeference.transform, crs
        if georeference.gcps:
            dataset.gcps = georeference.gcps, crs
        if georeference.rpcs:
            dataset.rpcs = georeference.rpcs


def compute_nominal_pixel_size(georeference: Georeference) -> tuple[float, float] | None:
    """Return the pixel width and height in meters of the map plane, or None unless the CRS has a linear unit."""
    if not georeference.crs_wkt or (crs := CRS.from_wkt(georeference.crs_wkt)).is_geographic:
        return None
    transform, (_, meters_per_unit) = georeference.transform or from_gcps(georeference.gcps), crs.units_factor
    width = float(np.hypot(transform.a, transform.d))
    return (width * meters_per_unit, abs(transform.determinant) / width * meters_per_unit) if width else None


def compute_geocentric_points(georeference: Georeference, columns: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """Return the (n_points, 3) Cartesian coordinates in meters of pixel positions, on the ellipsoid of the CRS.

    A point outside the domain of the projection is NaN. The result is None if the CRS is unknown or local.
    """
    if georeference.crs_wkt and georeference.transform:
        crs, (x, y) = (
            CRS.from_wkt(georeference.crs_wkt),
            np.reshape(georeference.transform, (3, 3))[:2] @ [columns, rows, rows**0],
        )
    elif georeference.rpcs:
        with RPCTransformer(
            georeference.rpcs, RPC_PIXEL_ERROR_THRESHOLD="1e-4", RPC_MAX_ITERATIONS="50"
        ) as transformer:
            heights = np.full(len(rows), georeference.rpcs.height_off)
            crs, (x, y) = CRS.from_string(_RPC_CRS), transformer.xy(rows, columns, heights, offset="ul")
    elif georeference.crs_wkt:
        with GCPTransformer(georeference.gcps) as transformer:
            crs, (x, y) = CRS.from_wkt(georeference.crs_wkt), transformer.xy(rows, columns, offset="ul")
    else:
        return None
    if not (geographic_json := _find_geographic_crs(crs.to_dict(projjson=True))):
        return None
    # The CRS's own datum needs no datum shift, for which PROJ might download a grid.
    geographic_crs = CRS.from_dict(geographic_json)
    angles = _transform_points(crs, geographic_crs, x, y) * geographic_crs.units_factor[1]
    ellipsoid = (geographic_json.get("datum") or geographic_json["datum_ensemble"])["ellipsoid"]
    longitudes, latitudes = np.where(np.isfinite(angles), angles, np.nan)
    return _convert_to_geocentric(longitudes, latitudes, ellipsoid)


def _find_geographic_crs(crs_json: dict) -> dict | None:
    """Return the geographic CRS that a CRS is based on, both as PROJJSON."""
    if crs_json.get("type", "GeographicCRS") == "GeographicCRS":
        return {"type": "GeographicCRS"} | crs_json
    base_json = crs_json.get("base_crs") or crs_json.get("source_crs") or crs_json.get("components", [None])[0]
    return base_json and _find_geographic_crs(base_json)


def _transform_points(source_crs: CRS, target_crs: CRS, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return (2, n_points) coordinates, which are not finite for the points that cannot be transformed."""
    try:
        return np.array(rasterio.warp.transform(source_crs, target_crs, x, y))
    except CPLE_BaseError:  # One such point fails the whole call.
        if len(x) == 1:
            return np.full((2, 1), np.nan)
        halves = slice(len(x) // 2), slice(len(x) // 2, None)
        return np.hstack([_transform_points(source_crs, target_crs, x[half], y[half]) for half in halves])


def _convert_to_geocentric(longitudes: np.ndarray, latitudes: np.ndarray, ellipsoid: dict) -> np.ndarray:
    """Convert geodetic coordinates in radians on a PROJJSON `ellipsoid`."""

    def get_meters(length: Any) -> float:
        return length["value"] * length["unit"]["conversion_factor"] if isinstance(length, dict) else length

    major_axis = get_meters(ellipsoid.get("radius") or ellipsoid["semi_major_axis"])
    if inverse_flattening := ellipsoid.get("inverse_flattening"):
        axis_ratio = 1 - 1 / inverse_flattening
    else:
        axis_ratio = get_meters(ellipsoid.get("semi_minor_axis", major_axis)) / major_axis
    sines, cosines = np.sin(latitudes), np.cos(latitudes)
    prime_vertical_radii = major_axis / np.hypot(cosines, axis_ratio * sines)
    directions = cosines * np.cos(longitudes), cosines * np.sin(longitudes), axis_ratio**2 * sines
    return prime_vertical_radii[:, None] * np.column_stack(directions)
