"""The log-gamma function and its derivative, digamma, for arrays of positive values.

A fit evaluates both on every count in every iteration, so they are written as loops that the compiler vectorizes,
which is about three times as fast as SciPy. The recurrence Gamma(x + 1) = x Gamma(x) shifts the argument to y = x + 6,
where Stirling's series is accurate to 1e-11. With p(x) = x (x + 1) ... (x + 5) and the Bernoulli numbers B_2n:

    log Gamma(x) = (y - 1/2) log y - y + log(2 pi) / 2 + sum_n B_2n / (2n (2n - 1) y^(2n - 1)) - log p(x)
    digamma(x)   = log y - 1 / (2y) - sum_n B_2n / (2n y^2n) - (dp/dx) / p(x)

The kernels write r = 1 / y and z = r^2. With t = x (x + 5), the polynomial is p = t (t + 4) (t + 6).
"""

import math
from collections.abc import Callable

import numpy as np

from vwlda.core.jit import compile_fastmath_kernel

_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_LOG_2 = math.log(2)
_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


@compile_fastmath_kernel
def _compute_inline_log(x: float) -> float:
    """Return log(x) without calling the C library, because a call would prevent vectorization of the caller's loop.

    With x = mantissa * 2^exponent and s = (mantissa - 1) / (mantissa + 1), log(x) = exponent log(2) + 2 atanh(s).
    """
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # from sqrt(1/2) to sqrt(2)
    s = (mantissa - 1) / (mantissa + 1)
    z = s * s
    series = 1 + z * (1 / 3 + z * (1 / 5 + z * (1 / 7 + z * (1 / 9 + z * (1 / 11 + z * (1 / 13 + z * (1 / 15)))))))
    return float(np.int32(exponent) * _LOG_2 + 2 * s * series)


@compile_fastmath_kernel
def _fill_log_gamma(values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(values)):
        x = values[i]
        t, y = x * (x + 5), x + 6
        r = 1 / y
        z = r * r
        series = r * (1 / 12 - z * (1 / 360 - z * (1 / 1260 - z * (1 / 1680 - z * (1 / 1188)))))
        log_gamma_y = (y - 0.5) * _compute_inline_log(y) - y + _LOG_SQRT_2PI + series
        out[i] = log_gamma_y - _compute_inline_log(t * (t + 4) * (t + 6))


@compile_fastmath_kernel
def _fill_digamma(values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(values)):
        x = values[i]
        t, y = x * (x + 5), x + 6
        r = 1 / y
        z = r * r
        series = r / 2 + z * (1 / 12 - z * (1 / 120 - z * (1 / 252 - z * (1 / 240 - z * (1 / 132)))))
        out[i] = _compute_inline_log(y) - series - (2 * x + 5) * (t * (3 * t + 20) + 24) / (t * (t + 4) * (t + 6))


def _apply_elementwise(kernel: Callable[[np.ndarray, np.ndarray], None], x: np.ndarray | float) -> np.ndarray:
    values = np.asarray(x, np.float64)
    if not values.flags.c_contiguous and values.flags.f_contiguous:  # Avoid copying a transposed matrix.
        return _apply_elementwise(kernel, values.T).T
    out = np.empty(values.shape)
    kernel(values.ravel(), out.ravel())
    return out


def compute_log_gamma(x: np.ndarray | float) -> np.ndarray:
    """Return log Gamma(`x`) elementwise in float64, for positive `x`."""
    return _apply_elementwise(_fill_log_gamma, x)


def compute_digamma(x: np.ndarray | float) -> np.ndarray:
    """Return digamma(`x`) elementwise in float64, for positive `x`."""
    return _apply_elementwise(_fill_digamma, x)
