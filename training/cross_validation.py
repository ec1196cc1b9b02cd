"""The frozen probe's predictions for source cases that it was not fitted on."""

from collections.abc import Sequence

import torch
from torch import Tensor

import data
from robust.probe import fit_probe
from robust.pseudo_labels import average_groups
from training.domains import Domain
from training.model import compute_probabilities

FOLD_COUNT = 5


def cross_validate_probe(sources: Sequence[Domain], class_count: int) -> list[Tensor] | None:
    """Each source's out-of-fold probabilities: (n, C) for patches, (files, C) for feature files.

    A fold holds whole patients, else slides. None if some fold holds every case of a class.
    """
    labels = [source.get_labels() for source in sources]
    folds = assign_folds(sources)
    logits = [source.z.new_zeros(len(source.z), class_count) for source in sources]
    for fold in torch.cat(folds).unique():
        is_training = [source_folds != fold for source_folds in folds]
        y = [y_k[mask] for y_k, mask in zip(labels, is_training) if mask.any()]
        if not y or len(torch.cat(y).unique()) < class_count:
            return None
        z = [source.z[mask] for source, mask in zip(sources, is_training) if mask.any()]
        probe = fit_probe(z, y, class_count)
        for source, mask, source_logits in zip(sources, is_training, logits):
            source_logits[~mask] = probe(source.z[~mask])
    file_logits = [average_groups(x, source.groups)[0] for x, source in zip(logits, sources)]
    return [compute_probabilities(x) for x in file_logits]


def assign_folds(sources: Sequence[Domain]) -> list[Tensor]:
    """Each row's fold. Groups are assigned in rotation, class by class, so the folds are alike."""
    groups = data.factorize_names(row.group for source in sources for row in source.rows)
    y = torch.cat([source.get_labels() for source in sources])
    group_y = y.new_zeros(int(groups.max()) + 1).scatter_reduce(0, groups, y, "amax")
    ranks = group_y.argsort(stable=True).argsort()
    return list((ranks % FOLD_COUNT)[groups].split([len(source.rows) for source in sources]))
