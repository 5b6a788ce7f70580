"""The `tune` command: compares part counts and vocabulary sizes on held-out images, and recommends one of each.

The gain of a setting is log(baseline perplexity / perplexity): the nats per held-out token that parts add to plain
word frequencies. Perplexity grows with the vocabulary, so only the gain or the accuracy can compare two vocabularies.
The search and the selection rules are in `vwlda.models.evaluation.model_selection`.
"""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from vwlda import limits
from vwlda.classifier.feature_space import FeatureSpace
from vwlda.classifier.features import compute_part_features
from vwlda.classifier.training import train_heads
from vwlda.classifier.training_set import TrainingSet
from vwlda.core.batch import WordBatch
from vwlda.core.corpus import UNLABELLED, Corpus
from vwlda.core.parallel import split_range
from vwlda.core.progress import track_progress
from vwlda.core.session import get_executor
from vwlda.errors import SettingError, VwldaError
from vwlda.io.formats.file_types import detect_input_type
from vwlda.io.formats.outputs import require_writable_output, write_atomically
from vwlda.io.loaders.word_dataset import WordDataset
from vwlda.models.base import TrainingContext
from vwlda.models.evaluation import model_selection
from vwlda.models.evaluation.model_selection import TrialResult
from vwlda.models.evaluation.perplexity import compute_perplexity, score_document_completion
from vwlda.models.lda.diagnostics import compute_part_similarity
from vwlda.models.lda.model import LdaModel
from vwlda.options.common import CodebookSizeOptions
from vwlda.options.evaluation import TuneOptions
from vwlda.options.extraction import FeatureExtractionOptions
from vwlda.options.fitting import FitSettings
from vwlda.pipeline import Summary, declare_command
from vwlda.pipeline.extract import open_feature_store
from vwlda.pipeline.fit.classifier import open_classifier_trainer
from vwlda.pipeline.fit.command import open_training_dataset
from vwlda.report.tuning_plot import render_tuning_plot

# The bounds on the number of training images in the sample, and the fraction of them that is held out.
_MIN_IMAGES, _MAX_IMAGES = 5, 2000
_HELD_OUT_FRACTION = 0.2
# An image with more tokens is randomly subsampled to about this many.
_MAX_IMAGE_TOKENS = 20_000
_INFERENCE_BATCH_SIZE = 256


@declare_command(TuneOptions)
def tune(options: TuneOptions) -> Summary:
    require_writable_output(options.plot, "plot", options.input)
    vocabulary_sizes, part_counts = sorted(set(options.words or ())), sorted(set(options.parts or ()))
    path, trial_tables = options.input, []
    with ExitStack() as stack:
        if detect_input_type(path) in ("images", "features"):
            CodebookSizeOptions(words=max(vocabulary_sizes, default=None))  # Validate --words before extraction.
            # Features are extracted once, for all vocabularies.
            path = stack.enter_context(open_feature_store(path, FeatureExtractionOptions(seed=options.seed))).directory
        elif len(vocabulary_sizes) > 1:
            raise SettingError(f"{path} has a fixed vocabulary. To compare values of --words, give images or features.")
        for n_words in vocabulary_sizes or [0]:
            with open_training_dataset(path, None, n_words or None, options.seed) as dataset:
                runner = _TrialRunner(dataset, options.seed)
                if part_counts:
                    trials = list(map(runner.run_trial, part_counts))
                else:
                    trials = model_selection.search_part_counts(runner.run_trial, runner.n_images)
                selected_trial = model_selection.select_smallest_sufficient_trial(trials)
                selected_trial["classifier_accuracy"] = runner.compute_classifier_accuracy(selected_trial["parts"])
                trial_tables.append(trials)
    best_trial, reason = model_selection.select_recommended_trial(trial_tables)
    all_trials = [trial for trials in trial_tables for trial in trials]
    if options.plot:
        with write_atomically(options.plot) as temp_path:
            temp_path.write_bytes(render_tuning_plot(all_trials, best_trial).encode())
    recommended = {"words": best_trial["words"], "parts": best_trial["parts"]}
    return {"rows": all_trials, "recommended": recommended, "reason": reason, "n_images": runner.n_images}


