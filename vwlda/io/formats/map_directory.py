"""Output directories with files for each image: the maps of `infer`, `classify` and `check`, and links of `group`.

The manifest records the source image of each map. That keeps the maps of equally named images apart, and identifies
the maps of deleted images.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from vwlda.core.sub_images import split_image_id
from vwlda.errors import VwldaError
from vwlda.images.ids import path_of
from vwlda.io.datasets.directory_scan import LINK_DIRECTORY_TYPE
from vwlda.io.formats import outputs
from vwlda.io.formats.map_names import compute_max_stem_length, convert_id_to_stem, get_map_stem, normalize_path_key
from vwlda.io.formats.output_manifest import OutputManifest

logger = logging.getLogger(__name__)

MAP_DIRECTORY_TYPE = "maps"
# Exists while links are being written, when the manifest may list links that the user has not deleted but are missing.
_UNFINISHED_FILENAME = ".vwlda-unfinished"


@contextmanager
def open_map_output_directory(
    path: Path, directory_type: str, *inputs: Path | None, image_root: Path | None = None, is_single_file: bool = False
) -> Iterator["MapOutputDirectory"]:
    """Lock the directory `path`, which must not contain any of `inputs`, and yield a writer for it.

    `image_root` is the directory that image ids are relative to. `is_single_file` means that the input is one image
    file, whose maps are added to those of other images.
    """
    max_stem_length = compute_max_stem_length(path)
    with (
        outputs.lock_output_directory(path, directory_type, *inputs) as manifest,
        outputs.create_temp_directory(path / directory_type) as temp_directory,
        outputs.wrap_write_errors(path),
        _require_unmodified_links(manifest) if directory_type == LINK_DIRECTORY_TYPE else nullcontext(),
    ):
        yield MapOutputDirectory(manifest, temp_directory / "new", max_stem_length, image_root, is_single_file)


@contextmanager
def _require_unmodified_links(manifest: OutputManifest) -> Iterator[None]:
    """Raise if the user has added, renamed, moved or deleted links. Such changes are labels, which would be lost.

    A directory from which every link has been deleted counts as empty.
    """
    directory = manifest.directory
    unfinished_path = directory / _UNFINISHED_FILENAME
    paths = [*directory.glob("[!.]*"), *directory.glob("[!.]*/**/[!.]*")]
    names = {path.relative_to(directory).as_posix() for path in paths if not path.is_dir()}
    changed_names = [name for name in sorted(names) if "/" in name and not manifest.get_unmodified_entry(name)]
    if names and not unfinished_path.exists():
        changed_names += [name for name in manifest.entries if "/" in name and not os.path.lexists(directory / name)]
    if changed_names:
        example = directory / changed_names[0]
        raise VwldaError(f"{directory} has been rearranged ({example}), so it is not overwritten. Choose another.")
    unfinished_path.touch()
    yield
    outputs.write_compacted_manifest(manifest)
    unfinished_path.unlink()


class MapOutputDirectory:
    """Writer of per-image files in a locked directory. It is not thread-safe.

    Every `name` parameter is a path relative to the directory, with `/` as the separator. A stem is the name that the
    files of one image share, without their suffixes.
    """

    def __init__(
        self,
        manifest: OutputManifest,
        temp_path: Path,
        max_stem_length: int | None,
        image_root: Path | None,
        is_single_file: bool,
    ) -> None:
        self._manifest, self._directory = manifest, manifest.directory
        self._directory_type = str(manifest.owner)
        self._temp_path, self._max_stem_length = temp_path, max_stem_length
        self._image_root = image_root and image_root.resolve()
        self.is_single_file = is_single_file
        self.n_displaced_images = 0  # Existing images whose stem has been allocated to an image at another path.
        # These dicts are keyed by `normalize_path_key`, of a name in the first and of a stem in the others.
        self._written_names: dict[str, str] = {}
        self._image_ids: dict[str, str] = {}
        self._next_stem_numbers: dict[str, int] = {}
        self._previous_sources = {
            normalize_path_key(get_map_stem(name)): entries[-1].source
            for name, entries in manifest.entries.items()
            if entries[-1].source
        }

    def allocate_unique_stem(self, image_id: str) -> str:
        """Return `image_id` as a safe relative path that is unique on any file system. A collision appends `~N`."""
        base_key, number, stem = self._find_free_stem(image_id)
        self._next_stem_numbers[base_key] = number + 1
        self._image_ids[normalize_path_key(stem)] = image_id
        self.n_displaced_images += self._is_stem_of_other_image(stem, image_id)
        return stem

    def _find_free_stem(self, image_id: str) -> tuple[str, int, str]:
        """Return the key of the stem without `~N`, the number N (1 if it is omitted), and the stem."""
        base_stem = convert_id_to_stem(image_id, self._max_stem_length)
        base_key = normalize_path_key(base_stem)
        number = self._next_stem_numbers.get(base_key, 1)
        if self.is_single_file:  # The image keeps its number, even if a lower one has become free.
            keys = (key for key, source in self._previous_sources.items() if source == self._get_source(image_id))
            matches = (re.fullmatch(rf"{re.escape(base_key)}~(\d+)", key) for key in keys)
            number = next((int(match[1]) for match in matches if match), number)
        while True:
            stem = base_stem if number == 1 else f"{base_stem}~{number}"
            is_reserved = self.is_single_file and self._is_stem_of_other_image(stem, image_id)
            if not is_reserved and normalize_path_key(stem) not in self._image_ids:
                return base_key, number, stem
            number += 1

    def _get_source(self, image_id: str | None) -> list[str] | None:
        return [str(self._image_root), image_id] if self._image_root and image_id else None

    def _is_stem_of_other_image(self, stem: str, image_id: str) -> bool:
        """Return whether a previous command used `stem` for an image other than `image_id`, which still exists."""
        source = self._previous_sources.get(normalize_path_key(stem))
        if not (source and self._image_root) or source == self._get_source(image_id):
            return False
        previous_path = path_of(Path(source[0]), source[1])
        return previous_path != path_of(self._image_root, image_id) and not _is_missing(previous_path)

    @contextmanager
    def write_atomically(self, name: str) -> Iterator[Path]:
        """Yield a temporary path for a file or link, and rename it to `name` if the block succeeds."""
        path = self._directory / name
        if not self._is_inside_directory(name):
            raise VwldaError(f"{path.parent} is a link out of {self._directory}. Move it, or use another directory.")
        yield self._temp_path
        outputs.require_replaceable(path, self._directory_type, self._manifest, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        source = self._get_source(self._image_ids.get(normalize_path_key(get_map_stem(name))))
        self._manifest.install_file(self._temp_path, name, self._directory_type, source)
        self._written_names[normalize_path_key(name)] = name

    def write_file(self, name: str, data: bytes) -> None:
        with self.write_atomically(name) as temp_path:
            temp_path.write_bytes(data)

    def replace_image_outputs(self, stem: str, data_by_suffix: Mapping[str, bytes], suffixes: Iterable[str]) -> None:
        """Write the files of one image, and remove its files with any of `suffixes` that previous commands wrote."""
        for suffix, data in data_by_suffix.items():
            self.write_file(stem + suffix, data)
        self._remove_unless_rewritten([stem + suffix for suffix in suffixes if stem + suffix in self._manifest.entries])

    def link_image(self, name: str, image_path: Path) -> None:
        """Create a symbolic link to `image_path`, or a copy if the system does not allow links."""
        with self.write_atomically(name) as temp_path:
            try:
                temp_path.symlink_to(image_path.absolute())
            except OSError:  # Windows restricts links to administrators, and some file systems have none.
                shutil.copyfile(image_path, temp_path)

    def remove_stale_files(self, *suffixes: str) -> None:
        """Remove the unmodified files that only a previous command wrote: those with `suffixes`, or by default all."""
        self._remove_unless_rewritten([name for name in self._manifest.entries if name.endswith(suffixes or "")])

    def remove_deleted_image_files(self, suffixes: Sequence[str] = ()) -> None:
        """Remove the unmodified files of deleted images, whichever command wrote them."""
        self._remove_unless_rewritten(self._find_deleted_image_files(suffixes))

    def remove_orphaned_files(self, deleted_ids: Iterable[str]) -> None:
        """Remove the unmodified files of `deleted_ids` whose recorded image directory is unknown or has moved."""
        deleted_keys = {normalize_path_key(convert_id_to_stem(image_id, None)) for image_id in deleted_ids}
        names = []
        for name, entries in self._manifest.entries.items():
            source = entries[-1].source
            if source and not _is_missing(Path(source[0])):
                continue
            # The recorded directory may be a subdirectory of the one that `deleted_ids` are relative to.
            root_parts = Path(source[0]).parts if source else ()
            stem = convert_id_to_stem(source[1], None) if source else get_map_stem(name)
            aliases = ("/".join([*root_parts[start:], stem]) for start in range(len(root_parts) + 1))
            if not deleted_keys.isdisjoint(map(normalize_path_key, aliases)):
                names.append(name)
        self._remove_unless_rewritten(names)

    def _find_deleted_image_files(self, suffixes: Sequence[str]) -> list[str]:
        """Return the names of the files whose image is missing from its directory.

        That directory may be unknown (before format 3), moved or unmounted. If the image has a file with one of
        `suffixes`, those of the running command, it is then expected in the current image root. Such an image also
        counts as deleted if the running command has mapped other images of its file, but not this one.
        """
        stems = {get_map_stem(name) for name in self._manifest.entries if name.endswith(tuple(suffixes))}
        stale_stems = {stem for stem in stems if normalize_path_key(stem) not in self._image_ids}
        mapped_files = {(str(self._image_root), split_image_id(image_id)[0]) for image_id in self._image_ids.values()}
        names = []
        for name, entries in self._manifest.entries.items():
            stem, source = get_map_stem(name), entries[-1].source
            if not source or _is_missing(Path(source[0])):
                is_expected = stem in stale_stems and not self.is_single_file
                source = self._get_source(source[1] if source else stem) if is_expected else None
            if source:
                root, image_id = source
                is_dropped_from_file = stem in stale_stems and (root, split_image_id(image_id)[0]) in mapped_files
                if is_dropped_from_file or _is_missing(path_of(Path(root), image_id)):
                    names.append(name)
        return names

    def find_retained_files(self, suffixes: Sequence[str], replaced_ids: Sequence[str] | None) -> list[str]:
        """Return the sorted names of the files with `suffixes` that the running command neither replaces nor removes.

        The command maps `replaced_ids`, whose stems are not yet allocated. None means that it removes all stale files.
        """
        paths = (path for suffix in suffixes for path in self._directory.rglob(f"[!.]*{suffix}"))
        names = sorted(path.relative_to(self._directory).as_posix() for path in paths)
        obsolete_names = set(names)
        if replaced_ids is not None:
            stems = [self._find_free_stem(image_id)[-1] for image_id in replaced_ids]
            obsolete_names = {stem + suffix for stem in stems for suffix in suffixes}
            obsolete_names.update(self._find_deleted_image_files(suffixes))
        return [name for name in names if not (name in obsolete_names and self._manifest.get_unmodified_entry(name))]

    def _remove_unless_rewritten(self, names: list[str]) -> None:
        stale_names = [name for name in names if not self._is_newly_written(name) and self._is_inside_directory(name)]
        if n_removed := sum(map(self._manifest.remove_if_unmodified, stale_names)):
            logger.info("Removed %d stale files from %s.", n_removed, self._directory)

    def _is_newly_written(self, name: str) -> bool:
        """Return whether this writer wrote the file, possibly under a name that the file system treats as equal."""
        path, alias = self._directory / name, self._written_names.get(normalize_path_key(name))
        return alias == name or (alias is not None and path.exists() and path.samefile(self._directory / alias))

    def _is_inside_directory(self, name: str) -> bool:
        return (self._directory / name).parent.resolve().is_relative_to(self._directory.resolve())


def _is_missing(path: Path) -> bool:
    """Return whether `path` is known not to exist. An inaccessible path is not missing."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
