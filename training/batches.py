"""Feeds a training loop. It joins the sampler, the inputs, the logger and the checkpointer."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from encoders.cached_encoder import CachedEncoder
from encoders.embedding_source import EmbeddingSource
from robust.head import ProjectionHead
from robust.sampler import DomainBatchSampler, split_into_epochs
from runtime.config import Settings
from storage.output_directory import OutputDirectory
from training.checkpoint import Checkpointer, TrainingState
from training.domains import Domain
from training.metric_logger import MetricLogger
from training.model import PatchClassifier

PROGRESS_INTERVAL = 1  # seconds; reading the metrics makes the host wait for the device

# From each domain's row indices for an epoch, (steps, n), to each step's `x` and `initial_z`.
InputLoader = Callable[[list[Tensor]], Iterator[tuple[Tensor, Tensor]]]


class Batch(NamedTuple):
    step: int  # optimiser steps taken before this batch
    x: Tensor  # the inputs of all domains, concatenated
    y: list[Tensor]  # the labels (n,) of each labelled domain
    rows: list[Tensor]  # the row indices (n,) of each domain
    initial_z: Tensor  # f(x) before training, up to a shift; only for the log


@dataclass
class Batches:
    model: nn.Module
    sampler: DomainBatchSampler
    load_inputs: InputLoader
    scaler: torch.GradScaler  # scales the loss in fp16, or its gradients would underflow
    checkpointer: Checkpointer | None = None
    logger: MetricLogger = field(default_factory=MetricLogger)

    def __len__(self) -> int:
        return self.sampler.step_count

    def iterate_batches(self, optimizer: Optimizer, scheduler: LRScheduler) -> Iterator[Batch]:
        """Yield the batches after the last checkpoint, and save one after each epoch.

        The caller must log each step's `loss`. The model is left in evaluation mode.
        """
        epoch_lengths = self.sampler.epoch_lengths
        state = TrainingState(self.model, optimizer, self.scaler, list(self.sampler.row_counts))
        if self.checkpointer:
            self.logger.log = self.checkpointer.restore_checkpoint(state)
        first_epoch = len(self.logger.log)
        first_step = sum(epoch_lengths[:first_epoch])
        advance_scheduler(optimizer, scheduler, first_step)

        self.model.train()
        shown_at = time.monotonic()
        options = {"unit": "step", "leave": False, "delay": 1, "mininterval": PROGRESS_INTERVAL}
        with tqdm(total=len(self), initial=first_step, disable=None, **options) as progress:
            for epoch in range(first_epoch, len(epoch_lengths)):
                for step_count, batch in enumerate(self.iterate_epoch(epoch), 1):
                    yield batch
                    if time.monotonic() > shown_at + PROGRESS_INTERVAL:
                        metrics = self.logger.format_mean_metrics(step_count)
                        progress.set_postfix_str(metrics, refresh=False)
                        shown_at = time.monotonic()
                    progress.update()
                if (
                    progress.disable and self.checkpointer
                ):  # off a terminal; a study has its own lines
                    metrics = self.logger.format_mean_metrics(epoch_lengths[epoch])
                    print(f"epoch {epoch + 1}/{len(epoch_lengths)}: {metrics}", flush=True)
                self.logger.finish_epoch(epoch_lengths[epoch])
                if self.checkpointer:
                    self.checkpointer.save_checkpoint(state, self.logger.log)
        self.model.eval()

    def iterate_epoch(self, epoch: int) -> Iterator[Batch]:
        device = next(self.model.parameters()).device
        indices = self.sampler.sample_epoch(epoch)
        labels = [y[i].to(device) for y, i in zip(self.sampler.labels, indices) if y is not None]
        indices = [domain_indices.to(device) for domain_indices in indices]
        first_step = sum(self.sampler.epoch_lengths[:epoch])
        for step, (x, initial_z) in enumerate(self.load_inputs(indices)):
            y = [domain_labels[step] for domain_labels in labels]
            rows = [domain_indices[step] for domain_indices in indices]
            yield Batch(first_step + step, x, y, rows, initial_z)


def advance_scheduler(optimizer: Optimizer, scheduler: LRScheduler, step_count: int) -> None:
    if step_count:
        optimizer.step()  # it does nothing without gradients, but the scheduler expects it
    for _ in range(step_count):
        scheduler.step()


def create_sampler(
    row_counts: Sequence[int], labels: Sequence[Tensor | None], settings: Settings
) -> DomainBatchSampler:
    """--batch-size is a total over the domains, and an epoch is one pass over the largest."""
    rows_per_domain = settings.batch_size // len(row_counts)
    if settings.epoch_count:
        steps_per_epoch = math.ceil(max(row_counts) / rows_per_domain)
        epoch_lengths = [steps_per_epoch] * settings.epoch_count
    else:
        epoch_lengths = split_into_epochs(settings.steps)
    return DomainBatchSampler(row_counts, labels, rows_per_domain, epoch_lengths, settings.seed)


def create_batches(
    model: PatchClassifier,
    domains: Sequence[Domain],
    encoder: EmbeddingSource,
    settings: Settings,
    output: OutputDirectory | None = None,
) -> Batches:
    """The batches on which to train `model`. With `output`, the run is saved there and resumes."""
    sampler = create_sampler([len(d.rows) for d in domains], [d.y for d in domains], settings)
    scaler = torch.GradScaler(encoder.device.type, enabled=encoder.dtype == torch.float16)
    if isinstance(model.f, ProjectionHead):
        load_inputs = partial(load_embeddings, domains, model.f)
    else:
        assert isinstance(encoder, CachedEncoder)
        load_inputs = partial(load_tokens, domains, encoder)
    return Batches(model, sampler, load_inputs, scaler, Checkpointer(output) if output else None)


def gather_embeddings(domains: Sequence[Domain], indices: list[Tensor]) -> Iterator[Tensor]:
    """Each step's frozen embeddings, for all domains."""
    for step_indices in zip(*indices):
        yield torch.cat([domain.z[rows] for domain, rows in zip(domains, step_indices)])


def load_embeddings(
    domains: Sequence[Domain], head: ProjectionHead, indices: list[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    for z in gather_embeddings(domains, indices):
        yield z, z / head.scale


def load_tokens(
    domains: Sequence[Domain], encoder: CachedEncoder, indices: list[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    batches = []
    for step_indices in zip(*(domain_indices.tolist() for domain_indices in indices)):
        batches.append([d.rows[i] for d, rows in zip(domains, step_indices) for i in rows])
    return zip(encoder.iterate_tokens(batches), gather_embeddings(domains, indices))
