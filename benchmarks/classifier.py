"""Compute the figures in docs/classifier.md from the word table of a labelled data set with a test split.

python benchmarks/classifier.py out/words.parquet [--model NAME] [--repeats N]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

import vwlda
from vwlda.analysis.inference import InferenceResult
from vwlda.io.formats.model_file import ModelFile
from vwlda.pipeline.inference import open_dataset_for_model, run_inference


def fit_and_classify(word_table: pa.Table, model_name: str) -> InferenceResult:
    """Fit a model to the training rows of `word_table`, and run inference on all its rows."""
    with tempfile.TemporaryDirectory() as directory:
        words_path, model_path = Path(directory, "words.parquet"), Path(directory, "model.npz")
        pq.write_table(word_table, words_path, row_group_size=256)
        vwlda.fit(words_path, model_path, model=model_name)
        model_file = ModelFile.from_file(model_path)
        return run_inference(model_file, open_dataset_for_model(model_file, words_path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", type=Path)
    parser.add_argument("--model", default="lda")
    parser.add_argument("--repeats", type=int, default=3, help="the number of random choices of unseen classes")
    options = parser.parse_args()
    table = pq.read_table(options.words)
    labels, splits = table["label"].to_numpy(), table["split"].to_numpy()
    classes, is_test = np.unique(labels), splits == "test"

    result = fit_and_classify(table, options.model)
    assert result.metrics
    print(f"mean per-class accuracy {result.metrics['mean_class_accuracy']:.1%}")
    unknown_rate = result.is_unknown[result.is_scored].mean()
    print(f"calibration error {result.metrics['calibration_error']:.3f}; unknown {unknown_rate:.1%}")

    # Open-set recognition: a third of the classes are excluded from training.
    for seed in range(options.repeats):
        is_unseen = np.isin(labels, np.random.default_rng(seed).permutation(classes)[: len(classes) // 3])
        new_splits = pa.array(np.where(is_unseen, "test", splits), pa.string())
        new_table = table.set_column(table.column_names.index("split"), "split", new_splits)
        result = fit_and_classify(new_table, options.model)
        confidence = next(iter(result.head_probabilities.values())).max(axis=1)
        auc = roc_auc_score(is_unseen[is_test], result.unknown_score[is_test])
        baseline_auc = roc_auc_score(is_unseen[is_test], -confidence[is_test])
        print(f"a third of the classes unseen: area under the curve {auc:.1%}; by low confidence {baseline_auc:.1%}")

    # Few-shot training, with balanced and with imbalanced classes.
    rng = np.random.default_rng(0)
    few_shot_rows = [rng.permutation(np.flatnonzero(~is_test & (labels == name)))[:5] for name in classes]
    is_few_shot = np.isin(np.arange(len(labels)), np.concatenate(few_shot_rows))
    for name, full_classes in {"5 images per class": classes[:0], "and all of every third class": classes[::3]}.items():
        subset = table.filter(is_few_shot | np.isin(labels, full_classes) | is_test)
        metrics = fit_and_classify(subset, options.model).metrics
        assert metrics
        print(f"{name}: mean per-class accuracy {metrics['mean_class_accuracy']:.1%}")


if __name__ == "__main__":
    main()
