"""Every training setting and its default. Each is also a flag, and a key of config.json.

A help text says "(paper)" if the default is the paper's, and "(not in the paper)" if we chose it.
"""

import argparse
import json
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

Value = TypeVar("Value")

PAPER_EPOCHS = 50


def define_flag(default: Value, description: str, **options: object) -> Value:
    """A field of Settings. `options` are `minimum`, and keywords of argparse's `add_argument`."""
    return field(default=default, metadata={"help": description, **options})


@dataclass(frozen=True)
class Settings:
    # The encoder
    model: str = define_flag("uni", "the encoder: a preset, a hub id, or a local path (paper)")
    weights: str | None = define_flag(None, "a local weights file for --model; default: download")
    spec: dict | None = define_flag(
        None, 'what the checkpoint does not state, as {"heads": 16}; default: none', type=json.loads
    )
    img_size: int | None = define_flag(
        None, "the input's side in pixels; default: the encoder's own", type=int, minimum=1
    )

    # Training
    adapter: str = define_flag(
        "lora",
        "what is trained: LoRA (paper), a projection head, or only the frozen probe",
        choices=("lora", "head", "none"),
    )
    rank: int = define_flag(32, "LoRA's rank (paper)", minimum=1)
    recipe: str = define_flag(
        "robust",
        "robust (not in the paper), or the paper's equations and hyperparameters",
        choices=("robust", "paper"),
    )
    lam: float = define_flag(
        1.5, "lambda, the weight of LMMD (paper); 0 is the source-only control", minimum=0
    )
    lam_schedule: str = define_flag(
        "ramp",
        "for --recipe paper: DeepDA's ramp on lambda (not in the paper), or Eq. 1 read literally",
        choices=("ramp", "constant"),
    )
    epochs: int | None = define_flag(
        None,
        f"passes over the largest hospital; default: {PAPER_EPOCHS} (paper), or for robust --steps",
        type=int,
        minimum=1,
    )
    steps: int = define_flag(100, "the length of the robust recipe (not in the paper)", minimum=1)
    batch_size: int = define_flag(
        64, "patches per step (paper), as a total over the hospitals (not in the paper)", minimum=1
    )
    lr: float = define_flag(
        1e-3,
        "initial learning rate of the classifier (paper), and of the head (not in the paper)",
        minimum=0,
    )
    lr_lora: float = define_flag(1e-4, "initial learning rate of LoRA (paper)", minimum=0)
    weight_decay: float = define_flag(0.01, "AdamW's weight decay (not in the paper)", minimum=0)
    seed: int = define_flag(0, "seed of the initial weights and the batches", minimum=0)

    # Hardware
    device: str = define_flag("auto", "cpu, mps, cuda or cuda:N; auto takes the fastest present")
    precision: str = define_flag(
        "auto",
        "the encoder's precision; auto is an existing run's, else the fastest",
        choices=("auto", "fp32", "bf16", "fp16"),
    )
    cache_gb: float | None = define_flag(
        None,
        "memory for frozen tokens; default: 1/4 of the GPU's, or of RAM up to 4",
        type=float,
        minimum=0,
    )
    activation_gb: float | None = define_flag(
        None,
        "activations beyond this are recomputed; default: 1/3 of the GPU's, or of RAM up to 8",
        type=float,
        minimum=0,
    )
    compile: bool = define_flag(False, "train the adapted blocks through torch.compile")

    @property
    def lr_adapter(self) -> float:
        """The initial learning rate of f. The projection head has the classifier's."""
        return self.lr_lora if self.adapter == "lora" else self.lr

    @property
    def epoch_count(self) -> int | None:
        """The number of epochs, or None if `steps` sets the length."""
        return self.epochs or (PAPER_EPOCHS if self.recipe == "paper" else None)

    def apply_args(self, args: argparse.Namespace) -> "Settings":
        """A copy, with the values of the flags that were given."""
        return self.apply_values(vars(args))

    def apply_values(self, values: dict[str, Any]) -> "Settings":
        """A copy, with those of `values` that are settings."""
        return replace(self, **{name: values[name] for name in SETTING_NAMES if name in values})


SETTING_NAMES = tuple(setting.name for setting in fields(Settings))
ENCODER_SETTINGS = ("model", "weights", "spec", "img_size")
HARDWARE_SETTINGS = ("device", "precision")

# Each command's defaults
DA_DEFAULTS = Settings()
DG_DEFAULTS = Settings(batch_size=96)  # paper
# Not in the paper: robust adaptation with LoRA takes fewer and larger steps, since each is costly.
ROBUST_LORA_STEPS = 40
ROBUST_LORA_LR = 3e-4
ROBUST_DG_LAM = 0.15  # not in the paper: without a target, 1.5 costs accuracy
ABMIL_DEFAULTS = Settings(epochs=30, lr=1e-4)  # paper
STUDY_DEFAULTS = Settings(recipe="paper")


def get_robust_dg_lam(args: argparse.Namespace) -> float:
    """--lam if it was given."""
    return getattr(args, "lam", ROBUST_DG_LAM)


def apply_robust_da_defaults(settings: Settings, args: argparse.Namespace) -> Settings:
    """`settings` for robust adaptation. Flags that were given stay as they are."""
    if settings.adapter != "lora" or settings.epochs:
        return settings
    steps = getattr(args, "steps", ROBUST_LORA_STEPS)
    return replace(settings, steps=steps, lr_lora=getattr(args, "lr_lora", ROBUST_LORA_LR))
