"""The training loops of the default recipe. Nothing here is in the paper, except LMMD itself.

Adaptation differs from Eq. 1 in three ways: the pseudo-labels are fixed before training, g is also
trained on them, and LMMD's bandwidth has a gradient. Generalisation differs from Eq. 2 in the last.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from lmmd import lmmd

from .pseudo_labels import TINY

MAX_CLASS_WEIGHT = 25  # on the rows of a class that is almost absent from the target


class Batch(Protocol):
    """What a loop reads of a batch. `training.batches` implements these three protocols."""

    @property
    def x(self) -> Tensor: ...  # the inputs of all domains, concatenated, with the target last
    @property
    def y(self) -> list[Tensor]: ...  # the labels of each source
    @property
    def rows(self) -> list[Tensor]: ...  # the row indices of each domain
    @property
    def initial_z(self) -> Tensor: ...  # f(x) before training


class Logger(Protocol):
    def log_metrics(self, **metrics: Tensor | float) -> None: ...
    def log_scale(self, z: Tensor, initial_z: Tensor) -> None: ...
    def log_target_proportions(self, scores: Tensor) -> None: ...


class BatchSource(Protocol):
    scaler: torch.GradScaler

    @property
    def logger(self) -> Logger: ...
    def __len__(self) -> int: ...
    def iterate_batches(self, optimizer: Optimizer, scheduler: LRScheduler) -> Iterator[Batch]: ...


def scale_invariant_lmmd(z_s: Tensor, y_s: Tensor, z_t: Tensor, y_t: Tensor) -> Tensor:
    """The value of `lmmd`, with a gradient that includes the bandwidth's.

    The bandwidth is proportional to the variance of all rows, so dividing by their standard
    deviation makes it a constant. The gradient then has no component that shrinks the embedding.
    """
    deviation = (torch.cat([z_s, z_t]).var(0).mean() + TINY).sqrt()
    return lmmd(z_s / deviation, y_s, z_t / deviation, y_t)


def compute_row_weights(p: Tensor) -> Tensor:
    """Weights (n,) under which the classes of the probabilities p (n, C) weigh the same."""
    class_weights = (1 / (p.shape[1] * p.mean(0))).clamp_max(MAX_CLASS_WEIGHT)
    return p @ class_weights


def adapt_encoder(
    f: nn.Module,
    g: nn.Module,
    batches: BatchSource,
    optimizer: Optimizer,
    teacher_logits: Tensor,
    lam: float,
) -> None:
    """Train f and g in place. The last domain of `batches` is the target."""
    teacher = teacher_logits.softmax(1)  # (n_t, C)
    row_weights = compute_row_weights(teacher)

    for batch in iterate_steps(batches, optimizer):
        z = f(batch.x)
        *z_s, z_t = z.chunk(len(batch.rows))
        target_rows = batch.rows[-1]
        p_t = teacher[target_rows]
        w_t = row_weights[target_rows]
        logits_t = g(z_t)

        sources = list(zip(z_s, batch.y))
        L_ce = torch.stack([F.cross_entropy(g(z_k), y_k) for z_k, y_k in sources]).mean()
        L_lmmd = torch.stack([scale_invariant_lmmd(*source, z_t, p_t) for source in sources]).mean()
        L_target = (w_t * F.cross_entropy(logits_t, p_t, reduction="none")).mean()
        loss = L_ce + lam * (L_lmmd + L_target)
        batches.scaler.scale(loss).backward()

        batches.logger.log_metrics(loss=loss, ce=L_ce, lmmd=L_lmmd, target_ce=L_target, lam=lam)
        batches.logger.log_scale(z, batch.initial_z)
        batches.logger.log_target_proportions(logits_t)


def generalise_encoder(
    f: nn.Module, g: nn.Module, batches: BatchSource, optimizer: Optimizer, lam: float
) -> None:
    """Train f and g in place. Every domain of `batches` is a labelled source."""
    for batch in iterate_steps(batches, optimizer):
        z = f(batch.x)
        sources = list(zip(z.chunk(len(batch.rows)), batch.y))
        pairs = combinations(sources, 2)
        L_ce = torch.stack([F.cross_entropy(g(z_k), y_k) for z_k, y_k in sources]).mean()
        L_lmmd = torch.stack([scale_invariant_lmmd(*a, *b) for a, b in pairs]).mean()
        loss = L_ce + lam * L_lmmd
        batches.scaler.scale(loss).backward()

        batches.logger.log_metrics(loss=loss, ce=L_ce, lmmd=L_lmmd, lam=lam)
        batches.logger.log_scale(z, batch.initial_z)


def iterate_steps(batches: BatchSource, optimizer: Optimizer) -> Iterator[Batch]:
    """Yield each batch, then step on the caller's gradients, with a cosine schedule."""
    scheduler = CosineAnnealingLR(optimizer, len(batches))
    for batch in batches.iterate_batches(optimizer, scheduler):
        yield batch
        batches.scaler.step(optimizer)
        batches.scaler.update()
        scheduler.step()
        optimizer.zero_grad()
