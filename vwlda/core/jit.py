"""Decorators that compile numba kernels with shared options and a disk cache.

Kernels release the GIL and check no bounds. Each is compiled on its first call, and again when its source, a kernel
that it calls or a constant that it reads has changed.
"""

import hashlib
import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# The LLVM fast-math flags that let sums vectorize. NaN and infinity keep their IEEE semantics.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}


def _compile_with_cache(function: Function, **options: Any) -> Function:
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True} | options
    try:
        compiled = numba.njit(cache=True, **options)(function)
        # numba's cache key covers only the kernel's own file, and pip leaves the cache in place on an upgrade.
        index_file = compiled._cache._cache_file
        index_file._source_stamp = (index_file._source_stamp, _hash_kernel_dependencies(function))
    except (RuntimeError, AttributeError):  # No cache directory is writable, or numba has moved this private attribute.
        return numba.njit(**options)(function)
    return compiled


def _hash_kernel_dependencies(function: Callable[..., Any]) -> bytes:
    """Hash the source and numeric constants of the kernel's module, and of all modules whose kernels it imports."""
    package, digest = function.__module__.partition(".")[0], hashlib.sha256()
    modules = [sys.modules[function.__module__], sys.modules[__name__]]
    for module in modules:  # A breadth-first search: the loop appends to `modules`.
        digest.update(_hash_module_source(module))
        for name, value in list(vars(module).items()):
            if name.isupper() and isinstance(value, int | float | tuple | np.generic | np.ndarray):
                with suppress(ValueError):  # np.asarray rejects a ragged tuple.
                    digest.update(array.tobytes() if (array := np.asarray(value)).dtype.kind in "biuf" else b"")
            elif isinstance(value, ModuleType) or type(value).__module__.startswith("numba."):
                defining_module = inspect.getmodule(value)
                if (
                    defining_module
                    and defining_module.__name__.startswith(f"{package}.")
                    and defining_module not in modules
                ):
                    modules.append(defining_module)
    return digest.digest()


@cache
def _hash_module_source(module: ModuleType) -> bytes:
    return hashlib.sha256(Path(inspect.getfile(module)).read_bytes()).digest()


def compile_kernel(function: Function) -> Function:
    """Compile with strict IEEE arithmetic, so that results are bit-identical on every processor."""
    return _compile_with_cache(function)


def compile_inner_kernel(function: Function) -> Function:
    """Compile a kernel that only other kernels call. Omitting the Python wrapper saves compile time."""
    return _compile_with_cache(function, no_cpython_wrapper=True)


def compile_gil_kernel(function: Function) -> Function:
    """Compile a kernel that keeps the GIL, for calls that take less time than reacquiring it would."""
    return _compile_with_cache(function, nogil=False)


def compile_fastmath_kernel(function: Function) -> Function:
    """Compile a kernel whose float operations may be reordered and fused. Processors then agree up to rounding."""
    return _compile_with_cache(function, fastmath=_FASTMATH_FLAGS)


class _CompileListener(event.Listener):
    """Logs one message when the first kernel is compiled, to explain the delay."""

    has_logged = False

    def on_start(self, compile_event: event.Event) -> None:
        if not self.has_logged and compile_event.data["dispatcher"].py_func.__module__.startswith("vwlda."):
            self.has_logged = True
            logging.getLogger(__name__).info("Compiling kernels for this processor; later runs reuse them.")

    def on_end(self, compile_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompileListener())
