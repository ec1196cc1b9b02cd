"""Time training steps against timm + peft + the published loss, with random weights.

    python -m bench.step --model dino-s --precision bf16 --compile
    python -m bench.step --model uni --precision fp32 --steps 1 --rounds 1

Both use the same layers, batch size and precision. The baseline's images are decoded and normalised
beforehand, because the product's tokens are cached. The product's time includes building the model
and the optimiser.
"""

import argparse
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast
from unittest import mock

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

import vit
from bench.baselines import add_peft_lora, build_random_encoder, published_lmmd
from bench.synthetic import write_patches
from bench.timing import format_speedup, print_header, print_row, time_alternately
from data import Sample
from encoders.cached_encoder import CachedEncoder
from encoders.embedding_source import load_embedding_source
from runtime.config import Settings
from train_da import adapt_encoder
from training.batches import create_batches
from training.domains import Domain, build_domain
from training.model import build_model, get_trainable_parameters

ROWS_PER_DOMAIN = 32  # in one step
CLASS_COUNT = 2
TINY_ARCHITECTURE = {"depth": 2}  # for `bench.gpu --tiny`, which only tests the benchmarks
BASELINE_NAMES = ("eager", "compiled")


def create_baseline_trainer(
    f: nn.Module, d: int, x: Tensor, y: Tensor, dtype: torch.dtype, epoch_count: int = 1
) -> Callable[[], None]:
    """Return a function that trains f and a linear classifier on Eq. 1, with the published loss.

    Args:
        f: The encoder, with peft's LoRA.
        d: The width of its embeddings.
        x: Normalised images (2 n, 3, size, size): the source's, and then the target's.
        y: The source's labels (n,).
        dtype: The precision of the encoder.
        epoch_count: The number of epochs in each call.
    """
    n = len(y)
    g = nn.Linear(d, CLASS_COUNT).to(x.device)
    groups: list[dict[str, object]] = [
        {"params": g.parameters(), "lr": 1e-3},
        {"params": get_trainable_parameters(f), "lr": 1e-4},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def train_baseline() -> None:
        for _ in range(epoch_count):
            source_batches = torch.randperm(n).to(x.device).split(ROWS_PER_DOMAIN)
            target_batches = torch.randperm(n).to(x.device).split(ROWS_PER_DOMAIN)
            for source_rows, target_rows in zip(source_batches, target_batches):
                images = x[torch.cat([source_rows, n + target_rows])]
                with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
                    z_s, z_t = f(images).float().chunk(2)
                y_s = y[source_rows]
                L_ce = F.cross_entropy(g(z_s), y_s)
                L_lmmd = published_lmmd(z_s, y_s, z_t, g(z_t).softmax(1))
                (L_ce + 1.5 * L_lmmd).backward()
                optimizer.step()
                optimizer.zero_grad()

    return train_baseline


def train_product(
    encoder: CachedEncoder, source: Domain, target: Domain, settings: Settings
) -> None:
    """Build a model, and train it with the loop of train_da.py."""
    model = build_model(encoder, [source], CLASS_COUNT, settings)
    batches = create_batches(model, [source, target], encoder, settings)
    adapt_encoder(model.f, model.g, batches, settings)


def build_domains(encoder: CachedEncoder, row_count: int, directory: Path) -> tuple[Domain, Domain]:
    """Write a source and a target of `row_count` patches each to `directory`, and embed them."""
    paths = write_patches(directory, ("A", "B"), row_count, encoder.model.spec.size)
    samples = []
    for path in paths:
        hospital, label = path.parts[-3:-1]
        samples.append(Sample(str(path), str(path), hospital, label))
    classes = sorted({sample.label for sample in samples})
    source = build_domain(encoder, samples[:row_count], classes)
    target = build_domain(encoder, samples[row_count:], classes=None)
    return source, target


def compare_steps(
    preset: str, settings: Settings, steps_per_epoch: int, rounds: int, directory: Path
) -> None:
    """Print the rows of one encoder. With `settings.img_size`, it has TINY_ARCHITECTURE."""
    weights_file = directory / "weights.bin"
    architecture = TINY_ARCHITECTURE if settings.img_size else {}
    baseline = build_random_encoder(preset, weights_file, **architecture)
    trunk = cast(VisionTransformer, getattr(baseline, "trunk", baseline))
    if settings.img_size:
        trunk.set_input_size((settings.img_size, settings.img_size))

    epoch_count = settings.epochs or 1
    settings = replace(
        settings, model=preset, weights=str(weights_file), recipe="paper", epochs=epoch_count
    )
    encoder = load_embedding_source(None, settings)
    assert isinstance(encoder, CachedEncoder)
    source, target = build_domains(encoder, ROWS_PER_DOMAIN * steps_per_epoch, directory)
    train_eager = partial(train_product, encoder, source, target, replace(settings, compile=False))
    train_compiled = partial(train_product, encoder, source, target, settings)

    f = add_peft_lora(baseline, encoder.model.spec.depth).to(encoder.device)
    pixels = encoder.images.load_pixels([row.file for row in [*source.rows, *target.rows]])
    x = encoder.model.normalise(pixels.to(encoder.device))
    y = source.get_labels().to(encoder.device)
    # This also creates the first optimiser, whose imports must not be timed.
    train_baseline = create_baseline_trainer(f, encoder.d, x, y, encoder.dtype, epoch_count)

    def train_without_onednn() -> None:
        with mock.patch("vit.AVX512", False):
            train_eager()

    functions: dict[str, Callable[[], object]] = {"ours": train_eager, "eager": train_baseline}
    if encoder.device.type == "cpu" and encoder.dtype == torch.float32 and vit.AVX512:
        functions["ours without oneDNN"] = train_without_onednn
    times = time_alternately(functions, rounds, warm_up=rounds > 1)
    if settings.compile:
        for block in trunk.blocks:
            block.compile()
        functions = {"ours, `--compile`": train_compiled, "compiled": train_baseline}
        times |= time_alternately(functions, rounds)
    print_times(preset, str(encoder), times, steps_per_epoch * epoch_count)


def print_times(preset: str, description: str, times: Mapping[str, float], step_count: int) -> None:
    """Print a row for each variant of the product in `times`, which are for `step_count` steps."""
    for name, seconds in times.items():
        if name not in BASELINE_NAMES:
            speedups = [format_speedup(times, baseline, name) for baseline in BASELINE_NAMES]
            print_row(preset, description, name, round(1000 * seconds / step_count, 1), *speedups)


def print_step_table(
    presets: Sequence[str], settings: Settings, steps_per_epoch: int, rounds: int
) -> None:
    """Time each encoder in `presets`, and print the table."""
    print_header(
        "Encoder", "Input", "Ours", "ms a step", "Against timm + peft", "Against it compiled"
    )
    for preset in presets:
        with tempfile.TemporaryDirectory() as directory:
            compare_steps(preset, settings, steps_per_epoch, rounds, Path(directory))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    presets = ("dino-s", "uni", "conch-v1.5")
    parser.add_argument("--model", nargs="+", choices=presets, default=["dino-s"])
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--compile", action="store_true", help="also compile both, block by block")
    parser.add_argument("--steps", type=int, default=2, help="steps of 32 + 32 patches in an epoch")
    parser.add_argument("--epochs", type=int, default=1, help="epochs in a round")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds; 1 has no warm-up")
    args = parser.parse_args()
    settings = Settings(precision=args.precision, compile=args.compile, epochs=args.epochs)
    print_step_table(args.model, settings, args.steps, args.rounds)


if __name__ == "__main__":
    main()