class _TrialRunner:
    """Fits and scores LDA models on a bounded sample of the training images of `dataset`, which it holds in memory."""

    def __init__(self, dataset: WordDataset, seed: int) -> None:
        rows, rng = dataset.load_image_table(), np.random.default_rng(seed)
        # A near-duplicate among the held-out images would reward overfitting, so each set contributes one image.
        set_ids = np.where(rows.is_window, len(rows) + np.arange(len(rows)), rows.duplicate_group_ids)
        representatives = {set_ids[row]: row for row in np.flatnonzero(rows.is_training).tolist()}
        row_mask = np.isin(np.arange(len(rows)), rng.permutation(list(representatives.values()))[:_MAX_IMAGES])
        self._seed, self._executor = seed, get_executor().local_executor
        self._dataset = dataset.with_row_mask(row_mask)
        self._classes = rows.select_rows(row_mask).classes[: limits.MAX_CLASSES]
        self._models: dict[int, LdaModel] = {}  # The better model of each trial, by part count.

        columns = frozenset({"positions"} if dataset.has_source_images else ())
        batches = self._dataset.map_batches(self._read_corpus, progress_label="Reading", columns=columns, is_local=True)
        chunks = list(batches)
        is_scorable = np.concatenate([np.empty(0, int), *(chunk.token_counts for chunk in chunks)]) > 1
        self.n_images = int(np.count_nonzero(is_scorable))
        if self.n_images < _MIN_IMAGES:
            raise VwldaError(
                f"Tuning needs {_MIN_IMAGES} training images with words, and there are {self.n_images}, "
                "not counting near-duplicates. Add images."
            )
        corpus = Corpus.from_chunks(chunks).select_images(is_scorable)
        is_held_out = rng.permutation(self.n_images) < _HELD_OUT_FRACTION * self.n_images
        self._training, self._held_out = corpus.select_images(~is_held_out), corpus.select_images(is_held_out)
        # The cross-validation groups of the training images, followed by those of the held-out images.
        self._groups = rows.split_group_ids[row_mask][is_scorable][np.argsort(is_held_out, kind="stable")]

    def _read_corpus(self, batch: WordBatch) -> Corpus:
        corpus = Corpus(self._dataset.n_words, batch.tokens.offsets, batch.tokens.words, batch.corpus.positions)
        if corpus.token_counts.max() > _MAX_IMAGE_TOKENS:
            uniforms = np.random.default_rng(self._seed).random(len(corpus.words))
            corpus = corpus.select_tokens(uniforms * corpus.token_counts[corpus.image_indices] < _MAX_IMAGE_TOKENS)
        return replace(corpus, labels=batch.rows.encode_labels(self._classes))

    def run_trial(self, n_parts: int) -> TrialResult:
        """Fit `n_parts` parts with two seeds and score the better model, to reduce the effect of local optima."""
        n_words, models = self._training.n_words, []
        context = TrainingContext(lambda: [self._training], n_words, executor=self._executor)
        with track_progress(f"Trying {n_parts:,} parts on {n_words:,} words", 2, "seed") as advance:
            for seed in (self._seed, self._seed ^ 1):
                settings = FitSettings(parts=n_parts, seed=seed)
                if self._training.positions is not None:
                    settings = LdaModel.resolve_image_settings(settings, self.n_images)
                models.append(LdaModel.fit(context, settings)[0])
                advance(1)
        word_counts = np.bincount(self._training.words, minlength=n_words) + 1.0

        def score_model(model: LdaModel) -> tuple[np.ndarray, ...]:
            return score_document_completion(model, self._held_out, self._seed, word_counts)

        scores = list(self._executor.map_tasks(score_model, models))
        best_index = int(scores[1][0].sum() > scores[0][0].sum())
        log_probs, baseline_log_probs, token_counts = scores[best_index]
        self._models[n_parts] = models[best_index]
        return {
            "words": n_words,
            "parts": n_parts,
            "perplexity": compute_perplexity(log_probs, token_counts),
            "baseline_perplexity": compute_perplexity(baseline_log_probs, token_counts),
            "stability": compute_part_similarity(*(model.word_given_part for model in models)),
            "accuracy": self._compute_part_accuracy(models[best_index]),
            "classifier_accuracy": None,
        }

    def _compute_part_accuracy(self, model: LdaModel) -> float | None:
        """Return the leave-one-out accuracy from part features, the only features that depend on `model`."""
        corpus = Corpus.from_chunks([self._training, self._held_out])
        assert corpus.labels is not None
        labelled_rows = np.flatnonzero(corpus.labels != UNLABELLED)
        classes, labels = np.unique(corpus.labels[labelled_rows], return_inverse=True)
        if len(classes) < 2:
            return None
        proportion_chunks = self._executor.map_tasks(
            lambda block: model.infer_proportions(corpus.select_images(labelled_rows[block])),
            split_range(len(labelled_rows), _INFERENCE_BATCH_SIZE),
        )
        training_set = TrainingSet(list(map(str, classes)), labels, self._groups[labelled_rows])
        feature_space = FeatureSpace({}, training_set, self._seed, self._executor)
        part_features = compute_part_features(np.concatenate(list(proportion_chunks)))
        return train_heads(feature_space, part_features, training_set, self._executor).cv_results["parts"]["accuracy"]

    def compute_classifier_accuracy(self, n_parts: int) -> float | None:
        """Return the cross-validated mean per-class accuracy of the full classifier, after `run_trial(n_parts)`."""
        classes = self._classes if len(self._classes) > 1 else []
        with open_classifier_trainer(self._dataset, classes, LdaModel, self._seed, None) as trainer:
            _, cv_results = trainer.train_classifier(self._models[n_parts])
        return next(iter(cv_results.values()))["mean_class_accuracy"] if cv_results else None
