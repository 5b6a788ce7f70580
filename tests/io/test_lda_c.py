"""The LDA-C reader and writer."""

from hypothesis import given
from hypothesis import strategies as st

from vwlda import VwldaError
from vwlda.io.formats.lda_c import format_lda_c_lines, read_lda_c


@given(
    documents=st.lists(st.dictionaries(st.integers(0, 5000), st.integers(1, 9), max_size=8), min_size=1, max_size=6),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    separator=st.sampled_from([" ", "\t", "  "]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
)
def test_corpus_round_trips_with_any_whitespace(tmp_path_factory, documents, newline, separator, byte_order_mark):
    path = tmp_path_factory.getbasetemp() / "corpus.ldac"
    fields = [[str(len(counts)), *(f"{word}:{count}" for word, count in counts.items())] for counts in documents]
    path.write_bytes((byte_order_mark + newline.join(map(separator.join, fields))).encode())
    corpus = read_lda_c(path)
    expected_words = [word for counts in documents for word, count in counts.items() for _ in range(count)]
    assert corpus.token_counts.tolist() == [sum(counts.values()) for counts in documents]
    assert corpus.words.tolist() == expected_words
    path.write_text("".join(format_lda_c_lines(corpus)))
    assert list(format_lda_c_lines(read_lda_c(path))) == list(format_lda_c_lines(corpus))


@given(st.text("0123456789: \n.-e\x00é\u2003", max_size=30))
def test_arbitrary_text_gives_a_valid_corpus_or_an_error_with_a_line_number(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "arbitrary.ldac"
    path.write_bytes(text.encode())
    try:
        corpus = read_lda_c(path)
    except VwldaError as error:
        assert (", line " if text.strip() else "has no documents") in str(error)
    else:
        assert len(corpus) == sum(bool(line.strip()) for line in text.split("\n"))
        assert ((corpus.words >= 0) & (corpus.words < corpus.n_words)).all()
