"""Find the recurring visual parts in images, show where they are, and classify scenes.

Local descriptors are quantized to visual words, and latent Dirichlet allocation (LDA) models each image as a mixture
of parts (LDA topics). This module exposes the public API: one function per command, `load` for a fitted model, and
the scikit-learn estimators `VisualWords` and `LDA`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vwlda.errors import SettingError as SettingError
from vwlda.errors import VwldaError as VwldaError

if TYPE_CHECKING:
    from vwlda.estimators import LDA as LDA
    from vwlda.estimators import VisualWords as VisualWords
    from vwlda.loaded import LoadedModel as LoadedModel
    from vwlda.loaded import load as load
    from vwlda.pipeline.check import check as check
    from vwlda.pipeline.classify import classify as classify
    from vwlda.pipeline.codebook import learn_codebook as learn_codebook
    from vwlda.pipeline.evaluate import evaluate as evaluate
    from vwlda.pipeline.export import export as export
    from vwlda.pipeline.extract import extract as extract
    from vwlda.pipeline.fit.command import fit as fit
    from vwlda.pipeline.group import group as group
    from vwlda.pipeline.infer import infer as infer
    from vwlda.pipeline.info import info as info
    from vwlda.pipeline.report import write_report as write_report
    from vwlda.pipeline.run import run as run
    from vwlda.pipeline.sample import sample as sample
    from vwlda.pipeline.score import score as score
    from vwlda.pipeline.similar import similar as similar
    from vwlda.pipeline.tune import tune as tune
    from vwlda.pipeline.words import words as words

__version__ = "0.3.0"

# The module that defines each public name. It is imported on first access (PEP 562), so that `import vwlda` and
# `vwlda --help` load no numerical library.
_COMMAND_NAMES = "check classify evaluate export extract group infer info run sample score similar tune words"
_MODULES = {name: f"pipeline.{name}" for name in _COMMAND_NAMES.split()}
_MODULES |= {"fit": "pipeline.fit.command", "learn_codebook": "pipeline.codebook", "write_report": "pipeline.report"}
_MODULES |= {"LDA": "estimators", "VisualWords": "estimators", "LoadedModel": "loaded", "load": "loaded"}
__all__ = ["SettingError", "VwldaError", *_MODULES]


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]


if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any attribute name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'vwlda' has no attribute {name!r}")
        return getattr(import_module(f"vwlda.{_MODULES[name]}"), name)
