"""Image files to batches of the encoder's input pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

import data
import vit


@dataclass
class ImageLoader:
    encoder: vit.ViT  # it defines the resizing and cropping
    device: torch.device
    decoded_images: dict[str, Image.Image]  # from validation; each is dropped once it is used

    def load_pixels(self, files: Sequence[str]) -> Tensor:
        """uint8 (n, 3, size, size), on the host."""
        images = list(data.prefetch_in_threads(self.load_image, files))
        return pin_memory(torch.stack(images), self.device)

    def load_image(self, file: str) -> Tensor:
        image = self.decoded_images.pop(file, None)
        return self.encoder.pixels(data.open_image(file) if image is None else image)


def pin_memory(x: Tensor, device: torch.device) -> Tensor:
    """A GPU copies from pinned memory without making the host wait."""
    return x.pin_memory() if device.type == "cuda" else x
