"""Reader and writer of the LDA-C text format, which exchanges corpora with other topic modeling programs.

Each line is one document, `N word:count ...`, where N is the number of distinct words. Word ids start at 0.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from vwlda import limits
from vwlda.core.corpus import Corpus, compute_offsets
from vwlda.errors import VwldaError

# A count may end in ".0", because gensim writes counts as floats.
_LDA_C_LINE_PATTERN = re.compile(r"\s*[0-9]{1,15}(?:\s+[0-9]{1,15}:[0-9]{1,15}(?:\.0*)?)*+\s*")


def is_lda_c_prefix(prefix: bytes) -> bool:
    """Return whether the first bytes of a file resemble LDA-C, after an optional UTF-8 byte order mark."""
    return re.match(rb"(\xef\xbb\xbf)?\s*[0-9]+(\s+-?[0-9]+:|\s*$|[ \t\r]*\n)", prefix) is not None


def read_lda_c(path: Path) -> Corpus:
    """Read a corpus whose vocabulary ends at its largest word id. Blank lines are skipped; `0` is an empty document."""
    documents, token_counts, n_tokens = [], [], 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            if line.isspace():
                continue
            location = f"{path}, line {line_number:,}"
            if not _LDA_C_LINE_PATTERN.fullmatch(line):
                raise VwldaError(f"{location} is not LDA-C. Write `N word:count ...` with non-negative integers.")
            values = np.array(line.replace(":", " ").split(), np.float64)
            pairs = values[1:].reshape(-1, 2)
            if values[0] != len(pairs):
                raise VwldaError(f"{location} declares {values[0]:,.0f} words but has {len(pairs):,}. Correct it.")
            token_counts.append(int(pairs[:, 1].sum()))
            n_tokens += token_counts[-1]
            for quantity, value, limit in (
                ("words", int(pairs[:, 0].max(initial=0)) + 1, limits.MAX_WORDS),
                ("tokens in a document", token_counts[-1], limits.MAX_TOKENS_PER_IMAGE),
                ("tokens", n_tokens, limits.MAX_TOKENS),
            ):
                if value > limit:
                    raise VwldaError(f"{location} needs {value:,} {quantity}, over the limit of {limit:,}. Use fewer.")
            documents.append(pairs.astype(np.int32))
    if not documents:
        raise VwldaError(f"{path} has no documents. An LDA-C file needs one line per document.")
    words, counts = np.concatenate(documents).T
    return Corpus(int(words.max(initial=0)) + 1, compute_offsets(token_counts), np.repeat(words, counts))


def format_lda_c_lines(corpus: Corpus) -> Iterable[str]:
    """Yield one line per image, with word ids in ascending order."""
    for index in range(len(corpus)):
        words, counts = np.unique(corpus.words[corpus.offsets[index] : corpus.offsets[index + 1]], return_counts=True)
        interleaved = np.column_stack([words, counts]).ravel().tolist()
        yield ("%d" + " %d:%d" * len(words) + "\n") % (len(words), *interleaved)
