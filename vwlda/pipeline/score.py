"""The `score` command: held-out perplexity by document completion.

For a table with true parts, it also reports the recovery of those parts and the exact collapsed log probabilities.
"""

import logging

import numpy as np

from vwlda import limits
from vwlda.analysis.inference import fill_missing_splits
from vwlda.core.batch import ImageTable, WordBatch
from vwlda.errors import VwldaError
from vwlda.io.formats.model_file import ModelFile
from vwlda.io.formats.outputs import require_writable_table
from vwlda.io.formats.result_tables import get_leading_columns, write_columns
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.models import exact
from vwlda.models.base import PartModel
from vwlda.models.counts import count_pairs, part_counts
from vwlda.models.evaluation.perplexity import compute_perplexity, score_document_completion
from vwlda.models.evaluation.recovery import PartRecovery
from vwlda.options.evaluation import ScoreOptions
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.inference import get_inference_columns, open_dataset_for_model

logger = logging.getLogger(__name__)

# The summary lists this many images with the highest perplexity.
_N_WORST_IMAGES = 5


@declare_command(ScoreOptions)
def score(options: ScoreOptions) -> Summary:
    require_writable_table(options.output, "scores", options.model, options.input)
    model_file = ModelFile.from_file(options.model)
    dataset = open_dataset_for_model(model_file, options.input, acquisition=options)
    rows, (seen_counts, log_probs, baseline_log_probs, token_counts) = _score_images(model_file, dataset, options.seed)
    is_seen, is_scorable = seen_counts > 0, token_counts > 0
    if not is_scorable.any():
        raise VwldaError(f"No image of {options.input} has two tokens, so none can be scored. Give other input.")
    # The overall perplexity excludes training images, unless there are no others.
    has_held_out = bool((is_scorable & ~is_seen).any())
    is_counted = is_scorable & ~is_seen if has_held_out else is_scorable
    divisors = np.where(is_scorable, token_counts, np.nan)
    perplexities = np.exp(-np.column_stack([log_probs, baseline_log_probs]) / divisors[:, None])
    if options.output:
        names, values = ("tokens", "perplexity", "baseline_perplexity"), np.column_stack([token_counts, perplexities])
        write_columns(options.output, "scores", get_leading_columns(rows) | dict(zip(names, values.T, strict=True)))
    worst_rows = np.argsort(-perplexities[:, 0], kind="stable")[: min(_N_WORST_IMAGES, is_scorable.sum())]
    return {
        "perplexity": compute_perplexity(log_probs[is_counted], token_counts[is_counted]),
        "baseline_perplexity": compute_perplexity(baseline_log_probs[is_counted], token_counts[is_counted]),
        "held_out": has_held_out,
        "n_images": int(is_counted.sum()),
        "n_seen": int(is_seen.sum()),
        **(_compute_collapsed_log_probabilities(model_file.model, dataset) if "parts" in dataset.columns else {}),
        **_summarize_part_recovery(model_file.model, dataset),
        "worst": [{"image": rows.ids[row], "perplexity": float(perplexities[row, 0])} for row in worst_rows],
        "skipped": dataset.skip_reasons,
    }


def _score_images(model_file: ModelFile, dataset: WordDataset, seed: int) -> tuple[ImageTable, list[np.ndarray]]:
    """Return one row per image, and the arrays of `_score_batch` summed over the windows of each image."""
    columns = get_inference_columns(model_file)
    batch_scores = dataset.map_batches(_score_batch, model_file, seed, progress_label="Scoring", columns=columns)
    row_chunks, *array_chunks = zip(*batch_scores, strict=True)
    rows = ImageTable.from_chunks(row_chunks)
    sums = [np.add.reduceat(np.concatenate(chunks), rows.image_start_rows) for chunks in array_chunks]
    return rows.aggregate_by_image(), sums


