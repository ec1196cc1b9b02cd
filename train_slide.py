"""Slide-level classification (Section 3.0.3): embed each slide's patches, and train ABMIL on them.

    python train_slide.py --source h1 --target h2                                  # simulated demo
    python train_slide.py --data slides.csv --source A --target T --run RUN        # adapted, frozen
    python train_slide.py --data slides.csv --source A --target T --model uni      # frozen alone
    torchrun --nproc-per-node 4 -- train_slide.py ...                              # several GPUs

slides.csv has the columns path, hospital and label, and optionally mpp and patient. Its paths are
slides, or else feature files.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from abmil import ABMIL
from runtime import distributed
from runtime.arguments import parse_train_slide_args
from runtime.command import run_command
from runtime.config import Settings
from runtime.device import select_device
from slides import slide_run
from slides.bags import BagLoader, cache_bags, compute_standardisation, create_bag_batches
from training.checkpoint import Checkpointer


def train_abmil(
    load_bag: BagLoader,
    files: Sequence[str],
    y: Tensor,
    class_count: int,
    settings: Settings,
    checkpointer: Checkpointer | None = None,
) -> ABMIL:
    """Train ABMIL on the slides in `files`, whose labels are y (n,).

    The epochs and the cosine schedule are the paper's. Not in the paper: Adam, one slide per step,
    balanced classes, and standardised features.
    """
    device = select_device(settings)
    load_bag = cache_bags(load_bag, device)
    mean, scale = compute_standardisation(load_bag, files)
    torch.manual_seed(settings.seed)
    model = ABMIL(len(mean), class_count).to(device)
    model.f.mean = mean
    model.f.scale = scale

    batches = create_bag_batches(model, load_bag, files, y, settings, checkpointer)
    # AdamW without weight decay is Adam. Checkpoints store its state in this order.
    groups = [{"params": model.g.parameters()}, {"params": model.f.parameters()}]
    optimizer = torch.optim.AdamW(groups, settings.lr, weight_decay=0, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))

    for batch in batches.iterate_batches(optimizer, scheduler):  # also saves and resumes
        logits, _ = model(batch.x)  # (N, d) -> (C,)
        loss = F.cross_entropy(logits[None], batch.y[0])

        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

        batches.logger.log_metrics(loss=loss, ce=loss)
    return model


def main() -> None:
    args = parse_train_slide_args(__doc__)
    with slide_run.open_slide_run(args) as run:  # validates the input, loads the encoder
        if run.is_finished:
            return
        loaders, cache = slide_run.embed_slides(run)  # frozen, and with --run also adapted
        if distributed.get_rank() > 0:
            return  # other processes only help with embedding

        # Only the sources' slides train. finish_slide_run reads the targets' labels, to score.
        classes, settings = run.dataset.classes, run.settings
        samples = slide_run.list_source_samples(run.dataset, run.slides)
        files = [sample.file for sample in samples]
        y = data.encode_labels(samples, classes)
        print(f"ABMIL on {len(files)} slides, {settings.epochs} epochs, on {run.encoder.device}")

        models = {}
        for name, load_bag in loaders.items():
            checkpointer = slide_run.create_checkpointer(run, name)
            models[name] = train_abmil(load_bag, files, y, len(classes), settings, checkpointer)
        slide_run.finish_slide_run(run, models, loaders, cache)


if __name__ == "__main__":
    run_command(main)
