"""--target-labels: the few labels of the target that training may use."""

import hashlib
import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import data
from data import InputError, Sample, normalise_name
from storage.output_directory import escape_formula

KEY_COLUMNS = ("path", "slide", "patient")  # a row is matched by the first of these that it fills

TargetLabels = dict[str, int]  # by file: a class index
CaseIndex = dict[tuple[str, str], list[Sample]]  # by (column, value)


def read_target_labels(
    tables: Sequence[Path], samples: Sequence[Sample], classes: Sequence[str], kind: str
) -> TargetLabels:
    """The labels that `tables` give the target's `samples`. Rows without a label are skipped.

    Raises InputError, naming the line, for an unknown case or class, or two labels for one case.
    """
    if not tables:
        return {}
    cases = index_cases(samples, kind)
    class_indices = {normalise_name(escape_formula(c)): i for i, c in enumerate(classes)}
    class_indices |= {normalise_name(name): index for index, name in enumerate(classes)}
    labels: TargetLabels = {}
    for table in tables:
        for location, row in data.iterate_rows(table, [("label",), KEY_COLUMNS]):
            if not row["label"]:
                continue
            label = class_indices.get(normalise_name(row["label"]))
            if label is None:
                raise InputError(
                    f"{location}: unknown class {row['label']!r}. Classes: {', '.join(classes)}"
                )
            for sample in find_samples(row, cases, table.parent, location):
                if labels.setdefault(sample.file, label) != label:
                    raise InputError(
                        f"{location}: {sample.path} has two labels, "
                        f"{classes[labels[sample.file]]} and {classes[label]}"
                    )
    print(f"--target-labels: {len(labels)} of the target's {len(samples)} samples are labelled")
    return labels


def index_cases(samples: Sequence[Sample], kind: str) -> CaseIndex:
    """Every name that a table may give each sample. A feature file's stem is also its slide's."""
    cases: CaseIndex = defaultdict(list)
    for sample in samples:
        slide_names = [sample.slide, Path(sample.file).stem if kind == "features" else ""]
        path = unicodedata.normalize("NFC", sample.path)  # macOS decomposes accents
        keys = {("path", path), ("path", escape_formula(path)), ("file", sample.file)}
        for column, name in [("patient", sample.patient), *(("slide", n) for n in slide_names)]:
            keys.add((column, normalise_name(name)))
            keys.add((column, normalise_name(escape_formula(name))))
        for key in keys:
            cases[key].append(sample)
    return dict(cases)


def find_samples(
    row: dict[str, str], cases: CaseIndex, directory: Path, location: str
) -> list[Sample]:
    """A path is as in predictions.csv, or relative to `directory` or the current one."""
    column = next((column for column in KEY_COLUMNS if row[column]), None)
    if column is None:
        raise InputError(f"{location}: the label {row['label']!r} has no path, slide or patient")
    value = row[column]
    keys = [(column, normalise_name(value))]
    if column == "path":
        files = [data.resolve_path(value, root) for root in (directory, Path(os.curdir))]
        keys = [("path", unicodedata.normalize("NFC", value)), *(("file", file) for file in files)]
    for key in keys:
        if key in cases:
            return cases[key]
    raise InputError(f"{location}: the target has no {column} {value!r}")


def encode_target_labels(labels: TargetLabels, rows: Sequence[Sample]) -> Tensor:
    """Class indices (n,), with -1 for the rows that `labels` lacks."""
    return torch.tensor([labels.get(row.file, -1) for row in rows])


def hash_target_labels(labels: TargetLabels, samples: Sequence[Sample]) -> str | None:
    """It changes with any labelled content or label. None if there are no labels."""
    pairs = sorted((s.digest, labels[s.file]) for s in samples if s.file in labels)
    return hashlib.sha256(json.dumps(pairs).encode()).hexdigest() if pairs else None
