"""Measure how well unsupervised parts recover the classes: `python -m benchmarks.grouping DIRECTORY`.

DIRECTORY contains CLASS/*. The model has as many parts as there are classes. Each image is assigned to its largest
part, and the parts are matched one to one with the classes.
"""

import argparse
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pyarrow.csv
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix

import vwlda


def compute_matched_accuracy(labels: np.ndarray, clusters: np.ndarray) -> float:
    """Return the accuracy under the best one-to-one assignment of clusters to classes."""
    counts = contingency_matrix(labels, clusters)
    return counts[linear_sum_assignment(counts, maximize=True)].sum() / counts.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--grey", action="store_true", help="convert the images to grayscale first")
    parser.add_argument("--descriptor", action="append")
    options = parser.parse_args()
    images, paths = options.directory, sorted(options.directory.glob("*/*"))
    with tempfile.TemporaryDirectory() as temp_name:
        if options.grey:
            images = Path(temp_name, "gray")
            for path in paths:
                gray_path = images / path.parent.name / f"{path.name}.png"
                gray_path.parent.mkdir(parents=True, exist_ok=True)
                cv2.imwrite(str(gray_path), cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
        output, n_classes = Path(temp_name, "out"), len({path.parent for path in paths})
        vwlda.run(images, output, no_labels=True, parts=n_classes, descriptors=options.descriptor)
        table = pyarrow.csv.read_csv(output / "parts.csv")
    labels = np.array([image.split("/")[0] for image in table["image"].to_pylist()])
    largest_parts = np.argmax([table[name] for name in table.column_names if name.startswith("part_")], axis=0)
    print(f"{compute_matched_accuracy(labels, largest_parts):.1%}")


if __name__ == "__main__":
    main()
