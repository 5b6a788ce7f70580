"""Recursive listing of the files under a directory that may be images. No image is decoded."""

import heapq
import os
from collections import defaultdict
from pathlib import Path

from vwlda.core.messages import escape_control_chars, format_warning
from vwlda.errors import VwldaError
from vwlda.images import signatures
from vwlda.images.ids import escape_file_name
from vwlda.images.sidecars import RASTER_SIDECAR_SUFFIXES
from vwlda.io.datasets.split_names import parse_split_name

OUTPUT_MARKER_FILE = ".vwlda"  # Marks an output directory of vwlda, and contains the directory's type.
LINK_DIRECTORY_TYPE = "links"  # The output of `group --links`. Users rename its clusters, and use them as classes.
_SYSTEM_FILE_NAMES = frozenset({"__macosx", "thumbs.db", "@eadir", "$recycle.bin", "system volume information"})


def list_image_files(root: Path) -> tuple[dict[str, str], list[str]]:
    """Return the path of each image under `root`, by id, and warnings about skipped files and directories.

    A file is listed if it has the suffix or the signature of an image. Symbolic links are followed. Hidden files,
    system files, GIS sidecar files and output directories of vwlda are skipped without a warning.
    """
    walker = _DirectoryWalker(root)
    while walker.pending_directories:
        walker.scan_next_directory()
    warnings = []
    for reason, image_ids in sorted(walker.skipped_by_reason.items()):
        warnings += format_warning(reason, sorted(image_ids))
    return walker.paths_by_id, warnings


def read_output_marker(directory: Path) -> str | None:
    """Return the type of an output directory of vwlda, or None for any other directory."""
    marker = directory / OUTPUT_MARKER_FILE
    return marker.read_text(encoding="utf-8", errors="replace").strip() if marker.is_file() else None


def _is_linked_split_directory(directory: Path) -> bool:
    return parse_split_name(directory.name) is not None and read_output_marker(directory) == LINK_DIRECTORY_TYPE


class _DirectoryWalker:
    """Best-first traversal that scans each directory once, even if symbolic links give it several paths.

    A path inside a split directory has priority, followed by the path with the fewest links.
    """

    def __init__(self, root: Path) -> None:
        self.paths_by_id: dict[str, str] = {}
        self.skipped_by_reason: dict[str, list[str]] = defaultdict(list)
        # A heap of (is outside the split directories, link count, id prefix, path).
        self.pending_directories: list[tuple[bool, int, str, str]] = [(False, 0, "", str(root))]
        # A link to an ancestor of `root` is a cycle too, and would include the siblings of `root`.
        self._visited_paths = {str(parent) for parent in Path(os.path.realpath(root)).parents}

    def scan_next_directory(self) -> None:
        _, n_links, id_prefix, directory = heapq.heappop(self.pending_directories)
        real_path = os.path.realpath(directory)
        if real_path in self._visited_paths:
            self.skipped_by_reason["Skipped, as a link cycle or a second path to a directory"].append(id_prefix)
            return
        self._visited_paths.add(real_path)
        try:
            with os.scandir(directory) as listing:
                children = list(listing)
        except OSError as error:
            if not id_prefix:
                message = f"Cannot read {escape_control_chars(directory)}: {error.strerror}. Check its permissions."
                raise VwldaError(message) from error
            self.skipped_by_reason["Directories that cannot be read"].append(id_prefix)
            return
        # Nested outputs of vwlda are skipped, except for a directory of links that the user has named as a split.
        is_nested_output = id_prefix and any(child.name == OUTPUT_MARKER_FILE for child in children)
        if is_nested_output and not _is_linked_split_directory(Path(directory)):
            return
        for child in children:
            if not child.name.startswith(".") and child.name.lower() not in _SYSTEM_FILE_NAMES:
                self._visit_entry(child, id_prefix + escape_file_name(child.name), n_links)

    def _visit_entry(self, child: os.DirEntry[str], child_id: str, n_links: int) -> None:
        try:
            if child.is_dir():
                is_outside_splits = parse_split_name(child_id.partition("/")[0]) is None
                priority = is_outside_splits, n_links + child.is_symlink()
                heapq.heappush(self.pending_directories, (*priority, child_id + "/", child.path))
            elif child.is_file():
                self._visit_file(child, child_id)
            elif child.is_symlink():
                child.stat()  # Raises for a broken link.
        except OSError:
            reason = "Broken links" if child.is_symlink() else "Files that cannot be read"
            self.skipped_by_reason[reason].append(child_id)

    def _visit_file(self, child: os.DirEntry[str], image_id: str) -> None:
        _, dot, suffix = child.name.lower().rpartition(".")
        if dot and suffix in signatures.IMAGE_SUFFIXES:
            self.paths_by_id[image_id] = child.path
            return
        if dot + suffix in RASTER_SIDECAR_SUFFIXES:
            return
        format_name = signatures.detect_image_format(signatures.read_format_header(Path(child.path)))
        # Many camera raw formats have a TIFF signature.
        if dot and suffix in signatures.UNSUPPORTED_IMAGE_SUFFIXES and format_name in (None, "TIFF"):
            self.skipped_by_reason["Images in unsupported formats; export them as JPEG, PNG or TIFF"].append(image_id)
        elif format_name:
            self.paths_by_id[image_id] = child.path
