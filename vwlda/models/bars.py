"""The bars benchmark for topic models (Griffiths and Steyvers, 2004), which `sample --bars` generates.

The words form a square grid. Each part (an LDA topic) is uniform over one row or one column of the grid.
"""

import math

import numpy as np

from vwlda.errors import SettingError

BARS_N_WORDS = 25
# Dir(1) is uniform over the simplex, so all mixtures of bars are equally probable in an image.
BARS_ALPHA = 1.0


def count_bars(n_words: int) -> int:
    """Return the number of rows plus columns of the grid. Raise SettingError unless `n_words` is a square above 1."""
    side = math.isqrt(n_words)
    if side < 2 or side**2 != n_words:
        raise SettingError(f"--bars lays the words out as a square, and --words is {n_words:,}; give 4, 9, 16, 25, ...")
    return 2 * side


def make_bar_parts(n_words: int) -> np.ndarray:
    """Return the (n_bars, n_words) `word_given_part`: the rows, then the columns. Words are in row-major order."""
    side = count_bars(n_words) // 2
    rows, columns = np.divmod(np.arange(n_words), side)
    return np.vstack([np.equal.outer(np.arange(side), rows), np.equal.outer(np.arange(side), columns)]) / side
