"""The commands of the pipeline, one module per command. The command functions are also the Python API.

The main sequence is `extract` (images to descriptors), `codebook`, `words` (descriptors to visual words) and `fit`.
The commands `infer`, `classify`, `check`, `group`, `similar`, `score` and `report` apply a fitted model to an input.
`run` executes the main sequence and writes the standard results to one directory.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from vwlda.core.session import open_session
from vwlda.io.formats.write_conflicts import track_output_hashes

Summary = dict[str, Any]
OptionParams = ParamSpec("OptionParams")
OptionsT = TypeVar("OptionsT")

_SESSION_OPTIONS = ("jobs", "device", "scheduler")


def declare_command(
    options_class: Callable[OptionParams, OptionsT],
) -> Callable[[Callable[[OptionsT], Summary]], Callable[OptionParams, Summary]]:
    """Return a decorator that turns a function of one `options_class` instance into a command.

    The command has the signature and the docstring of `options_class`. It builds the options from its arguments, and
    calls the function in a session that is configured by the options `jobs`, `device` and `scheduler`.
    """

    def wrap_function(function: Callable[[OptionsT], Summary]) -> Callable[OptionParams, Summary]:
        @wraps(function)
        def run_command(*args: OptionParams.args, **kwargs: OptionParams.kwargs) -> Summary:
            options = options_class(*args, **kwargs)
            session_options = {name: getattr(options, name) for name in _SESSION_OPTIONS if hasattr(options, name)}
            with open_session(**session_options), track_output_hashes():
                return function(options)

        run_command.__dict__["__signature__"] = inspect.signature(options_class).replace(return_annotation=Summary)
        run_command.__doc__ = options_class.__doc__
        return run_command

    return wrap_function
