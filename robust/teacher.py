"""The teacher: what the classifier is trained to output on the target. It is fixed before training.

    teacher = build_teacher(probe, [z_s], [y_s], z_t)
    if teacher.is_reliable:  # otherwise keep the frozen probe; teacher.decision says why
        train_on(z_t, teacher.logits.softmax(1))

It combines the frozen probe, the pseudo-labels, and any labels that the target has. As in the
probe, classes weigh the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .pseudo_labels import PseudoLabels, estimate_pseudo_labels
from .target_labels import correct_logits

# The probe and the pseudo-labels use the same embeddings, so adding their evidence at full weight
# would be overconfident.
PROBE_LOGIT_WEIGHT = 0.4
LIKELIHOOD_WEIGHT = 0.8


class Teacher(NamedTuple):
    logits: Tensor  # (n_t, C); the probe's own unless `is_reliable`
    is_reliable: bool
    uses_labels: bool  # whether labels of the target corrected `logits`
    decision: str  # one sentence: whether to adapt, and why
    pseudo_labels: PseudoLabels  # made without the target's labels


@torch.no_grad()
def build_teacher(
    probe: nn.Linear,
    z_s: Sequence[Tensor],
    y_s: Sequence[Tensor],
    z_t: Tensor,
    y_t: Tensor | None = None,
    target_groups: Tensor | None = None,
    source_groups: Sequence[Tensor | None] | None = None,
) -> Teacher:
    """`probe` is `fit_probe` of z_s and y_s. y_t (n_t,) has -1 for each unlabelled row.

    `estimate_pseudo_labels` explains the other parameters. All rows of a group need one y_t.
    """
    labels = estimate_pseudo_labels(z_s, y_s, z_t, target_groups, source_groups, probe.out_features)
    is_reliable = labels.is_reliable
    reason = labels.reason
    logits = compute_teacher_logits(probe, z_t, labels) if is_reliable else probe(z_t)

    has_labels = y_t is not None and bool((y_t >= 0).any())
    if y_t is not None and has_labels:
        if len(y_t[y_t >= 0].unique()) > 1:
            is_reliable = True
            reason = "the target's labels tell a shift from a change of prevalence"
        if is_reliable:
            logits = correct_logits(logits, labels.proportions, z_s, y_s, z_t, y_t, target_groups)
        else:
            reason = f"the target's labels show one class, and {reason}"

    action = "Adapted the model" if is_reliable else "Kept the frozen probe and trained nothing"
    return Teacher(logits, is_reliable, is_reliable and has_labels, f"{action}: {reason}.", labels)


def compute_teacher_logits(probe: nn.Module, z_t: Tensor, labels: PseudoLabels) -> Tensor:
    """The teacher's logits (n_t, C) without target labels.

    The probe's logits keep its ranking of rows to which smoothing gave the same pseudo-label.
    """
    probe_logits = probe(z_t - labels.excess_shift)
    return PROBE_LOGIT_WEIGHT * probe_logits + LIKELIHOOD_WEIGHT * labels.log_likelihood
