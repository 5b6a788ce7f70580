"""`ImageSource`, which locates an image on disk: a whole file, a sub-image of a file, or a set of band files."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vwlda.core.messages import format_examples
from vwlda.core.sub_images import ALL_BANDS_FRAGMENT, DIRECTORY_BANDS_FRAGMENT, join_image_id, split_image_id
from vwlda.errors import VwldaError
from vwlda.images.band_files import list_product_files
from vwlda.images.ids import path_of
from vwlda.images.raster import UnreadableImageError
from vwlda.images.sidecars import find_sidecars
from vwlda.images.signatures import NON_TIFF_SUFFIXES, detect_image_format, read_format_header


@dataclass(frozen=True)
class ImageSource:
    """A file, and the fragment of an image id. Without a fragment, a file of several sub-images gives its first."""

    path: Path
    fragment: str = ""

    @classmethod
    def from_id(cls, root: Path, image_id: str) -> Self:
        return cls(path_of(root, image_id), split_image_id(image_id)[1])

    @classmethod
    def from_user_path(cls, path: str | os.PathLike[str]) -> Self:
        """Parse a path that may end with a fragment, as `stack.tif#time=3` does. An existing file has priority."""
        file_path, fragment = split_image_id(os.fspath(path))
        return cls(Path(file_path), fragment) if fragment and not Path(path).exists() else cls(Path(path))

    @property
    def is_vrt(self) -> bool:
        return self.path.suffix.lower() == ".vrt"

    @property
    def is_band_product(self) -> bool:
        return self.fragment in (ALL_BANDS_FRAGMENT, DIRECTORY_BANDS_FRAGMENT)

    @property
    def is_standalone(self) -> bool:
        """Whether the contents of `path` alone determine the image."""
        return not (self.fragment or self.is_vrt or find_sidecars(self.path))

    def find_band_files(self) -> dict[str, Path]:
        """Return the finest file of each band of a band product, by band name and in band order."""
        paths_by_band: dict[str, Path] = {}
        for name, path in list_product_files(self.path, should_search_siblings=self.fragment == ALL_BANDS_FRAGMENT):
            paths_by_band.setdefault(name.band_name, path)
        return paths_by_band

    def list_linked_files(self) -> list[Path]:
        """Return `path`, followed by the files that belong to the image by their names: band files and sidecars."""
        if self.is_band_product:
            return _add_sidecars([self.path, *self.find_band_files().values()])
        return [self.path, *find_sidecars(self.path)]

    def list_files(self) -> list[Path]:
        """Return `path`, followed by all other files that determine the image."""
        if self.is_vrt:
            from vwlda.images.vrt import list_vrt_sources

            with suppress(UnreadableImageError, OSError):  # Decoding reports the error.
                return _add_sidecars([self.path, *(source.path for source in list_vrt_sources(self.path))])
        return self.list_linked_files()


def _add_sidecars(paths: list[Path]) -> list[Path]:
    return list(dict.fromkeys(file for path in paths for file in (path, *find_sidecars(path))))


def list_fragments(path: str | Path) -> list[str]:
    """Return the fragment of each image in a file. That is `[""]` for a file of one image, or an unreadable one."""
    if os.fspath(path).rpartition(".")[2].lower() not in NON_TIFF_SUFFIXES:
        with suppress(Exception):  # Decoding reports the error.
            if detect_image_format(read_format_header(Path(path))) == "TIFF":
                from vwlda.images.tiff_layout import list_tiff_fragments

                return list_tiff_fragments(Path(path))
    return [""]


def require_single_image(path: str | os.PathLike[str]) -> None:
    """Raise `VwldaError` if `path`, as `ImageSource.from_user_path` takes it, denotes several images."""
    source = ImageSource.from_user_path(path)
    if not source.fragment and len(fragments := list_fragments(source.path)) > 1:
        examples = format_examples([join_image_id(os.fspath(path), fragment) for fragment in fragments])
        raise VwldaError(f"{path} contains {len(fragments):,} images. Pass each by its id: {examples}.")
