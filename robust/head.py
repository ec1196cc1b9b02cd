"""The projection head, which both recipes train on frozen embeddings in place of LoRA."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ProjectionHead(nn.Module):
    """Table 3's head, on frozen embeddings (n, d). The paper does not give its form.

    It is a residual MLP on standardised embeddings, and starts as the standardisation alone.
    """

    mean: Tensor  # (d,)
    scale: Tensor  # one number, which keeps the embedding's geometry

    def __init__(self, d: int, linear_type: type[nn.Linear] = nn.Linear) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(d))
        self.register_buffer("scale", torch.ones(()))
        self.fc1 = linear_type(d, d)
        self.fc2 = linear_type(d, d)
        nn.init.zeros_(self.fc2.weight)
        nn.init.zeros_(self.fc2.bias)

    def fit_standardisation(self, z: Tensor) -> None:
        """Give z (n, d) a mean of 0, and a variance of 1 on average over its columns."""
        self.mean = z.mean(0)
        self.scale = z.var(0, correction=0).mean().sqrt().clamp_min(1e-12)

    def forward(self, z: Tensor) -> Tensor:
        z = (z - self.mean) / self.scale
        return z + self.fc2(F.gelu(self.fc1(z)))


@torch.no_grad()
def remove_standardisation(f: nn.Module, g: nn.Linear) -> None:
    """If f is a head, make it return embeddings in the units of its input. g(f(x)) stays."""
    if not isinstance(f, ProjectionHead):
        return
    for layer in (f.fc1, g):  # they read standardised embeddings
        layer.weight.div_(f.scale)
        layer.bias.sub_(layer.weight @ f.mean)
    f.fc2.weight.mul_(f.scale)
    f.fc2.bias.mul_(f.scale)
    f.mean.zero_()
    f.scale.fill_(1)
