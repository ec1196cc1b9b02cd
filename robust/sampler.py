"""Which rows of each domain each training step uses. Both recipes share it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

EPOCHS_PER_RUN = 10  # for a length in steps: the run is logged and saved in this many parts
SEED_STRIDE = 1_000_003  # keeps the epochs of different seeds apart


@dataclass(frozen=True)
class DomainBatchSampler:
    """Each step has equal numbers of rows from each domain (paper).

    Not in the paper: within a labelled domain, the classes are balanced.
    """

    row_counts: Sequence[int]  # of each domain
    labels: Sequence[Tensor | None]  # of each domain; None for a target
    rows_per_domain: int  # in one step
    epoch_lengths: Sequence[int]  # in steps
    seed: int
    # By default it seeds torch's global generator, so that a resumed run repeats its dropout too.
    seed_generator: Callable[[int], torch.Generator] = torch.manual_seed

    @property
    def step_count(self) -> int:
        return sum(self.epoch_lengths)

    def sample_epoch(self, epoch: int) -> list[Tensor]:
        """Each domain's row indices, (steps, rows_per_domain). No epoch depends on earlier ones."""
        generator = self.seed_generator(self.seed * SEED_STRIDE + epoch + 1)
        count = self.epoch_lengths[epoch] * self.rows_per_domain
        return [
            sample_indices(row_count, y, count, generator).view(-1, self.rows_per_domain)
            for row_count, y in zip(self.row_counts, self.labels)
        ]

    def list_sampled_indices(self) -> list[list[int]]:
        """For each domain, the sorted indices that any step will use."""
        epochs = [self.sample_epoch(epoch) for epoch in range(len(self.epoch_lengths))]
        return [torch.cat(indices).unique().tolist() for indices in zip(*epochs)]


def split_into_epochs(step_count: int) -> list[int]:
    """The lengths of up to EPOCHS_PER_RUN nearly equal parts."""
    parts = torch.arange(step_count).tensor_split(min(EPOCHS_PER_RUN, step_count))
    return [len(part) for part in parts]


def sample_indices(
    row_count: int, y: Tensor | None, count: int, generator: torch.Generator | None = None
) -> Tensor:
    """`count` random indices below `row_count`.

    Given labels y (row_count,), the classes alternate, so they are balanced. No row is repeated
    before all rows of its class have been used.
    """
    if y is None:
        pass_count = math.ceil(count / row_count)
        permutations = [torch.randperm(row_count, generator=generator) for _ in range(pass_count)]
        return torch.cat(permutations)[:count]
    classes = y.unique()
    shuffled_classes = classes[torch.randperm(len(classes), generator=generator)]
    count_per_class = math.ceil(count / len(classes))
    columns = []
    for c in shuffled_classes:
        rows = (y == c).nonzero()[:, 0]
        columns.append(rows[sample_indices(len(rows), None, count_per_class, generator)])
    return torch.stack(columns, 1).flatten()[:count]
