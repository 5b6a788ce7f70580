"""The settings with which one input is read: those of the codebook, updated by the acquisition options of a command."""

from dataclasses import replace
from pathlib import Path

from vwlda.errors import SettingError
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.options.acquisition import AcquisitionOptions
from vwlda.options.extraction import ExtractSettings


def replace_codebook_settings(codebook: CodebookFile, settings: ExtractSettings) -> CodebookFile:
    """Return `codebook` with the `settings` that read one input. Its header, and so its stored form, is unchanged."""
    return replace(codebook, codebook=replace(codebook.codebook, settings=settings))


def apply_table_options(codebook: CodebookFile, acquisition: AcquisitionOptions, path: Path) -> CodebookFile:
    """Apply `acquisition` to the `codebook` of the word table at `path`, and raise if it would give other words."""
    stored = codebook.codebook.settings
    settings = replace(stored, **acquisition.get_acquisition_values())
    has_other_scale = settings.should_resample and settings.pixel_size != stored.pixel_size
    has_other_plane = (settings.plane or "max") != (stored.plane or "max")
    if has_other_scale or has_other_plane or settings.should_resample != stored.should_resample:
        raise SettingError(
            f"{path} has words that were computed with another --pixel-size, --resample or --plane. "
            "Omit the option, or pass the images instead."
        )
    return replace_codebook_settings(codebook, settings)
