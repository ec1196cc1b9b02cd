"""Time stain normalisation against torchstain, on 224 px patches.

python -m bench.stain ../shared/data/colon
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torchstain
from torch import Tensor

import data
from bench.timing import format_speedup, print_header, print_row, time_alternately
from paper import stain

IMAGE_COUNT = 256
SMALL_BATCH_STRIDE = 32  # the small batch has 8 images


def load_images(location: str) -> Tensor:
    """Return IMAGE_COUNT evenly spaced patches of a data set, as uint8 (n, 3, 224, 224)."""
    samples = data.flatten_samples(data.read_dataset(location))
    indices = np.linspace(0, len(samples) - 1, IMAGE_COUNT, dtype=int)
    images = [data.open_image(samples[index].file).resize((224, 224)) for index in indices]
    pixels = np.stack([np.array(image) for image in images])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()


def normalise_individually(normalise_image: Callable[[Tensor], object], images: Tensor) -> None:
    """Call `normalise_image` on each of `images`, because torchstain takes no batches."""
    for image in images:
        normalise_image(image)


def main() -> None:
    images = load_images(sys.argv[1])
    reference = stain.select_reference(images)
    macenko = torchstain.normalizers.MacenkoNormalizer("torch")
    reinhard = torchstain.normalizers.ReinhardNormalizer("torch")
    macenko.fit(reference.float())
    reinhard.fit(reference.float())
    baselines = {
        "macenko": partial(macenko.normalize, stains=False),
        "reinhard": reinhard.normalize,
    }

    print_header("Method", "Images", "ms an image", "Against torchstain")
    for method, baseline in baselines.items():
        for batch in (images[::SMALL_BATCH_STRIDE], images):
            functions: dict[str, Callable[[], object]] = {
                "product": partial(stain.METHODS[method], batch, reference),
                "torchstain": partial(normalise_individually, baseline, batch.float()),
            }
            times = time_alternately(functions, rounds=3)
            speedup = format_speedup(times, "torchstain", "product")
            print_row(method, len(batch), 1000 * times["product"] / len(batch), speedup)


if __name__ == "__main__":
    main()
