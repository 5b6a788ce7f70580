"""Access to the image files behind the rows of a word table, for the stages that need pixels: maps and reports."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from vwlda.core.batch import ImageTable
from vwlda.core.messages import escape_control_chars, format_warning
from vwlda.errors import VwldaError
from vwlda.images.decode import ImageReader
from vwlda.images.ids import make_absolute_path, path_of
from vwlda.images.preprocessing import PreprocessedImage
from vwlda.images.raster import UnreadableImageError, Window
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.loaders.extractor import FeatureExtractor, ImageRef, compute_pixel_hash
from vwlda.options.extraction import ExtractSettings

REASON_IMAGE_MISSING = "not found"
REASON_IMAGE_CHANGED = "changed since extraction"


@dataclass(frozen=True)
class SourceImageResolver:
    """Loader of the images under `root` that verifies that they have not changed since extraction.

    `settings` are those under which the pixel hashes were computed. If None, only the image sizes are verified.
    """

    root: Path
    settings: ExtractSettings | None

    @classmethod
    def from_image_root(
        cls, override: Path | None, recorded: Path | None, codebook: CodebookFile | None
    ) -> Self | None:
        """Use `override` (the option `--images`) or else the root `recorded` in the input. Return None without both."""
        if override and not override.is_dir():
            raise VwldaError(f"--images {override} is not a directory. Pass the directory that contains the images.")
        root = override or recorded
        return cls(make_absolute_path(root), codebook.codebook.settings if codebook else None) if root else None

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.root, self.settings or ExtractSettings())

    def open_image(self, image_id: str) -> ImageReader:
        """Return a reader of the image, without verification. An id that points outside `root` counts as not found."""
        path = make_absolute_path(path_of(self.root, image_id))
        if not (path.is_relative_to(self.root) and path.is_file()):
            raise UnreadableImageError(REASON_IMAGE_MISSING)
        return self._extractor.open_image(ImageRef(image_id))

    def load_verified_image(self, table: ImageTable, row: int, is_full_size: bool = False) -> PreprocessedImage:
        """Return the image or window of `row` at the extraction resolution, unless `is_full_size`.

        Raise UnreadableImageError if it is missing or unreadable, or if its size or pixel hash differs from `table`.
        """
        size, pixel_hash = (int(table.widths[row]), int(table.heights[row])), table.pixel_hashes[row]
        image_size = table.image_widths[row], table.image_heights[row]
        window = Window(int(table.lefts[row]), int(table.tops[row]), *size) if table.image_widths[row] else None
        image_ref = ImageRef(table.ids[row], window=window)
        try:
            reader = self.open_image(image_ref.id)
            if window and (reader.metadata.width, reader.metadata.height) != image_size:
                raise UnreadableImageError(REASON_IMAGE_CHANGED)
            image = self._extractor.load_image(image_ref)
            has_other_size = size[0] and size != (image.width, image.height)
            if has_other_size or (self.settings and pixel_hash and pixel_hash != compute_pixel_hash(image)):
                raise UnreadableImageError(REASON_IMAGE_CHANGED)
            needs_reload = is_full_size and image.pixels.shape[:2] != (image.height, image.width)
            return self._extractor.load_image(image_ref, is_full_size=True) if needs_reload else image
        except OSError as error:
            raise UnreadableImageError(f"unreadable ({error.strerror})") from error

    def report_image_errors(self, reasons: dict[str, str], *, is_fatal: bool) -> None:
        """Log warnings for the images that failed to load, or raise if `is_fatal`. `reasons` is keyed by image id."""
        missing = [image_id for image_id, reason in reasons.items() if reason == REASON_IMAGE_MISSING]
        failed = [f"{image_id} ({reason})" for image_id, reason in reasons.items() if reason != REASON_IMAGE_MISSING]
        missing_warnings = format_warning(f"Images not in {escape_control_chars(self.root)}", missing)
        failed_warnings = format_warning("Images not drawn", failed)
        messages = [f"{warning}. If they have moved, give --images their directory." for warning in missing_warnings]
        messages += [f"{warning}. Extract again, or give --images the originals." for warning in failed_warnings]
        if is_fatal and messages:
            raise VwldaError(" ".join(messages))
        for message in messages:
            logging.getLogger(__name__).warning("%s", message)
