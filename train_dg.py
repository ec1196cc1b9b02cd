"""Domain generalisation (Eq. 2): labelled patches from two or more hospitals, none from the target.

    python train_dg.py --source h1 h2 h3 h4 --target h5 h6     # directories, else a simulated demo
    python train_dg.py --data DATA --source A B [C ...] [--target T ...] --model uni --out RUN

This file shows --recipe paper: the paper's equations and hyperparameters. docs/audit.md lists the
choices that the paper leaves open. The default recipe is not in the paper, and is in robust/.
"""

from collections.abc import Sequence
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmmd import lmmd
from runtime.arguments import parse_train_dg_args
from runtime.command import run_command
from runtime.config import DG_DEFAULTS, Settings
from training import robust_recipe
from training.batches import Batches, create_batches
from training.model import build_model, fit_source_probe, get_trainable_parameters, wrap_probe
from training.patch_run import build_domains, finish_patch_run, open_patch_run
from training.schedule import compute_lambda


def dg_loss(
    g: nn.Module, z: Sequence[Tensor], y: Sequence[Tensor], lam: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 2, and its two terms: cross-entropy averaged over the K sources, LMMD over their pairs.

    z and y hold each source's embeddings (n, d) and labels (n,).
    """
    pairs = combinations(range(len(z)), 2)
    L_ce = torch.stack([F.cross_entropy(g(z_k), y_k) for z_k, y_k in zip(z, y)]).mean()
    L_lmmd = torch.stack([lmmd(z[a], y[a], z[b], y[b]) for a, b in pairs]).mean()
    return L_ce + lam * L_lmmd, L_ce, L_lmmd


def generalise_encoder(f: nn.Module, g: nn.Linear, batches: Batches, settings: Settings) -> None:
    """Train the encoder f, through its LoRA layers, and the linear classifier g on Eq. 2."""
    groups = [
        {"params": g.parameters(), "lr": settings.lr},
        {"params": get_trainable_parameters(f), "lr": settings.lr_adapter},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    scaler = batches.scaler  # scales the loss in fp16, and does nothing otherwise

    for batch in batches.iterate_batches(optimizer, scheduler):  # also saves and resumes
        z = f(batch.x)
        z_s = z.chunk(len(batch.rows))  # equal numbers from each hospital, (n, d) each
        lam = compute_lambda(batch.step, settings)
        loss, L_ce, L_lmmd = dg_loss(g, z_s, batch.y, lam)

        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()

        batches.logger.log_metrics(loss=loss, ce=L_ce, lmmd=L_lmmd, lam=lam)
        batches.logger.log_scale(z, batch.initial_z)


def main() -> None:
    args = parse_train_dg_args(__doc__)
    with open_patch_run(args, "dg", DG_DEFAULTS) as run:  # validates the input, loads the encoder
        if run.is_finished:
            return
        dataset, encoder, settings = run.dataset, run.encoder, run.settings
        # The targets are dropped here. Only finish_patch_run reads them, for the scores.
        sources = build_domains(run, labelled=dataset.sources)
        probe = fit_source_probe(sources, len(dataset.classes))  # the frozen baseline

        if settings.adapter == "none":
            model = wrap_probe(probe)
        elif settings.recipe == "paper":
            model = build_model(encoder, sources, len(dataset.classes), settings)
            batches = create_batches(model, sources, encoder, settings, run.output)
            generalise_encoder(model.f, model.g, batches, settings)
        else:
            model, _ = robust_recipe.generalise_model(encoder, sources, probe, settings, run.output)
        finish_patch_run(run, model, probe, sources)


if __name__ == "__main__":
    run_command(main)
