"""The `export` command: a word table as LDA-C text, with the word names in OUTPUT.vocab, where gensim reads them."""

from vwlda.core.batch import WordBatch
from vwlda.errors import VwldaError
from vwlda.io.formats.file_types import detect_input_type
from vwlda.io.formats.lda_c import format_lda_c_lines
from vwlda.io.formats.outputs import require_writable_output, write_atomically
from vwlda.io.loaders.word_dataset import open_dataset
from vwlda.options.pipeline import ExportOptions
from vwlda.pipeline import Summary, declare_command


@declare_command(ExportOptions)
def export(options: ExportOptions) -> Summary:
    vocabulary_path = options.output.with_name(f"{options.output.name}.vocab")
    require_writable_output(options.output, "LDA-C", options.words)
    require_writable_output(vocabulary_path, "vocabulary", options.words)
    if detect_input_type(options.words) != "words":
        raise VwldaError(f"{options.words} is not a word table. Make one with `vwlda words`.")
    dataset = open_dataset(options.words)
    vocabulary_sizes = dataset.codebook.header["channels"] if dataset.codebook else {"word": dataset.n_words}
    word_descriptors = [name for name, size in vocabulary_sizes.items() for _ in range(size)]
    vocabulary_text = "".join(f"{descriptor}:{word}\n" for word, descriptor in enumerate(word_descriptors))
    with (
        write_atomically(vocabulary_path, "vocabulary") as temp_vocabulary_path,
        write_atomically(options.output, "LDA-C") as temp_corpus_path,
        temp_corpus_path.open("w", encoding="ascii", newline="") as file,
    ):
        file.writelines(dataset.map_batches(_format_batch, progress_label="Exporting", columns=frozenset()))
        temp_vocabulary_path.write_text(vocabulary_text, encoding="ascii", newline="")
    return {"n_images": sum(dataset.chunk_sizes), "n_words": dataset.n_words, "vocabulary": str(vocabulary_path)}


def _format_batch(batch: WordBatch) -> str:
    return "".join(format_lda_c_lines(batch.tokens))
