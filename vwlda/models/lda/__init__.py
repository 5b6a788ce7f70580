"""Latent Dirichlet allocation and its fitting methods. A part is an LDA topic, and an image is a document."""

from vwlda.models.lda.model import LdaModel

__all__ = ["LdaModel"]
