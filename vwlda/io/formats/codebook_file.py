"""The stored form of a codebook: the output of `vwlda codebook`, also embedded in word tables and model files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from vwlda.encoding.codebook import Codebook
from vwlda.encoding.global_embedding import GlobalEmbeddingQuantizer
from vwlda.encoding.vocabulary import Vocabulary
from vwlda.features import build_descriptor_specs
from vwlda.io.formats import fingerprints
from vwlda.io.formats.archive import NamedArrays, add_key_prefix, extract_prefixed_arrays, read_archive, write_archive
from vwlda.io.formats.header import FileHeader, create_header, wrap_read_errors
from vwlda.options.extraction import ExtractSettings


@dataclass(frozen=True)
class CodebookFile:
    """A codebook with its file header and the pixel hashes (uint64) of its training images."""

    header: FileHeader
    codebook: Codebook
    training_pixel_hashes: np.ndarray

    @classmethod
    def from_codebook(cls, codebook: Codebook, training_pixel_hashes: np.ndarray, **header_fields: Any) -> Self:
        """Create the header of a newly fitted `codebook`, and append `header_fields` to it."""
        header = create_header(
            "codebook",
            fingerprint=_compute_codebook_fingerprint(codebook),
            extraction=codebook.settings.to_header(),
            orientation="upright" if codebook.is_upright else "any",
            n_words=codebook.n_words,
            channels={vocabulary.spec.name: len(vocabulary.centroids) for vocabulary in codebook.vocabularies},
            **header_fields,
        )
        return cls(header, codebook, training_pixel_hashes)

    @property
    def fingerprint(self) -> str:
        """Hash of the extraction settings and the arrays. Equal fingerprints imply compatible word ids."""
        return self.header["fingerprint"]

    def to_arrays(self) -> NamedArrays:
        return {**_serialize_codebook(self.codebook), "seen": self.training_pixel_hashes}

    @classmethod
    def from_arrays(cls, header: FileHeader, arrays: NamedArrays) -> Self:
        """Rebuild the codebook. Raise ValueError if `arrays` do not match the fingerprint in `header`."""
        settings = ExtractSettings.from_header(header["extraction"])
        specs = build_descriptor_specs(settings)
        vocabularies = tuple(
            Vocabulary.from_arrays(spec, extract_prefixed_arrays(spec.name, arrays))
            for spec in specs
            if spec.name in header["channels"]
        )
        quantizer = None
        if global_spec := next((spec for spec in specs if spec.is_global), None):
            global_arrays, n_rows = extract_prefixed_arrays(global_spec.name, arrays), settings.n_global_embedding_rows
            quantizer = GlobalEmbeddingQuantizer.from_arrays(global_spec, n_rows, global_arrays)
        codebook = Codebook(settings, vocabularies, quantizer)
        if _compute_codebook_fingerprint(codebook) != header["fingerprint"] or codebook.n_words != header["n_words"]:
            raise ValueError("the codebook does not match its fingerprint")
        return cls(header, codebook, arrays["seen"].astype(np.uint64, casting="no").ravel())

    def write_file(self, path: Path) -> None:
        write_archive(path, self.header, self.to_arrays())

    @classmethod
    def from_file(cls, path: Path) -> Self:
        with wrap_read_errors(path, "codebook"):
            return cls.from_arrays(*read_archive(path, "codebook"))


def _serialize_codebook(codebook: Codebook) -> NamedArrays:
    members: list[Vocabulary | GlobalEmbeddingQuantizer | None] = [*codebook.vocabularies, codebook.global_quantizer]
    prefixed_arrays = [add_key_prefix(member.spec.name, member.to_arrays()) for member in members if member]
    return {key: array for arrays in prefixed_arrays for key, array in arrays.items()}


def _compute_codebook_fingerprint(codebook: Codebook) -> str:
    # Unset settings are omitted, so that adding a setting does not change the fingerprints of stored codebooks.
    settings = {key: value for key, value in codebook.settings.to_header().items() if value is not None}
    return fingerprints.hash_values(settings, fingerprints.hash_arrays(_serialize_codebook(codebook)))
