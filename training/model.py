"""The model that is trained: the paper's f, as far as it is adaptable, and its classifier g."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import lora
import vit
from data import InputError
from encoders.cached_encoder import CachedEncoder, require_finite_output
from encoders.embedding_source import EmbeddingSource
from encoders.trainable_blocks import TrainableBlocks
from robust.head import ProjectionHead
from robust.probe import fit_probe
from runtime.config import Settings
from storage.files import read_tensors
from training.domains import Domain


class PatchClassifier(nn.Module):
    """Logits g(f(x)). With LoRA, x is the frozen first half's tokens; else it is embeddings."""

    def __init__(self, f: nn.Module, g: nn.Linear) -> None:
        super().__init__()
        self.f = f
        self.g = g

    def forward(self, x: Tensor) -> Tensor:
        return self.g(self.f(x))


def build_adapter(encoder: EmbeddingSource, settings: Settings) -> nn.Module:
    """The untrained f for --adapter."""
    if settings.adapter == "none":
        return nn.Identity()
    if settings.adapter == "head":
        return ProjectionHead(encoder.d, vit.Linear)
    # Paper: LoRA on the last half of the blocks. The first half is frozen, so a patch passes
    # through it once, and f starts from its tokens.
    assert isinstance(encoder, CachedEncoder)
    f = encoder.second_half.copy_modules()
    lora.inject(f.blocks, settings.rank, vit.linear)
    return f


def build_model(
    encoder: EmbeddingSource, sources: Sequence[Domain], class_count: int, settings: Settings
) -> PatchClassifier:
    """The untrained model, on the device of `encoder`. It seeds torch with --seed."""
    torch.manual_seed(settings.seed)
    f = build_adapter(encoder, settings)
    if isinstance(f, ProjectionHead):
        f.fit_standardisation(torch.cat([source.z for source in sources]))
    if isinstance(f, TrainableBlocks) and settings.compile:
        f.compile_blocks()
    g = nn.Linear(encoder.d, class_count)  # paper: one linear layer, trained from scratch
    # Not in the paper: g starts at zero, since random weights give confident, random pseudo-labels.
    nn.init.zeros_(g.weight)
    nn.init.zeros_(g.bias)
    return PatchClassifier(f, g).to(encoder.device)


def load_model(path: Path, encoder: EmbeddingSource, settings: Settings) -> PatchClassifier:
    """A saved model, in evaluation mode. Raises InputError if the file does not fit `settings`."""
    state = read_tensors(path)
    class_count = len(state["g.bias"]) if "g.bias" in state else 1  # else rejected below
    model = PatchClassifier(build_adapter(encoder, settings), nn.Linear(encoder.d, class_count))
    load_trainable_state_dict(model, state)
    return model.to(encoder.device).eval()


def fit_source_probe(sources: Sequence[Domain], class_count: int) -> nn.Linear:
    """The frozen probe: a linear classifier on the sources' frozen embeddings."""
    return fit_probe([s.z for s in sources], [s.get_labels() for s in sources], class_count)


def wrap_probe(probe: nn.Linear) -> PatchClassifier:
    """The probe as a model, for --adapter none. Its weights are marked as those to save."""
    return PatchClassifier(nn.Identity(), probe.requires_grad_())


def get_trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def get_trainable_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The state without the frozen base weights, on the CPU."""
    frozen_names = {name for name, p in model.named_parameters() if not p.requires_grad}
    state = model.state_dict()
    return {name: t.cpu().contiguous() for name, t in state.items() if name not in frozen_names}


def load_trainable_state_dict(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Raises InputError unless `state` has exactly the names and shapes that the model saves."""
    expected = {(name, t.shape) for name, t in get_trainable_state_dict(model).items()}
    actual = {(name, t.shape) for name, t in state.items()}
    if actual != expected:
        name, _ = min(actual ^ expected)
        raise InputError(
            f"the saved weights do not fit the model: {name} is missing or unknown, "
            "or has the wrong shape"
        )
    model.load_state_dict(state, strict=False)


def compute_probabilities(logits: Tensor) -> Tensor:
    """(n, C) on the CPU, in float64: in fp32, confident rows would tie at 1 in AUROC."""
    require_finite_output(logits)
    return logits.cpu().double().softmax(1)
