"""Converts what a user passes to RobustAdapter: NumPy arrays, tensors, data frames and lists."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Values = ArrayLike | Tensor | Sequence[Hashable]


def convert_embeddings(X: Values, name: str) -> Tensor:
    """X as fp32 (n, d) on the CPU. Raises ValueError, naming it `name`, unless it is finite."""
    if isinstance(X, Tensor):
        X = X.detach().float().cpu()
    try:
        z = torch.from_numpy(np.require(np.asarray(X, np.float32), requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold only numbers, in rows of one length: {error}") from None
    if z.ndim != 2 or z.numel() == 0:
        raise ValueError(f"{name} must have the shape (rows, features), got {tuple(z.shape)}")
    is_finite = z.sum(1).isfinite()
    if not is_finite.all():
        first_row = int((~is_finite).nonzero()[0])
        raise ValueError(f"{name} has NaN or infinity, first in row {first_row}")
    return z


def convert_values(values: Values, row_count: int, name: str) -> list:
    """One Python value for each of `row_count` rows, with None for None, NaN and pandas' NA."""
    if isinstance(values, Tensor):
        values = values.tolist()
    if not isinstance(values, list | tuple):
        values = np.asarray(values, dtype=object).tolist()
    if not isinstance(values, list | tuple) or len(values) != row_count:
        raise ValueError(f"{name} must have one value for each of {row_count} rows")
    converted = []
    for value in values:
        if isinstance(value, list):  # a row of a column vector, or of one-hot labels
            if len(value) != 1:
                raise ValueError(f"{name} must have one column, got {len(value)}")
            (value,) = value
        if isinstance(value, np.generic | Tensor):
            value = value.item()
        is_present = (value == value) is True  # it is False for NaN, and NA for NA
        converted.append(value if is_present else None)
    return converted


def factorize_values(values: Values, row_count: int, name: str) -> Tensor:
    """An integer (n,) for each distinct value. Raises ValueError if one is missing."""
    converted = convert_values(values, row_count, name)
    if None in converted:
        raise ValueError(f"{name} has no value in row {converted.index(None)}")
    indices = {value: index for index, value in enumerate(sort_distinct(converted))}
    return torch.tensor([indices[value] for value in converted])


def sort_distinct(values: list) -> list:
    """The distinct values other than None. Those that cannot be compared are sorted as text."""
    distinct = set(values) - {None}
    try:
        return sorted(distinct)
    except TypeError:
        return sorted(distinct, key=repr)


def build_class_array(classes: list) -> np.ndarray:
    """(C,), with NumPy's own type for numbers or text. Any other class stays the object it is."""
    types = {type(value) for value in classes}
    if types == {str} or types <= {bool, int, float}:
        return np.array(classes)
    return np.fromiter(classes, dtype=object)


def encode_labels(labels: list, classes: list, name: str) -> Tensor:
    """Class indices (n,), with -1 for None. Raises ValueError for a label that is not a class."""
    indices = {label: index for index, label in enumerate(classes)} | {None: -1}
    for label in labels:
        if label not in indices:
            raise ValueError(
                f"{name} has the class {label!r}, which is not among {classes}. "
                "Use None for an unlabelled row"
            )
    return torch.tensor([indices[label] for label in labels])


def spread_over_groups(y: Tensor, groups: Tensor, name: str) -> Tensor:
    """Give every row its group's label. Raises ValueError if a group has two labels."""
    group_y = torch.full_like(y, -1).scatter_reduce(0, groups, y, "amax")[groups]
    conflicts = ((y >= 0) & (y != group_y)).nonzero()
    if len(conflicts):
        raise ValueError(
            f"rows with one id in {name} share a label, but row {int(conflicts[0])} differs"
        )
    return group_y
