"""A frozen ViT on image files. Its first half runs once per patch, and its output is cached."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

import data
import lora
import vit
from data import Sample
from encoders.image_loader import ImageLoader, pin_memory
from encoders.token_cache import TokenCache, create_token_cache
from encoders.trainable_blocks import TrainableBlocks, plan_chunks, takes_tokens
from runtime.config import Settings
from runtime.device import DTYPES, get_memory_budget, select_device
from storage.run_config import EncoderInfo

PREDICTION_BATCH_SIZE = 64


class PrefetchedBatch(NamedTuple):
    """What the host prepares for the files of a batch whose tokens are not on the device."""

    host_files: list[str]
    host_tokens: Tensor | None
    new_files: list[str]
    new_pixels: Tensor | None


@dataclass
class CachedEncoder:
    """An EmbeddingSource. The weights of `model` are never modified."""

    model: vit.ViT
    name: str  # --model
    info: EncoderInfo
    device: torch.device
    precision: str
    second_half: TrainableBlocks
    images: ImageLoader
    token_cache: TokenCache
    embedding_cache: dict[str, Tensor] = field(default_factory=dict)  # by file: (d,)

    @property
    def d(self) -> int:
        return self.model.d

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def __str__(self) -> str:
        dtype_name = str(self.dtype).removeprefix("torch.")
        return f"{self.name} at {self.model.spec.size} px on {self.device} in {dtype_name}"

    def list_rows(self, samples: Sequence[Sample], equal_counts: bool = True) -> list[Sample]:
        return list(samples)  # a patch is one row

    # ---- Tokens

    @torch.no_grad()
    def compute_tokens(self, pixels: Tensor) -> Tensor:
        """uint8 (n, 3, size, size) -> the first half's tokens (n, T, width), in `dtype`."""
        pixels = pixels.to(self.device, non_blocking=self.device.type == "cuda")
        tokens = []
        with self.second_half.enable_autocast():
            for chunk in pixels.split(self.second_half.plan.chunk_size):
                tokens.append(self.model.first_half(self.model.normalise(chunk)).to(self.dtype))
            return torch.cat(tokens)

    def iterate_tokens(self, batches: Sequence[Sequence[Sample]]) -> Iterator[Tensor]:
        """Each batch's tokens (n, T, width). A thread prepares those that are not on the device."""
        cached = self.token_cache.on_device
        file_batches = [[sample.file for sample in batch] for batch in batches]
        prefetched: Iterator[PrefetchedBatch]
        if all(file in cached for files in file_batches for file in files):
            prefetched = map(self.prefetch_batch, file_batches)
        else:
            prefetched = data.prefetch_in_threads(self.prefetch_batch, file_batches, workers=1)
        for files, batch in zip(file_batches, prefetched):
            tokens: dict[str, Tensor] = {}
            if batch.host_tokens is not None:
                copied = batch.host_tokens.to(self.device, non_blocking=True)
                tokens.update(zip(batch.host_files, copied))
            if batch.new_pixels is not None:
                tokens.update(zip(batch.new_files, self.compute_tokens(batch.new_pixels)))
            for file in batch.new_files:
                self.token_cache.add_tokens(file, tokens[file])
            yield torch.stack([tokens[file] if file in tokens else cached[file] for file in files])

    def prefetch_batch(self, files: Sequence[str]) -> PrefetchedBatch:
        on_host = self.token_cache.on_host
        missing = [file for file in dict.fromkeys(files) if file not in self.token_cache.on_device]
        host_files = [file for file in missing if file in on_host]
        new_files = [file for file in missing if file not in on_host]
        host_tokens = None
        if host_files:
            host_tokens = pin_memory(torch.stack([on_host[f] for f in host_files]), self.device)
        new_pixels = self.images.load_pixels(new_files) if new_files else None
        return PrefetchedBatch(host_files, host_tokens, new_files, new_pixels)

    # ---- Embeddings and predictions

    def embed_rows(self, rows: Sequence[Sample]) -> Tensor:
        """Frozen embeddings (n, d), which are cached."""
        missing = {row.file: row for row in rows if row.file not in self.embedding_cache}
        if missing:
            (z,) = self.predict_samples(
                [nn.Identity()], list(missing.values()), "frozen embeddings"
            )
            self.embedding_cache.update(zip(missing, z))
        return torch.stack([self.embedding_cache[row.file] for row in rows])

    def get_cached_embeddings(self, samples: Sequence[Sample]) -> Tensor | None:
        """None unless all of them are cached."""
        is_cached = all(sample.file in self.embedding_cache for sample in samples)
        return self.embed_rows(samples) if is_cached else None

    @torch.no_grad()
    def predict_samples(
        self, models: Sequence[nn.Module], samples: Sequence[Sample], title: str = "predicting"
    ) -> list[Tensor]:
        """Each model's output (n, ...) on `samples`. The models share the first half's tokens.

        Raises FloatingPointError if an output is not finite.
        """
        if not any(takes_tokens(model) for model in models):
            z = self.get_cached_embeddings(samples)
            if z is not None:
                return [model(z) for model in models]

        starts = range(0, len(samples), PREDICTION_BATCH_SIZE)
        batches = [samples[start : start + PREDICTION_BATCH_SIZE] for start in starts]
        options = {"leave": False, "delay": 2, "unit": "batch", "disable": None}
        progress = tqdm(self.iterate_tokens(batches), title, len(batches), **options)
        results: list[Tensor] = []  # allocated once, since many small tensors fragment memory
        for tokens, start, batch in zip(progress, starts, batches):
            outputs = self.predict_batch(models, tokens, self.get_cached_embeddings(batch))
            if not results:
                results = [output.new_empty(len(samples), output.shape[1]) for output in outputs]
            for result, output in zip(results, outputs):
                result[start : start + len(batch)] = output
        for result in results:
            require_finite_output(result)
        return results

    @torch.no_grad()
    def predict_batch(
        self, models: Sequence[nn.Module], tokens: Tensor, z: Tensor | None = None
    ) -> list[Tensor]:
        """Each model's output on one batch. z holds its frozen embeddings, if they are known."""
        if z is None and not all(takes_tokens(model) for model in models):
            z = self.second_half(tokens)
        return [model(tokens if takes_tokens(model) else z) for model in models]


