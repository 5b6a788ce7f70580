"""Feature hashing, seeded sampling by hash, and lookup of hash keys."""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xxhash

# The hash of (seed, key) for each use. They must never change: the user's test split, and the samples from which a
# repeated `run` gets the same codebook and parts again, follow from them.
_SEEDED_HASHES: dict[str, Callable[[int, Any], Any]] = {
    "split": lambda seed, key: hashlib.blake2b(f"{seed}:{key}".encode(), digest_size=16).digest(),
    "codebook": lambda seed, key: xxhash.xxh3_128_digest(json.dumps([seed, key]).encode()),
    "prototypes": lambda seed, key: xxhash.xxh3_64_intdigest(key.tobytes(), seed),
}


def rank_by_seeded_hash(keys: Iterable[Any], seed: int, purpose: str) -> list[int]:
    """Return the indices of `keys` in a pseudorandom order, of which any prefix is a bottom-k sample.

    A key's rank depends only on its value and `seed`, so adding or reordering keys changes a sample little.
    `purpose` is "split", "codebook" or "prototypes".
    """
    hashes = [_SEEDED_HASHES[purpose](seed, key) for key in keys]
    return sorted(range(len(hashes)), key=hashes.__getitem__)


def hash_words(words: np.ndarray, n_bins: int) -> np.ndarray:
    """Map word indices to at most `n_bins` bins (the hashing trick; Weinberger and others, 2009)."""
    return words if words.max(initial=0) < n_bins else words % n_bins


def find_sorted_keys(sorted_keys: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the `queries` that occur in `sorted_keys`, and the index in `sorted_keys` of each that does."""
    indices = np.searchsorted(sorted_keys, queries)
    is_present = indices < len(sorted_keys)
    is_present[is_present] = sorted_keys[indices[is_present]] == queries[is_present]
    return is_present, indices[is_present]
