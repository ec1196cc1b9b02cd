"""Domain adaptation (Eq. 1): labelled patches from the sources, unlabelled ones from the target.

    python train_da.py --source h1 --target h2     # directories h1/ and h2/, else a simulated demo
    python train_da.py --data DATA --source A [B ...] --target T --model uni --out RUN
    python train_da.py --data bags.csv --source A --target T --out RUN     # feature files
    python train_da.py ... --target-labels labels.csv                      # with a few labels

This file shows --recipe paper: the paper's equations and hyperparameters. docs/audit.md lists the
choices that the paper leaves open. The default recipe is not in the paper, and is in robust/.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmmd import lmmd
from runtime.arguments import parse_train_da_args
from runtime.command import run_command
from runtime.config import DA_DEFAULTS, Settings
from training import robust_recipe
from training.batches import Batches, create_batches
from training.model import build_model, fit_source_probe, get_trainable_parameters, wrap_probe
from training.patch_run import build_domains, finish_patch_run, open_patch_run
from training.schedule import compute_lambda


def da_loss(
    g: nn.Module, z_s: Sequence[Tensor], y_s: Sequence[Tensor], z_t: Tensor, p_t: Tensor, lam: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Eq. 1, averaged over the K sources, and its two terms.

    z_s and y_s hold each source's embeddings (n, d) and labels (n,). z_t and p_t are the target's
    embeddings (n, d) and class probabilities (n, C).
    """
    L_ce = torch.stack([F.cross_entropy(g(z), y) for z, y in zip(z_s, y_s)]).mean()
    L_lmmd = torch.stack([lmmd(z, y, z_t, p_t) for z, y in zip(z_s, y_s)]).mean()
    return L_ce + lam * L_lmmd, L_ce, L_lmmd


def adapt_encoder(f: nn.Module, g: nn.Linear, batches: Batches, settings: Settings) -> None:
    """Train the encoder f, through its LoRA layers, and the linear classifier g on Eq. 1.

    Each batch holds the sources' patches, followed by the target's.
    """
    groups = [
        {"params": g.parameters(), "lr": settings.lr},
        {"params": get_trainable_parameters(f), "lr": settings.lr_adapter},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    scaler = batches.scaler  # scales the loss in fp16, and does nothing otherwise

    for batch in batches.iterate_batches(optimizer, scheduler):  # also saves and resumes
        z = f(batch.x)
        *z_s, z_t = z.chunk(len(batch.rows))  # equal numbers from each hospital, (n, d) each
        p_t = g(z_t).softmax(1).detach()  # pseudo-labels, (n, C)
        lam = compute_lambda(batch.step, settings)
        loss, L_ce, L_lmmd = da_loss(g, z_s, batch.y, z_t, p_t, lam)

        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()

        batches.logger.log_metrics(loss=loss, ce=L_ce, lmmd=L_lmmd, lam=lam)
        batches.logger.log_scale(z, batch.initial_z)
        batches.logger.log_target_proportions(p_t)


def main() -> None:
    args = parse_train_da_args(__doc__)
    with open_patch_run(args, "da", DA_DEFAULTS) as run:  # validates the input, loads the encoder
        if run.is_finished:
            return
        dataset, encoder, settings = run.dataset, run.encoder, run.settings
        # The target's labels are dropped here. Only finish_patch_run reads them, for the scores.
        *sources, target = build_domains(run, labelled=dataset.sources, unlabelled=dataset.targets)
        probe = fit_source_probe(sources, len(dataset.classes))  # the frozen baseline

        teacher = None
        if settings.adapter == "none":
            model = wrap_probe(probe)
        elif settings.recipe == "paper":
            model = build_model(encoder, sources, len(dataset.classes), settings)
            batches = create_batches(model, [*sources, target], encoder, settings, run.output)
            adapt_encoder(model.f, model.g, batches, settings)
        else:
            model, _, teacher = robust_recipe.adapt_model(
                encoder, sources, target, probe, settings, run.output, run.target_labels
            )
        finish_patch_run(run, model, probe, sources, target, teacher)


if __name__ == "__main__":
    run_command(main)
