"""Implementations built from other libraries: oracles for tests, and baselines for benchmarks."""

from pathlib import Path
from typing import cast

import numpy as np
import peft
import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

BANDWIDTH_MULTIPLIERS = (0.25, 0.5, 1, 2, 4)
# By preset: timm's architecture, and the initial value of LayerScale (None for no LayerScale).
TIMM_ARCHITECTURES = {
    "dino-s": ("vit_small_patch16_224", None),
    "uni": ("vit_large_patch16_224", 1e-5),
}


def published_lmmd(z_s: Tensor, y_s: Tensor, z_t: Tensor, p_t: Tensor) -> Tensor:
    """LMMD as it was published: with an (n, n, d) tensor, and class weights computed in NumPy.

    Takes embeddings z_s (n_s, d) and z_t (n_t, d), labels y_s (n_s,), probabilities p_t (n_t, C).
    """
    n = len(z_s) + len(z_t)
    probabilities = p_t.detach().double().cpu().numpy()
    labels = y_s.cpu().numpy()
    shared_classes = sorted(set(labels) & set(probabilities.argmax(1)))
    pair_weights = np.zeros((n, n))
    for c in shared_classes:
        w_s = (labels == c) / (labels == c).sum()
        w_t = -probabilities[:, c] / probabilities[:, c].sum()
        w = np.concatenate([w_s, w_t])
        pair_weights += np.outer(w, w) / len(shared_classes)
    z = torch.cat([z_s, z_t])
    D = (z[:, None] - z[None]).square().sum(2)
    b = D.detach().sum() / (n * n - n)
    K = sum(torch.exp(-D / (b * m)) for m in BANDWIDTH_MULTIPLIERS)
    return (torch.from_numpy(pair_weights).to(z) * K).sum()


def gram_lmmd(z_s: Tensor, y_s: Tensor, z_t: Tensor, p_t: Tensor) -> Tensor:
    """`published_lmmd`, with distances from a Gram matrix and class weights computed in torch."""
    class_count = p_t.shape[1]
    z = torch.cat([z_s, z_t])
    n = len(z)
    p_s = F.one_hot(y_s, class_count).to(z.dtype)
    is_shared = p_s.any(0) & F.one_hot(p_t.argmax(1), class_count).any(0)
    w = torch.cat([p_s / p_s.sum(0).clamp_min(1), -p_t / p_t.sum(0)]) * is_shared
    squared_norms = z.square().sum(1)
    D = squared_norms[:, None] + squared_norms - 2 * z @ z.T
    b = D.detach().sum() / (n * n - n)
    K = cast(Tensor, sum(torch.exp(D * (-1 / (b * m))) for m in BANDWIDTH_MULTIPLIERS))
    return (w * (K @ w)).sum() / is_shared.sum().clamp_min(1)


def _build_timm_vit(preset: str, timm_arguments: dict) -> VisionTransformer:
    architecture, layer_scale = TIMM_ARCHITECTURES[preset]
    model = timm.create_model(
        architecture, num_classes=0, init_values=layer_scale, **timm_arguments
    )
    return cast(VisionTransformer, model)


class Conch(nn.Module):
    """CONCH v1.5 with random weights, composed of timm's ViT-L and torch's attention.

    Args:
        size: The input's side in pixels.
        **timm_arguments: Overrides of the trunk's architecture, such as `depth`.
    """

    def __init__(self, size: int = 448, **timm_arguments: int) -> None:
        super().__init__()
        self.trunk = _build_timm_vit("uni", dict(img_size=size, **timm_arguments))
        # The checkpoint stores the class token's row and a 14 x 14 grid, at any input size.
        self.position_embedding = nn.Parameter(0.02 * torch.randn(1, 197, 1024))
        self.grid_scale = (size // 16 + 0.1) / 14
        self.query = nn.Parameter(torch.randn(1, 768))
        self.ln_q = nn.LayerNorm(768)
        self.ln_k = nn.LayerNorm(1024)
        self.ln_out = nn.LayerNorm(768)
        self.attention = nn.MultiheadAttention(
            768, num_heads=8, bias=False, kdim=1024, vdim=1024, batch_first=True
        )

    def prepare_checkpoint(self) -> dict[str, Tensor]:
        """Return the tensors under the hub's names, and set the trunk's position embedding.

        Call it after changing the parameters and before `forward`.
        """
        self._resample_position_embedding()
        attention = self.attention
        pooler_state = {
            "query": self.query,
            "to_q.weight": attention.q_proj_weight,
            "to_out.weight": attention.out_proj.weight,
            "to_kv.weight": torch.cat([attention.k_proj_weight, attention.v_proj_weight]),
        }
        pooler_state |= self.ln_q.state_dict(prefix="ln_q.")
        pooler_state |= self.ln_k.state_dict(prefix="ln_k.")
        state = self.trunk.state_dict(prefix="trunk.")
        state |= self.ln_out.state_dict(prefix="ln_contrast.")
        state["trunk.pos_embed"] = self.position_embedding
        state |= {f"attn_pool_contrast.{key}": tensor for key, tensor in pooler_state.items()}
        return {key: tensor.detach() for key, tensor in state.items()}

    def _resample_position_embedding(self) -> None:
        class_position = self.position_embedding[:, :1]
        grid = self.position_embedding[:, 1:].reshape(1, 14, 14, 1024).permute(0, 3, 1, 2)
        grid = F.interpolate(grid, scale_factor=(self.grid_scale, self.grid_scale), mode="bicubic")
        pos_embed = self.trunk.get_parameter("pos_embed")
        pos_embed.data = torch.cat([class_position, grid.flatten(2).mT], 1).detach()

    def forward(self, x: Tensor) -> Tensor:  # (n, 3, size, size) -> (n, 768)
        tokens = self.ln_k(self.trunk.forward_features(x))
        query = self.ln_q(self.query).expand(len(x), 1, -1)
        pooled, _ = self.attention(query, tokens, tokens, need_weights=False)
        return self.ln_out(pooled[:, 0])


def build_random_encoder(preset: str, file: Path, **timm_arguments: int) -> nn.Module:
    """Build a baseline encoder with random weights, and save them to `file` in the hub's format.

    `preset` is "dino-s", "uni" or "conch-v1.5". `timm_arguments` override its architecture.
    """
    if preset == "conch-v1.5":
        conch = Conch(**timm_arguments)
        torch.save(conch.prepare_checkpoint(), file)
        return conch
    model = _build_timm_vit(preset, timm_arguments)
    torch.save(model.state_dict(), file)
    return model


def add_peft_lora(model: nn.Module, depth: int, rank: int = 32) -> nn.Module:
    """Add peft's LoRA of `rank` to the attention layers in the second half of `depth` blocks."""
    block_indices = "|".join(str(index) for index in range(depth // 2, depth))
    layer_pattern = rf".*blocks\.({block_indices})\.attn\.(qkv|proj)"
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layer_pattern)
    return peft.get_peft_model(model, config)  # type: ignore[arg-type]  # takes any nn.Module
