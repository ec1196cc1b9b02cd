"""A study's stored records as rows, one for each target, and statistics over such rows."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

from scipy.stats import wilcoxon

from data import InputError
from runtime.study_options import METHODS
from storage import filenames
from storage.files import JsonObject, read_json

Rows = Sequence[JsonObject]
GAIN_DECIMALS = 9  # gains that are equal must tie, whatever the rounding of their terms


def read_rows(study_directory: Path) -> list[JsonObject]:
    """Each row has a record's keys, one target's scores, and `pair`: (sources, target).

    Raises InputError if there is no record.
    """
    rows = []
    for path in sorted(study_directory.glob(filenames.RECORD_PATTERN)):
        record = read_json(path)
        sources = "+".join(record["sources"])
        for target, scores in record["targets"].items():
            rows.append(record | scores | {"pair": (sources, target)})
    if not rows:
        raise InputError(f"{study_directory} holds no records of reproduce.py")
    return rows


def group_by(rows: Rows, key: str) -> dict[Any, list[JsonObject]]:
    """Sorted by the value of `key`; methods are in the order of METHODS."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    values = sorted(groups, key=METHODS.index) if key == "method" else sorted(groups)
    return {value: groups[value] for value in values}


def get_frozen_rows(rows: Rows) -> list[JsonObject]:
    """The same rows, with the frozen probe's scores in place of the method's."""
    return [row | row.get("frozen", {}) for row in rows]


def group_by_method(rows: Rows) -> dict[str, list[JsonObject]]:
    """The frozen probe comes first."""
    return {"frozen": get_frozen_rows(rows)} | group_by(rows, "method")


def has_metric(rows: Rows, metric: str) -> bool:
    return all(row.get(metric) is not None for row in rows)


def compute_score(rows: Rows, metric: str = "balanced_accuracy") -> float:
    """The mean, times 100. Pairs weigh the same, however many seeds each has."""
    pair_means = [mean(row[metric] for row in group) for group in group_by(rows, "pair").values()]
    return 100 * mean(pair_means)


def compute_gain(rows: Rows, metric: str = "balanced_accuracy") -> float:
    """`compute_score`, minus that of the frozen probe."""
    return compute_score(rows, metric) - compute_score(get_frozen_rows(rows), metric)


def list_pair_gains(rows: Rows) -> list[float]:
    return [compute_gain(group) for group in group_by(rows, "pair").values()]


def compute_p_value(gains: Sequence[float]) -> float:
    """The one-sided Wilcoxon signed-rank test that the gains are positive."""
    gains = [round(gain, GAIN_DECIMALS) for gain in gains]
    return float(wilcoxon(gains, alternative="greater").pvalue) if any(gains) else 1.0