def require_finite_output(output: Tensor) -> None:
    if not output.isfinite().all():
        raise FloatingPointError(
            "the model's output is not finite. Check its weights, or try --precision fp32"
        )


def create_cached_encoder(
    model: vit.ViT,
    settings: Settings,
    precision: str,
    decoded_images: dict[str, Image.Image] | None = None,
) -> CachedEncoder:
    """Move `model` to the device of `settings`, in `precision`, with empty caches.

    Raises vit.CheckpointError if the checkpoint does not say how to prepare images.
    """
    model.normalise(torch.zeros(1, 3, 1, 1))  # raises that error before any work
    info = EncoderInfo(vit.hash_weights(model), asdict(model.spec))
    device = select_device(settings)
    dtype = DTYPES[precision]
    cast_frozen_layers(model, dtype)
    model.to(device)
    activation_bytes = get_memory_budget(settings.activation_gb, device, 1 / 3, max_host_gb=8)
    cache_bytes = get_memory_budget(settings.cache_gb, device, 1 / 4, max_host_gb=4)
    plan = plan_chunks(model.spec, device, dtype, activation_bytes)
    return CachedEncoder(
        model=model,
        name=settings.model,
        info=info,
        device=device,
        precision=precision,
        second_half=TrainableBlocks(model, device, dtype, plan),
        images=ImageLoader(model, device, decoded_images or {}),
        token_cache=create_token_cache(device, cache_bytes),
    )


def cast_frozen_layers(model: vit.ViT, dtype: torch.dtype) -> None:
    """Round the weights that LoRA cannot adapt once, instead of in every call under autocast."""
    for index, block in enumerate(model.blocks):
        for name, layer in block.named_modules():
            is_adaptable = index >= model.half_depth and name.endswith(lora.LAYERS)
            if isinstance(layer, nn.Linear) and not is_adaptable:
                layer.to(dtype)
