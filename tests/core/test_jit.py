"""Compiled kernels are reused until something that is compiled into them changes."""

import pkgutil
import subprocess
import sys
from importlib import import_module

from numba.core.dispatcher import Dispatcher

import vwlda

SOURCES = {
    "__init__": "",
    "constants": "SCALE = 2\n",
    "plain": "def helper(): ...\n",
    "inner": "from vwlda.core.jit import compile_kernel\n@compile_kernel\ndef offset(): return 1\n",
    "middle": (
        "from vwlda.core.jit import compile_kernel\nfrom toy.constants import SCALE\nfrom toy.inner import offset\n"
        "@compile_kernel\ndef scaled(): return SCALE * offset()\n"
    ),
    "outer": (
        "from vwlda.core.jit import compile_kernel\nfrom toy.middle import scaled\nfrom toy.plain import helper\n"
        "@compile_kernel\ndef answer(): return scaled()\n"
    ),
}


def test_cache_is_invalidated_by_imported_kernels_and_constants(tmp_path):
    (tmp_path / "toy").mkdir()

    def get_result_and_cache_hits(**sources):
        for name, source in sources.items():
            (tmp_path / "toy" / f"{name}.py").write_text(source)
        script = "from toy.outer import answer; print(answer(), len(answer.stats.cache_hits))"
        return subprocess.check_output([sys.executable, "-Bc", script], cwd=tmp_path, text=True).split()

    assert get_result_and_cache_hits(**SOURCES) == ["2", "0"]
    assert get_result_and_cache_hits(plain="def helper(): pass\n") == ["2", "1"]
    assert get_result_and_cache_hits(inner=SOURCES["inner"].replace("1", "5")) == ["10", "0"]
    assert get_result_and_cache_hits(constants="SCALE = 3\n") == ["15", "0"]


def test_every_kernel_has_a_disk_cache():
    """`core/jit.py` falls back to uncached kernels if a numba release moves the private attribute that it patches."""
    names = [module.name for module in pkgutil.walk_packages(vwlda.__path__, "vwlda.") if "__main__" not in module.name]
    kernels = [value for name in names for value in vars(import_module(name)).values() if isinstance(value, Dispatcher)]
    assert len(kernels) > 20
    assert [kernel.__name__ for kernel in kernels if kernel.stats.cache_path is None] == []


def test_second_process_loads_kernel_from_cache():
    script = (
        "import numpy as np; from vwlda.core import linalg; linalg.sum_by_group(np.zeros(1, int), np.ones((1, 1)), 1);"
        "stats = linalg._accumulate_rows.stats; print(len(stats.cache_hits), len(stats.cache_misses))"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in range(2)]
    assert outputs[1] == ["1", "0"]
