"""The default recipe on embeddings, in scikit-learn's conventions.

adapter = RobustAdapter().fit(X_source, y_source, X_target)
print(adapter.decision_)
adapter.predict(X_target)
"""

import hashlib
import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import arrays
from .arrays import Values
from .head import ProjectionHead
from .probe import OUTLIER_RATIO, find_outliers, fit_probe
from .pseudo_labels import BLOCK_ROWS, validate_size
from .recipe import Hyperparameters, adapt_classifier
from .sampler import DomainBatchSampler, split_into_epochs
from .teacher import build_teacher


@dataclass(eq=False)
class RobustAdapter:
    """Trains the projection head and a classifier on the CPU, as train_da.py does on feature files.

    The parameters are those flags of train_da.py, with its defaults; `random_state` is --seed.
    Embeddings are (rows, features), and results are NumPy arrays. `fit` sets:

        classes_: the sorted labels, in the order of the columns of `predict_proba`.
        adapted_: False if the frozen probe was kept. `transform` then returns its input.
        decision_: one sentence that says which was done, and why.
    """

    steps: int = 100
    lam: float = 1.5
    lr: float = 1e-3
    weight_decay: float = 0.01
    batch_size: int = 64
    random_state: int | None = 0

    @torch.inference_mode(False)  # the caller may have disabled gradients
    @torch.enable_grad()
    def fit(
        self,
        X_source: Values,
        y_source: Values,
        X_target: Values,
        *,
        y_target: Values | None = None,
        source_domains: Values | None = None,
        target_groups: Values | None = None,
        source_groups: Values | None = None,
    ) -> "RobustAdapter":
        """Adapt from the labelled rows X_source to the rows X_target.

        Args:
            y_source: a label of any hashable type for each row.
            y_target: the labels that are known, with None or NaN for every other row.
            source_domains: each source row's hospital. Hospitals then weigh the same.
            target_groups, source_groups: rows with one id share a label, as a slide's rows do.

        Raises:
            ValueError: an argument is malformed, or has over 500 classes or 8,192 features.
        """
        z_s = arrays.convert_embeddings(X_source, "X_source")
        column_names = list(getattr(X_source, "columns", []))
        z_t = convert_columns(X_target, "X_target", z_s.shape[1], column_names)
        source_labels = arrays.convert_values(y_source, len(z_s), "y_source")
        classes = arrays.sort_distinct(source_labels)
        validate_size(len(classes), z_s.shape[1])
        y_s = arrays.encode_labels(source_labels, classes, "y_source")
        sources = split_sources(z_s, y_s, source_domains, source_groups)
        target = build_target(z_t, y_target, classes, target_groups)
        reject_outliers(z_s, "X_source")
        reject_outliers(z_t, "X_target")
        self._validate_parameters(domain_count=len(sources) + 1)

        with use_default_dtype(torch.float32):
            self._train(sources, target, len(classes))
        self.classes_ = arrays.build_class_array(classes)
        self.n_features_in_ = z_s.shape[1]
        self._column_names = column_names
        return self

    def _train(self, sources: list["Rows"], target: "Rows", class_count: int) -> None:
        seed = secrets.randbits(32) if self.random_state is None else int(self.random_state)
        z_s, y_s, source_groups = zip(*sources)
        probe = fit_probe(z_s, y_s, class_count)
        teacher = build_teacher(probe, z_s, y_s, target.z, target.y, target.groups, source_groups)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            f = ProjectionHead(probe.in_features)
            g = nn.Linear(probe.in_features, class_count)
        f.fit_standardisation(torch.cat(z_s))

        embeddings = [*z_s, target.z]
        sampler = DomainBatchSampler(
            row_counts=[len(z) for z in embeddings],
            labels=[*y_s, None],
            rows_per_domain=int(self.batch_size) // len(embeddings),
            epoch_lengths=split_into_epochs(int(self.steps)),
            seed=seed,
            seed_generator=torch.Generator().manual_seed,
        )
        hyperparameters = Hyperparameters(self.lam, self.lr, self.lr, self.weight_decay)
        batches = TensorBatches(embeddings, sampler)
        adapt_classifier(f, g, probe, teacher, batches, hyperparameters, lambda: f(target.z))
        self.model_ = nn.Sequential(f, g).requires_grad_(False)
        self.adapted_ = teacher.is_reliable
        self.decision_ = teacher.decision

    def _validate_parameters(self, domain_count: int) -> None:
        minimums = {"steps": 1, "batch_size": 2 * domain_count}
        for name, value in self.get_params().items():
            minimum = minimums.get(name, 0)
            if value is not None and not minimum <= value < math.inf:
                raise ValueError(f"{name} must be a finite number, at least {minimum}; got {value}")

    def transform(self, X: Values) -> np.ndarray:
        """The adapted embeddings (n, d), in the units of X."""
        blocks = self._convert_blocks(X)
        return torch.cat([self.model_[0](z) for z in blocks]).numpy()

    def predict_proba(self, X: Values) -> np.ndarray:
        """Probabilities (n, C), which assume that the classes are equally frequent."""
        blocks = self._convert_blocks(X)
        return torch.cat([self.model_(z).double().softmax(1) for z in blocks]).numpy()

    def predict(self, X: Values) -> np.ndarray:
        """Labels (n,), from `classes_`."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def _convert_blocks(self, X: Values) -> tuple[Tensor, ...]:
        if not hasattr(self, "classes_"):
            raise ValueError("this RobustAdapter is not fitted. Call fit first")
        return convert_columns(X, "X", self.n_features_in_, self._column_names).split(BLOCK_ROWS)

    # ---- What scikit-learn's clone, Pipeline and metrics call

    def get_params(self, deep: bool = True) -> dict[str, float]:
        return asdict(self)

    def set_params(self, **parameters: float) -> "RobustAdapter":
        names = [field.name for field in fields(self)]
        for name, value in parameters.items():
            if name not in names:
                raise ValueError(f"{name} is not a parameter. They are: {', '.join(names)}")
            setattr(self, name, value)
        return self

    def __sklearn_tags__(self) -> object:
        from sklearn import utils  # only scikit-learn calls this method

        return utils.Tags(
            estimator_type="classifier",
            target_tags=utils.TargetTags(required=True),
            transformer_tags=utils.TransformerTags(),
            classifier_tags=utils.ClassifierTags(),
        )


@contextmanager
def use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


# ---- The input, as domains -----------------------------------------------------------------------


class Rows(NamedTuple):
    z: Tensor  # (n, d)
    y: Tensor  # (n,), with -1 for unlabelled
    groups: Tensor | None  # (n,)


def convert_columns(X: Values, name: str, width: int, column_names: list) -> Tensor:
    """X as a tensor. A data frame's columns are put in the order of the source's `column_names`."""
    z = arrays.convert_embeddings(X, name)
    if z.shape[1] != width:
        raise ValueError(f"{name} has {z.shape[1]} features, but X_source has {width}")
    names = list(getattr(X, "columns", []))
    if not names or not column_names or names == column_names:
        return z
    missing_names = [column for column in column_names if column not in names]
    if missing_names:
        raise ValueError(f"{name} lacks the column {missing_names[0]!r}, which X_source has")
    return z[:, [names.index(column) for column in column_names]]


def reject_outliers(z: Tensor, name: str) -> None:
    magnitudes = torch.linalg.vector_norm(z, torch.inf, dim=1)
    outliers = find_outliers(magnitudes)
    if outliers:
        row = outliers[0]
        raise ValueError(
            f"row {row} of {name} has a value of magnitude {magnitudes[row]:g}, over "
            f"{OUTLIER_RATIO} times the largest in most other rows. Remove that row, "
            "or standardise the columns"
        )


def split_sources(z: Tensor, y: Tensor, domains: Values | None, ids: Values | None) -> list[Rows]:
    """Each hospital's labelled rows. Raises ValueError if one has fewer than two classes."""
    domain_index = torch.zeros_like(y)
    if domains is not None:
        domain_index = arrays.factorize_values(domains, len(z), "source_domains")
    groups = None if ids is None else arrays.factorize_values(ids, len(z), "source_groups")
    if groups is not None:
        groups = (groups + len(z) * domain_index).unique(return_inverse=True)[1]  # ids may repeat
        y = arrays.spread_over_groups(y, groups, "source_groups")

    sources = []
    for index in domain_index.unique():
        rows = ((domain_index == index) & (y >= 0)).nonzero()[:, 0]
        if len(y[rows].unique()) < 2:
            raise ValueError("y_source needs at least two classes in each of source_domains")
        sources.append(select_rows(Rows(z, y, groups), rows))
    return sources


