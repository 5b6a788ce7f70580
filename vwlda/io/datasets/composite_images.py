"""Images that consist of several files: a VRT with its sources, and a satellite product with one file per band."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from vwlda.core.messages import format_warning
from vwlda.images.band_files import BandFileName, is_resolution_directory, list_product_files, parse_band_file_name
from vwlda.images.ids import escape_file_name
from vwlda.images.raster import UnreadableImageError
from vwlda.images.sources import ImageSource
from vwlda.io.datasets.layout import PathComponents

# What follows the product name in the quality layers, angle layers and previews of Landsat, Sentinel-2 and HLS.
_ANCILLARY_PATTERN = re.compile(
    r"(?:s[rt]_[a-z_]+|(?:\w+_)?(?:b?qa|pvi)|qb|tir|gm|[sv][az]a|fmask|tci|scl|aot|wvp|cld|snw|cloud|snow|visual|"
    r"browse|preview|thumb|thumbnail|(?:true|false)_color|scene_classification)[\W_].*|jpe?g|png",
    re.IGNORECASE,
)
# The masks of Sentinel-2 omit the product name. Some exist for each band, as `MSK_DETFOO_B01.jp2` does.
_SENTINEL_MASK_PATTERN = re.compile(r"MSK_[A-Z]{6}_.*")


@dataclass
class BandProduct:
    """The band files of one image."""

    name: str  # the common start of the file names, which can be empty
    file_ids: list[str]  # in band order; the first identifies the image
    directory: PathComponents  # the directory that contains the product, and may be its class

    @property
    def aliases(self) -> list[str]:
        """The ids by which a labels file can name the image: the product's, and those of the band files."""
        product_id = "/".join(filter(None, [*_get_directory(self.file_ids[0]), self.name]))
        return [*filter(None, [product_id]), *self.file_ids]


@dataclass
class CompositeImages:
    """The files of a directory scan, without those that are only a component of another image."""

    paths_by_id: dict[str, str]
    products: dict[str, BandProduct] = field(default_factory=dict)  # by the id of the first band file
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def from_files(cls, paths_by_id: dict[str, str]) -> Self:
        images = cls(dict(paths_by_id))
        images._exclude_files("Sources of a VRT, read only through it", images._find_vrt_sources())
        images._group_band_files()
        images._exclude_files("Quality layers and previews of satellite products, excluded", images._find_ancillaries())
        images._exclude_product_directories()
        return images

    def _exclude_files(self, reason: str, file_ids: list[str]) -> None:
        self.warnings += format_warning(reason, sorted(file_ids))
        for file_id in file_ids:
            del self.paths_by_id[file_id]

    def _find_vrt_sources(self) -> list[str]:
        source_paths = set()
        for source in (ImageSource(Path(path)) for path in self.paths_by_id.values() if path.lower().endswith(".vrt")):
            source_paths |= {path.resolve() for path in source.list_files()} - {source.path.resolve()}
        candidates = self.paths_by_id.items() if source_paths else ()
        return [file_id for file_id, path in candidates if Path(path).resolve() in source_paths]

    def _group_band_files(self) -> None:
        ids_by_path = {
            Path(path): file_id
            for file_id, path in sorted(self.paths_by_id.items())
            if file_id.lower().endswith((".tif", ".tiff", ".jp2"))
            and parse_band_file_name(name := Path(path).name)
            and not _SENTINEL_MASK_PATTERN.fullmatch(name)
        }
        unstacked_ids: list[str] = []
        while ids_by_path:
            candidate_path, candidate_id = next(reversed(ids_by_path.items()))
            # The scanned directory can itself be a resolution directory, whose siblings are not part of the input.
            files = list_product_files(candidate_path, should_search_siblings="/" in candidate_id)
            file_ids = [ids_by_path.pop(path) for _, path in files if path in ids_by_path]
            ids_by_path.pop(candidate_path, None)
            if len(file_ids) < 2 or not _has_georeferenced_bands(files):
                continue
            from vwlda.images.band_stack import can_stack_band_files

            if not can_stack_band_files(path for _, path in files):  # as for the map sheets B1 and B2
                unstacked_ids += file_ids
                continue
            product_name = escape_file_name(files[0][0].product)
            self.products[file_ids[0]] = BandProduct(product_name, file_ids, _get_directory(file_ids[0]))
            for file_id in file_ids[1:]:
                del self.paths_by_id[file_id]
        reason = "Files named as bands that are not single bands of one extent and CRS, read as separate images"
        self.warnings += format_warning(reason, sorted(unstacked_ids))

    def _find_ancillaries(self) -> list[str]:
        product_keys = {(_get_directory(file_id), product.name) for file_id, product in self.products.items()}
        safe_roots = {_find_safe_root(directory) for directory, _ in product_keys} - {None}

        def is_ancillary(file_id: str) -> bool:
            directory, name = _get_directory(file_id), file_id.rpartition("/")[2]
            if _find_safe_root(directory) in safe_roots or _SENTINEL_MASK_PATTERN.fullmatch(name):
                return True
            splits = [(name[: match.start()], name[match.end() :]) for match in re.finditer("^|[_.-]", name)]
            return any(
                (directory, product) in product_keys and _ANCILLARY_PATTERN.fullmatch(rest) for product, rest in splits
            )

        return list(filter(is_ancillary, self.paths_by_id.keys() - self.products)) if self.products else []

    def _exclude_product_directories(self) -> None:
        """Keep a directory that is named after its only product from becoming a class."""
        image_counts = Counter(map(_get_directory, self.paths_by_id)) if self.products else Counter()
        for product in self.products.values():
            if (safe_root := _find_safe_root(product.directory)) is not None:
                product.directory = safe_root[:-1]
            elif product.directory and image_counts[product.directory] == 1:
                name = product.directory[-1]
                has_product_id = re.search(r"\d", name) and (not product.name or product.name.startswith(name))
                product.directory = product.directory[: -1 if has_product_id or name == product.name else None]


def _get_directory(file_id: str) -> PathComponents:
    """Return the directory of a file, without a final Sentinel-2 resolution directory."""
    directory = tuple(file_id.split("/")[:-1])
    return directory[:-1] if directory and is_resolution_directory(directory[-1]) else directory


def _find_safe_root(directory: PathComponents) -> PathComponents | None:
    """Return the root of the Sentinel-2 SAFE archive that contains `directory`, or None if there is none."""
    for index, name in enumerate(directory):
        if name.upper().endswith(".SAFE") or name == "GRANULE":
            return directory[: index + (name != "GRANULE")]
    return None


def _has_georeferenced_bands(files: list[tuple[BandFileName, Path]]) -> bool:
    """Return whether `files` name several bands and are georeferenced, unlike images of the wells B1 and B2."""
    from vwlda.images.decode import ImageReader

    for _, path in files if len({name.band_name for name, _ in files}) > 1 else ():
        with suppress(UnreadableImageError, OSError):
            return ImageReader(path).metadata.georeference is not None
    return False