def _score_batch(batch: WordBatch, model_file: ModelFile, seed: int) -> tuple[ImageTable, *tuple[np.ndarray, ...]]:
    """Return the rows, a mask of the training images, and the three arrays of `score_document_completion`.

    Those are the log probabilities of each row's held-out tokens under the model and under word frequencies alone (the
    baseline), and the number of those tokens.
    """
    is_seen = model_file.is_in_training_set(batch)
    scores = score_document_completion(model_file.model, batch.corpus, seed, model_file.word_frequencies)
    return fill_missing_splits(batch.rows, is_seen), is_seen, *scores


def _compute_collapsed_log_probabilities(model: PartModel, dataset: WordDataset) -> dict[str, float]:
    """Return LDA's collapsed log p(w | z), log p(z) and their sum, for the true parts z and the priors of `model`."""

    def count_parts(batch: WordBatch) -> tuple[np.ndarray, np.ndarray] | None:
        assert batch.tokens.parts is not None
        return part_counts(batch.tokens, model.n_parts) if batch.tokens.parts.max(initial=0) < model.n_parts else None

    part_word_counts = np.zeros(model.word_given_part.shape, np.int64)
    log_prior, columns = 0.0, frozenset({"parts"})
    for counts in dataset.map_batches(count_parts, progress_label="Counting parts", columns=columns, is_local=True):
        if counts is None:
            logger.warning("%s has more parts than the model, so log probabilities are omitted.", dataset.path)
            return {}
        batch_part_word_counts, image_part_counts = counts
        part_word_counts += batch_part_word_counts
        log_prior += exact.collapsed_log_prior(image_part_counts, model.alpha)
    log_likelihood = exact.collapsed_log_likelihood(part_word_counts, model.beta)
    return {"log_likelihood": log_likelihood, "log_prior": log_prior, "log_joint": log_likelihood + log_prior}


def _summarize_part_recovery(model: PartModel, dataset: WordDataset) -> Summary:
    if not (recovery := evaluate_part_recovery(model, dataset)):
        return {}
    matches = zip(recovery.matched_true_parts.tolist(), recovery.similarities.tolist(), strict=True)
    pairing = [
        {"part": part, "true_part": true_part, "similarity": similarity}
        for part, (true_part, similarity) in enumerate(matches)
        if true_part >= 0
    ]
    return {"recovery": recovery.token_accuracy, "pairing": pairing}


def evaluate_part_recovery(model: PartModel, dataset: WordDataset) -> PartRecovery | None:
    """Match the parts of `model` to the true parts in `dataset`. Return None if it has none, or too many."""
    if "parts" not in dataset.columns:
        return None
    max_true_parts = min(limits.MAX_PARTS, limits.MAX_PARAMETER_ARRAY_SIZE // model.n_words)

    def count_tokens(batch: WordBatch) -> np.ndarray | None:
        """Return the token counts of each true part by inferred part and by word: (n_true_parts, n_parts + n_words)."""
        true_parts, inferred_parts = batch.corpus.parts, model.assign_tokens(batch.corpus).parts
        assert true_parts is not None and inferred_parts is not None
        if (n_true_parts := int(true_parts.max(initial=0)) + 1) > max_true_parts:
            return None
        by_part = count_pairs((true_parts, inferred_parts), (n_true_parts, model.n_parts))
        return np.hstack([by_part, count_pairs((true_parts, batch.corpus.words), (n_true_parts, model.n_words))])

    totals = np.zeros((0, model.n_parts + model.n_words), np.int64)
    columns = frozenset({"parts", "positions"} if model.needs_positions else {"parts"})
    for counts in dataset.map_batches(count_tokens, progress_label="Matching parts", columns=columns, is_local=True):
        if counts is None:
            logger.warning("To measure recovery, the part ids in %s must be below %d.", dataset.path, max_true_parts)
            return None
        totals = np.pad(totals, ((0, max(len(counts) - len(totals), 0)), (0, 0)))
        totals[: len(counts)] += counts
    confusion_matrix, word_counts = np.split(totals, [model.n_parts], axis=1)
    return PartRecovery.from_counts(confusion_matrix, word_counts, model.word_given_part) if totals.any() else None