def build_target(z: Tensor, labels: Values | None, classes: list, ids: Values | None) -> Rows:
    y = torch.full((len(z),), -1)
    if labels is not None:
        converted = arrays.convert_values(labels, len(z), "y_target")
        y = arrays.encode_labels(converted, classes, "y_target")
    groups = None if ids is None else arrays.factorize_values(ids, len(z), "target_groups")
    if groups is not None:
        y = arrays.spread_over_groups(y, groups, "target_groups")
    return select_rows(Rows(z, y, groups), torch.arange(len(z)))


def select_rows(rows: Rows, indices: Tensor) -> Rows:
    """Sorted by content, as train_da.py sorts its files, so that their order changes nothing."""
    array = rows.z.numpy()
    order = sorted(indices.tolist(), key=lambda index: hashlib.sha256(array[index].data).digest())
    return Rows(rows.z[order], rows.y[order], None if rows.groups is None else rows.groups[order])


# ---- Batches -------------------------------------------------------------------------------------


class TensorBatch(NamedTuple):
    x: Tensor
    y: list[Tensor]
    rows: list[Tensor]
    initial_z: Tensor


class NullLogger:
    def log_metrics(self, **metrics: Tensor | float) -> None: ...
    def log_scale(self, z: Tensor, initial_z: Tensor) -> None: ...
    def log_target_proportions(self, scores: Tensor) -> None: ...


class TensorBatches:
    """A BatchSource on each domain's inputs, without a log or checkpoints."""

    def __init__(self, inputs: list[Tensor], sampler: DomainBatchSampler) -> None:
        self.inputs = inputs
        self.sampler = sampler
        self.scaler = torch.GradScaler("cpu", enabled=False)
        self.logger = NullLogger()

    def __len__(self) -> int:
        return self.sampler.step_count

    def iterate_batches(
        self, optimizer: Optimizer, scheduler: LRScheduler
    ) -> Iterator[TensorBatch]:
        source_labels = [y for y in self.sampler.labels if y is not None]
        for epoch in range(len(self.sampler.epoch_lengths)):
            for rows in zip(*self.sampler.sample_epoch(epoch)):
                x = torch.cat([inputs[indices] for inputs, indices in zip(self.inputs, rows)])
                y = [y_k[indices] for y_k, indices in zip(source_labels, rows)]
                yield TensorBatch(x, y, list(rows), initial_z=x)
