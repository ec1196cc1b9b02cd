"""The second half of the encoder, which LoRA adapts, within a budget for activations."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import lora
import vit

CPU_CHUNK_TOKENS = 1600  # 8 images at 224 px, which stay in a CPU's cache
GPU_CHUNK_IMAGES = 256
MAX_COMPILED_GRAPHS = 64  # three kinds of block, for each size of chunk in a study


class ChunkPlan(NamedTuple):
    chunk_size: int  # images that pass through the blocks together
    stored_chunk_count: int  # chunks whose activations fit the budget; others are recomputed


def select_residual_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of tokens between blocks in training. fp16 lacks the range for it."""
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def plan_chunks(
    spec: vit.Spec, device: torch.device, dtype: torch.dtype, budget_bytes: float
) -> ChunkPlan:
    """Estimate the activations that one image needs for the backward pass, and fit the budget."""
    token_count = 1 + spec.registers + (spec.size // spec.patch) ** 2
    residual_size = select_residual_dtype(dtype).itemsize

    # For one token in one block: the inputs of two norms, qkv's input and output, proj's input,
    # and the MLP's hidden layer.
    mlp_values = 3 * spec.hidden if spec.act == "swiglu" else spec.hidden
    block_bytes = 2 * residual_size * spec.width + dtype.itemsize * (5 * spec.width + mlp_values)
    if device.type == "cpu" and dtype == torch.bfloat16:  # attention is not fused there
        block_bytes += dtype.itemsize * spec.heads * token_count

    block_count: float = spec.depth - spec.depth // 2
    if spec.pool == "cls":  # the last block has one query, so it stores about a quarter as much
        block_count = max(1, block_count - 0.75)
    last_norm_bytes = 2 * (4 - residual_size) * spec.width  # the last block's norms are in fp32
    image_bytes = (block_bytes * block_count + last_norm_bytes) * token_count

    image_count = int(budget_bytes // image_bytes)
    max_chunk_size = CPU_CHUNK_TOKENS // token_count if device.type == "cpu" else GPU_CHUNK_IMAGES
    chunk_size = max(1, min(image_count, max_chunk_size))
    return ChunkPlan(chunk_size, max(1, image_count // chunk_size))


class TrainableBlocks(nn.Module):
    """Tokens (n, T, width) -> embeddings (n, d) in fp32, one chunk at a time.

    LMMD couples the whole batch, so gradient accumulation would change the loss. Recomputing the
    chunks beyond the budget in the backward pass does not.
    """

    def __init__(
        self, encoder: vit.ViT, device: torch.device, dtype: torch.dtype, plan: ChunkPlan
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.device = device
        self.dtype = dtype
        self.plan = plan
        self.is_compiled = False

    @property
    def blocks(self) -> nn.ModuleList:
        """The last half of the encoder's blocks."""
        return self.encoder.blocks[self.encoder.half_depth :]

    def copy_modules(self) -> "TrainableBlocks":
        """New modules that share the frozen tensors, so that LoRA can be added to them."""
        return copy.deepcopy(self, {id(parameter): parameter for parameter in self.parameters()})

    def compile_blocks(self) -> None:
        self.is_compiled = True
        torch._dynamo.config.cache_size_limit = MAX_COMPILED_GRAPHS
        for block in self.blocks:
            # With dynamic shapes, a recomputed chunk might run a newer graph than its first pass.
            block.compile(dynamic=False)

    def enable_autocast(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def forward(self, tokens: Tensor) -> Tensor:
        full_chunk_count, remainder = divmod(len(tokens), self.plan.chunk_size)
        sizes = [self.plan.chunk_size] * full_chunk_count
        chunks = tokens.split([remainder, *sizes] if remainder else sizes)
        with self.enable_autocast(), lora.cache_merged_weights(self.encoder):
            z = (
                self.train_chunks(chunks)
                if torch.is_grad_enabled()
                else self.predict_chunks(chunks)
            )
        return torch.cat(z).float()

    def train_chunks(self, chunks: tuple[Tensor, ...]) -> list[Tensor]:
        # The stored chunks come last, so the backward pass frees them before it recomputes others.
        recomputed_count = max(0, len(chunks) - self.plan.stored_chunk_count)
        z = [checkpoint(self.run_chunk, x, use_reentrant=False) for x in chunks[:recomputed_count]]
        return z + [self.run_chunk(x) for x in chunks[recomputed_count:]]

    def run_chunk(self, tokens: Tensor) -> Tensor:
        # A recomputation must also use cached weights, or its compiled graph would differ.
        with lora.cache_merged_weights(self.encoder):
            return self.encoder.second_half(tokens, select_residual_dtype(self.dtype))

    def predict_chunks(self, chunks: tuple[Tensor, ...]) -> list[Tensor]:
        # Prediction meets batches of any size, and each size would be compiled again.
        with torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext():
            return [self.encoder.second_half(x) for x in chunks]


def takes_tokens(model: nn.Module) -> bool:
    """A model with LoRA reads the first half's tokens. Any other reads frozen embeddings."""
    return any(isinstance(module, TrainableBlocks) for module in model.modules())
