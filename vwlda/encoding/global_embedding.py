"""Four-bit quantization of a pretrained network's whole-image embedding, which is appended to the Fisher vector.

An embedding consists of several vectors. Each is centered on its training mean and divided by its own scalar standard
deviation. The concatenation is then scaled to a fixed L2 norm and packed like a Fisher vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vwlda.core.linalg import normalize_rows
from vwlda.core.serialization import Arrays
from vwlda.encoding.fisher_vector import FISHER_TARGET_RMS
from vwlda.features import DescriptorSpec


@dataclass(frozen=True)
class GlobalEmbeddingQuantizer:
    """Standardizes embeddings of shape (n_rows, length) and packs two values into each byte."""

    spec: DescriptorSpec
    means: np.ndarray  # float32 (n_rows, length)
    stds: np.ndarray  # float32 (n_rows, 1)

    @classmethod
    def fit(cls, spec: DescriptorSpec, embeddings: Sequence[np.ndarray]) -> "GlobalEmbeddingQuantizer":
        """Estimate the means and standard deviations from one embedding per image, ignoring empty ones."""
        sample = np.array([embedding for embedding in embeddings if len(embedding)], np.float32)
        return cls(spec, sample.mean(axis=0), np.sqrt(sample.var(axis=0).mean(axis=1, keepdims=True)) + 1e-3)

    @property
    def n_bytes(self) -> int:
        return (self.means.size + 1) // 2

    def quantize_embeddings(self, embeddings: Sequence[np.ndarray]) -> np.ndarray:
        """Return the packed embeddings, uint8 (n_images, n_bytes). An empty embedding gives a row of zeros."""
        standardized = np.zeros((len(embeddings), 2 * self.n_bytes), np.float32)
        for row, embedding in zip(standardized, embeddings, strict=True):
            if len(embedding):
                row[: self.means.size] = ((embedding - self.means) / self.stds).ravel()
        scaled = normalize_rows(standardized) * (FISHER_TARGET_RMS * self.means.size**0.5)
        levels = scaled.round().clip(-7, 7).astype(np.int8).view(np.uint8)
        return levels[:, ::2] << 4 | levels[:, 1::2] & 15

    def to_arrays(self) -> Arrays:
        return {"means": self.means, "deviations": self.stds}

    @classmethod
    def from_arrays(cls, spec: DescriptorSpec, n_rows: int | None, arrays: Arrays) -> "GlobalEmbeddingQuantizer":
        """Load the quantizer. Raise ValueError unless the arrays match a network that outputs `n_rows` vectors."""
        for key, shape in {"means": (n_rows, spec.vector_length), "deviations": (n_rows, 1)}.items():
            if arrays[key].shape != shape:
                raise ValueError(f"{spec.name}/{key} has shape {arrays[key].shape}; its network requires {shape}")
        return cls(spec, arrays["means"], arrays["deviations"])
