"""The exponential function on SIMD vectors, which numba does not vectorize by itself.

Call it only from kernels with strict arithmetic. It is compiled once, with the fast-math flags of its first caller, and
the stored Fisher vectors depend on its rounding.
"""

from typing import Any

import numpy as np

from vwlda.core.jit import compile_inner_kernel
from vwlda.core.simd import broadcast_scalar, select_min

EXP_LANES = 16


@compile_inner_kernel
def compute_exp_decay(exponents: Any) -> Any:
    """Return exp(-x) for a SIMD vector of x >= 0, to a few millionths, as a Taylor series of exp(-x / 16) ** 16."""
    one = result = broadcast_scalar(np.float32(1), EXP_LANES)
    clipped = select_min(exponents, broadcast_scalar(np.float32(20), EXP_LANES))
    for degree in range(6, 0, -1):
        result = one - result * clipped * broadcast_scalar(np.float32(1 / 16 / degree), EXP_LANES)
    for _ in range(4):
        result = result * result
    return result
