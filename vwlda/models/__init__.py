"""Generative models of visual words: latent Dirichlet allocation (LDA) and four supervised models.

These are topic models. A part is an LDA topic, an image is a document, and a token is one occurrence of a visual word.
The models take a `Corpus` from the codebook stage, and their part proportions and token assignments feed the
classifier, the segmentation and the report.

Docstrings in this package use these symbols:

    K, M, L, C     the numbers of words, parts, objects and classes
    lambda_mk      Pr(word k | part m), stored as `word_given_part`
    pi_im          Pr(part m | image i), the part proportions
    alpha, beta    the parameters of the Dirichlet priors on each pi_i and each lambda_m
    F_mk, P_im     the number of tokens of word k in part m, and of image i in part m

In formulas, X' is the transpose of X.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from vwlda.options.fitting import MODEL_CLASS_PATHS

if TYPE_CHECKING:
    from vwlda.models.base import PartModel


def get_model_class(name: str) -> "type[PartModel]":
    """Import and return the model class that `--model` calls `name`."""
    return resolve_name(f"{__name__}.{MODEL_CLASS_PATHS[name]}")
