"""What the default recipe does around its loops: where g starts and ends, and the optimiser.

f is any module that starts as the frozen encoder, such as one with LoRA, or a ProjectionHead.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .head import ProjectionHead, remove_standardisation
from .loops import BatchSource, adapt_encoder, generalise_encoder
from .target_labels import fit_to_teacher
from .teacher import PROBE_LOGIT_WEIGHT, Teacher

# An Adam step changes the head's output in proportion to its width d. So its learning rate is
# lr_adapter times one of these over d, which keeps it near the frozen embedding at any width.
DA_HEAD_LR_WIDTH = 64
DG_HEAD_LR_WIDTH = 4  # without a target, the head soon overfits the sources
DG_PROBE_WEIGHT = 0.9  # so does g, which therefore ends this far towards the probe


class Hyperparameters(NamedTuple):
    lam: float
    lr: float  # of g
    lr_adapter: float  # of f
    weight_decay: float


def adapt_classifier(
    f: nn.Module,
    g: nn.Linear,
    probe: nn.Linear,
    teacher: Teacher,
    batches: BatchSource,
    hyperparameters: Hyperparameters,
    embed_target: Callable[[], Tensor],
) -> None:
    """Train f and g in place. If the teacher is not reliable, g(f(x)) is the probe, untrained.

    `embed_target` returns f of all the target's rows. It is called only if they have labels.
    """
    if not teacher.is_reliable:
        remove_standardisation(f, g)
        load_probe(g, probe, f, logit_scale=1.0)
        return
    load_probe(g, probe, f, PROBE_LOGIT_WEIGHT)
    optimizer = create_optimizer(f, g, hyperparameters, DA_HEAD_LR_WIDTH)
    adapt_encoder(f, g, batches, optimizer, teacher.logits, hyperparameters.lam)
    if teacher.uses_labels:
        with torch.no_grad():
            fit_to_teacher(g, embed_target(), teacher.logits)
    remove_standardisation(f, g)


def generalise_classifier(
    f: nn.Module,
    g: nn.Linear,
    probe: nn.Linear,
    batches: BatchSource,
    hyperparameters: Hyperparameters,
) -> None:
    """Train f and g in place, on the sources alone."""
    load_probe(g, probe, f, PROBE_LOGIT_WEIGHT)
    optimizer = create_optimizer(f, g, hyperparameters, DG_HEAD_LR_WIDTH)
    generalise_encoder(f, g, batches, optimizer, hyperparameters.lam)
    trained_parameters = [parameter.data.clone() for parameter in g.parameters()]
    load_probe(g, probe, f, logit_scale=1.0)
    for parameter, trained in zip(g.parameters(), trained_parameters):
        parameter.data = trained.lerp(parameter.data, DG_PROBE_WEIGHT)
    remove_standardisation(f, g)


def load_probe(g: nn.Linear, probe: nn.Linear, f: nn.Module, logit_scale: float) -> None:
    """Set g so that g(f(x)), with f untrained, is `logit_scale` times the probe's logits."""
    W = probe.weight.data
    b = probe.bias.data
    if isinstance(f, ProjectionHead):  # g reads standardised embeddings
        b = b + W @ f.mean
        W = W * f.scale
    g.load_state_dict({"weight": logit_scale * W, "bias": logit_scale * b})


def create_optimizer(
    f: nn.Module, g: nn.Linear, hyperparameters: Hyperparameters, head_lr_width: int
) -> torch.optim.Optimizer:
    _, lr, lr_adapter, weight_decay = hyperparameters
    if isinstance(f, ProjectionHead):
        lr_adapter *= head_lr_width / g.in_features
    groups = [
        {"params": list(g.parameters()), "lr": lr},
        {"params": [p for p in f.parameters() if p.requires_grad], "lr": lr_adapter},
    ]
    return torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)
