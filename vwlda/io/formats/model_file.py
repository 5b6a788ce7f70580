"""The model file that `vwlda fit` writes. It embeds the codebook and everything else that inference needs."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from vwlda.analysis.reference import TrainingReference
from vwlda.classifier.classifier import Classifier
from vwlda.core.batch import WordBatch
from vwlda.core.hashing import find_sorted_keys
from vwlda.errors import SettingError
from vwlda.io.formats import fingerprints
from vwlda.io.formats.archive import add_key_prefix, extract_prefixed_arrays, read_archive, write_archive
from vwlda.io.formats.codebook_file import CodebookFile
from vwlda.io.formats.header import FileHeader, wrap_read_errors
from vwlda.models import get_model_class
from vwlda.models.base import PartModel
from vwlda.segmentation.dendrogram import Dendrogram
from vwlda.segmentation.prototypes import RegionPrototypes
from vwlda.segmentation.segmenter import Segmenter, build_dendrogram_from_topics


@dataclass(frozen=True)
class ModelFile:
    """A fitted topic model with the components that were fitted alongside it."""

    header: FileHeader
    model: PartModel
    word_frequencies: np.ndarray  # (n_words,) smoothed unigram distribution of the training images.
    training_image_keys: np.ndarray  # Sorted uint64 values of `WordBatch.index_keys`.
    codebook: CodebookFile | None = None  # None if the word table had no codebook.
    classifier: Classifier | None = None  # None without labels.
    reference: TrainingReference | None = None  # None in format 1.
    prototypes: RegionPrototypes | None = None  # None unless the parts were fitted on superpixels.
    dendrogram: Dendrogram | None = None  # None in format 1.

    @property
    def classes(self) -> list[str]:
        """The class names, or an empty list if the model cannot classify."""
        return self.header["classes"]

    @cached_property
    def segmenter(self) -> Segmenter:
        return Segmenter(self.model, self.prototypes, self.dendrogram or build_dendrogram_from_topics(self.model, None))

    @property
    def model_family_id(self) -> str:
        """An id that a model shares with the models warm-started from it (`--like`), whose part indices correspond."""
        return self.header.get("lineage") or "m" + fingerprints.hash_buffers(self.model.word_given_part.tobytes())[:8]

    def with_object_count(self, n_objects: int | None) -> Self:
        """Return a copy whose dendrogram is cut into `n_objects` objects. None keeps the stored cut."""
        if n_objects is None:
            return self
        if n_objects > self.model.n_parts and n_objects != self.segmenter.dendrogram.n_objects:
            raise SettingError(f"--objects is {n_objects:,}, but there are {self.model.n_parts:,} parts; lower it.")
        return replace(self, dendrogram=self.segmenter.dendrogram.with_object_count(n_objects))

    def is_in_training_set(self, batch: WordBatch) -> np.ndarray:
        """Return a boolean mask of the rows of `batch` that the model was trained on."""
        return np.any(find_sorted_keys(self.training_image_keys, batch.query_keys)[0], axis=1)

    def write_file(self, path: Path) -> None:
        arrays = self.model.to_arrays()
        arrays |= {"word_frequencies": self.word_frequencies, "seen": self.training_image_keys}
        arrays |= add_key_prefix("codebook", self.codebook.to_arrays()) if self.codebook else {}
        arrays |= add_key_prefix("classifier", self.classifier.arrays) if self.classifier else {}
        arrays |= add_key_prefix("reference", self.reference.to_arrays()) if self.reference else {}
        arrays |= add_key_prefix("atlas", self.prototypes.to_arrays()) if self.prototypes else {}
        arrays |= add_key_prefix("tree", self.dendrogram.to_arrays()) if self.dendrogram else {}
        write_archive(path, self.header, arrays)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read a model file and validate its arrays, because the compiled kernels do not check array bounds."""
        with wrap_read_errors(path, "model"):
            header, arrays = read_archive(path, "model")
            model = get_model_class(header["settings"]["model"]).from_arrays(arrays)
            model.validate_arrays()
            frequencies, n_classes = arrays["word_frequencies"], len(header["classes"])
            vocabulary_sizes = {model.n_words, len(frequencies), (header["codebook"] or header)["n_words"]}
            if len(vocabulary_sizes) > 1 or not model.is_valid_class_count(n_classes):
                raise ValueError("its arrays disagree on the number of words or classes")
            codebook = classifier = reference = prototypes = dendrogram = None
            if header["codebook"]:
                codebook = CodebookFile.from_arrays(header["codebook"], extract_prefixed_arrays("codebook", arrays))
            if n_classes:
                classifier = Classifier(extract_prefixed_arrays("classifier", arrays))
                n_part_features = 0 if model.is_classifier else model.n_parts
                n_fisher_bytes = codebook.codebook.n_fisher_bytes if codebook else 0
                classifier.validate_arrays(n_part_features, model.n_words, n_fisher_bytes, n_classes)
            if reference_arrays := extract_prefixed_arrays("reference", arrays):
                reference = TrainingReference.from_arrays(reference_arrays)
                reference.validate_arrays(model.n_words)
            if prototype_arrays := extract_prefixed_arrays("atlas", arrays):
                prototypes = RegionPrototypes.from_arrays(prototype_arrays)
                prototypes.validate_arrays(model.n_parts, model.n_words)
            if dendrogram_arrays := extract_prefixed_arrays("tree", arrays):
                dendrogram = Dendrogram.from_arrays(dendrogram_arrays)
                dendrogram.validate_arrays(model.n_parts)
            image_keys = arrays["seen"].astype(np.uint64, casting="no").ravel()
            return cls(header, model, frequencies, image_keys, codebook, classifier, reference, prototypes, dendrogram)
