"""Time RobustAdapter against scikit-learn, and train_da.py on 100 classes against 10.

    python -m bench.estimator

The embeddings are simulated. It is an error if the recipe keeps the frozen probe.
"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegressionCV

from bench.runs import measure_adaptation
from bench.timing import measure_seconds, print_header, print_row, time_alternately
from robust import RobustAdapter

ESTIMATOR_SHAPES = ((100, 192), (1000, 768), (10_000, 768), (1000, 2560))  # rows in each domain
FILES_PER_HOSPITAL = 1000
FILE_WIDTH = 256
CLASS_DISTANCE = 10  # in within-class standard deviations


def simulate_domains(row_count: int, width: int, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The embeddings (2, row_count, width) of a source and a shifted target, and their labels."""
    rng = np.random.default_rng(0)
    means = rng.normal(0, CLASS_DISTANCE / (2 * width) ** 0.5, (class_count + 1, width))
    y = np.arange(row_count) % class_count
    z = rng.normal(means[y], size=(2, row_count, width))
    z[1] += means[-1] / 2
    return z.astype(np.float32), y


def print_estimator_table() -> None:
    print_header("Rows in each domain", "Width", "`fit`, s", "Over scikit-learn", "`predict`, s")
    warnings.simplefilter("ignore", FutureWarning)
    for row_count, width in ESTIMATOR_SHAPES:
        (z_s, z_t), y = simulate_domains(row_count, width, class_count=2)
        adapter = RobustAdapter()
        functions = {
            "ours": partial(adapter.fit, z_s, y, z_t),
            "baseline": partial(LogisticRegressionCV().fit, z_s, y),
        }
        times = time_alternately(functions, rounds=1 if width * row_count > 10**6 else 3)
        if not adapter.adapted_:
            raise RuntimeError(adapter.decision_)
        ratio = f"{times['ours'] / times['baseline']:.1f}x"
        print_row(
            row_count, width, times["ours"], ratio, measure_seconds(partial(adapter.predict, z_t))
        )


def write_feature_files(directory: Path, class_count: int) -> Path:
    """Write a file of one row for each case of hospitals A and T. Return the table's path."""
    z, y = simulate_domains(FILES_PER_HOSPITAL, FILE_WIDTH, class_count)
    lines = ["path,hospital,label"]
    for hospital, rows in zip("AT", z):
        for index, row in enumerate(rows):
            np.save(directory / f"{hospital}{index}.npy", row)
            lines.append(f"{hospital}{index}.npy,{hospital},{y[index]}")
    table = directory / "bags.csv"
    table.write_text("\n".join(lines))
    return table


def print_class_count_table() -> None:
    print_header("Classes", "`train_da.py`, s", "Peak GB")
    for class_count in (10, 100):
        with tempfile.TemporaryDirectory() as directory:
            table = write_feature_files(Path(directory), class_count)
            flags = "--data", table, "--source", "A", "--target", "T"
            print_row(class_count, *measure_adaptation(Path(directory, "run"), *flags))


def main() -> None:
    print_estimator_table()
    print_class_count_table()


if __name__ == "__main__":
    main()
