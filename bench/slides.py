"""Time reading and embedding slides, against a loop of read_region, resize and timm at batch 64.

    python -m bench.slides ../shared/data/slides/CMU-1-Small-Region.svs

The test slides repeat that slide's darkest region. The encoder is ViT-S/16 with random weights.
The baseline has as many workers as the product, runs in fp32 on a CPU and in bf16 on a GPU, and is
given the coordinates. The product's embedding time includes finding the tissue and writing files.
"""

import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import openslide
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from bench.baselines import build_random_encoder
from bench.step import TINY_ARCHITECTURE
from bench.synthetic import write_slide
from bench.timing import format_speedup, measure_command, print_header, print_row, time_alternately
from encoders.cached_encoder import CachedEncoder
from encoders.embedding_source import load_embedding_source
from runtime.config import Settings
from slides.feature_cache import create_feature_cache
from slides.reader import Slide, open_slide, read_patches
from slides.tissue import build_patch_grid
from training.model import build_adapter

MPP_BY_MAGNIFICATION = {"40x": 0.25, "20x": 0.5}
PATCH_MICRONS = 128
INPUT_SIZE = 224
BASELINE_BATCH_SIZE = 64
REGION_SIDE = 720  # of the region that the test slides repeat
REGION_STRIDE = 240

# The sizes of the test slides
READING_PATCHES_PER_SIDE = 48
EMBEDDING_PATCHES_PER_SIDE = 20
LARGE_SLIDE_SIDE = 100_000
LARGE_TISSUE_SIDE = 60_000

# It reads every tissue patch of the slides in its arguments.
READING_PROGRAM = f"""
import sys
from slides import reader, tissue
for slide in map(reader.open_slide, sys.argv[1:]):
    grid = tissue.build_patch_grid(slide, {PATCH_MICRONS})
    for _ in reader.read_patches(slide, grid.coords, grid.side, {INPUT_SIZE}):
        pass
"""


class BaselinePatches(Dataset):
    """The patches of `slide` at `coords` (n, 2), each from one read_region and one resize."""

    def __init__(self, slide: Slide, coords: np.ndarray) -> None:
        self.path = slide.path
        self.side = slide.compute_patch_side(PATCH_MICRONS)
        self.coords = coords.tolist()
        self.handle: openslide.OpenSlide | None = None  # each worker opens its own

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, index: int) -> Tensor:
        if self.handle is None:
            self.handle = openslide.OpenSlide(self.path)
        region = self.handle.read_region(self.coords[index], 0, (self.side, self.side))
        image = region.convert("RGB").resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def create_baseline_loader(slide: Slide, coords: np.ndarray) -> DataLoader:
    """Return batches of BaselinePatches."""
    worker_count = min(16, torch.get_num_threads())
    return DataLoader(BaselinePatches(slide, coords), BASELINE_BATCH_SIZE, num_workers=worker_count)


def find_darkest_region(path: str) -> Image.Image:
    """Return the square of REGION_SIDE level-0 pixels with the lowest mean intensity."""
    regions = []
    with openslide.OpenSlide(path) as handle:
        width, height = handle.dimensions
        for x in range(0, width - REGION_SIDE, REGION_STRIDE):
            for y in range(0, height - REGION_SIDE, REGION_STRIDE):
                region = handle.read_region((x, y), 0, (REGION_SIDE, REGION_SIDE))
                regions.append(region.convert("RGB"))
    return min(regions, key=lambda region: np.asarray(region).mean())


def create_slide(image: Image.Image, mpp: float, patches_per_side: int, directory: Path) -> Slide:
    """Write a square slide that repeats `image` to `directory`, and open it."""
    side = round(patches_per_side * PATCH_MICRONS / mpp)
    path = write_slide(directory / "slide.svs", image, (side, side), mpp, (1, 4, 16))
    return open_slide(str(path))


def print_reading_table(image: Image.Image, directory: Path) -> None:
    """Time reading patches: from the tiles directly, through OpenSlide, and with the baseline."""

    def read_with_product(slide: Slide, coords: np.ndarray, direct: bool) -> int:
        side = slide.compute_patch_side(PATCH_MICRONS)
        batches = read_patches(slide, coords, side, INPUT_SIZE, direct=direct)
        return sum(len(pixels) for _, pixels in batches)

    def read_with_baseline(slide: Slide, coords: np.ndarray) -> int:
        return sum(len(pixels) for pixels in create_baseline_loader(slide, coords))

    print_header(
        "Pyramid", "Patches", "Read a second", "Against the loop", "Through OpenSlide alone"
    )
    for magnification, mpp in MPP_BY_MAGNIFICATION.items():
        slide = create_slide(image, mpp, READING_PATCHES_PER_SIDE, directory)
        coords = build_patch_grid(slide, PATCH_MICRONS).coords
        functions = {
            "direct": partial(read_with_product, slide, coords, direct=True),
            "openslide": partial(read_with_product, slide, coords, direct=False),
            "baseline": partial(read_with_baseline, slide, coords),
        }
        times = time_alternately(functions, rounds=3)
        speedups = [format_speedup(times, "baseline", name) for name in ("direct", "openslide")]
        print_row(magnification, len(coords), round(len(coords) / times["direct"]), *speedups)


def print_embedding_table(
    image: Image.Image, preset: str, patches_per_side: int, directory: Path, tiny: bool = False
) -> None:
    """Time embedding a slide with the frozen encoder, and with both it and an adapted one.

    Args:
        image: The texture that the slides repeat.
        preset: The encoder's architecture.
        patches_per_side: The size of the square slides.
        directory: Where to write the weights, the slides and the features.
        tiny: Use TINY_ARCHITECTURE.
    """
    weights_file = directory / "weights.bin"
    architecture = TINY_ARCHITECTURE if tiny else {}
    baseline = build_random_encoder(preset, weights_file, **architecture).eval()
    spec = {"resize": INPUT_SIZE, "interpolation": "bilinear"}
    settings = Settings(model=preset, weights=str(weights_file), spec=spec)
    encoder = load_embedding_source(None, settings)
    assert isinstance(encoder, CachedEncoder)
    device = encoder.device
    baseline.to(device)
    adapters = [("frozen", nn.Identity()), ("adapted", build_adapter(encoder, settings))]

    def embed_with_product(slide: Slide, model_count: int) -> None:
        empty_directory = Path(tempfile.mkdtemp(dir=directory))
        cache = create_feature_cache(empty_directory, encoder, dict(adapters[:model_count]))
        cache.extract_slide(slide)

    @torch.inference_mode()
    def embed_with_baseline(slide: Slide, coords: np.ndarray, model_count: int) -> None:
        for _ in range(model_count):  # a merged encoder takes as long as the frozen one
            features = []
            with torch.autocast("cuda", torch.bfloat16) if device.type == "cuda" else nullcontext():
                for pixels in create_baseline_loader(slide, coords):
                    features.append(baseline(encoder.model.normalise(pixels.to(device))).cpu())
                torch.cat(features)

    print_header(
        "Pyramid",
        "Encoder",
        "Patches",
        "Patches a second",
        "Against the loop",
        "Frozen and adapted",
    )
    # Warm up both.
    embed_with_product(create_slide(image, 0.5, 3, directory), model_count=2)
    baseline(torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE, device=device))
    for magnification, mpp in MPP_BY_MAGNIFICATION.items():
        slide = create_slide(image, mpp, patches_per_side, directory)
        coords = build_patch_grid(slide, PATCH_MICRONS).coords
        functions: dict[str, Callable[[], object]] = {
            "product 1": partial(embed_with_product, slide, model_count=1),
            "product 2": partial(embed_with_product, slide, model_count=2),
            "baseline 1": partial(embed_with_baseline, slide, coords, model_count=1),
            "baseline 2": partial(embed_with_baseline, slide, coords, model_count=2),
        }
        times = time_alternately(functions, rounds=1, warm_up=False)
        speedups = [format_speedup(times, f"baseline {n}", f"product {n}") for n in (1, 2)]
        patches_per_second = round(len(coords) / times["product 1"])
        description = f"{preset}, {encoder.precision}"
        print_row(magnification, description, len(coords), patches_per_second, *speedups)


def print_memory_table(image: Image.Image, directory: Path) -> None:
    """Measure the time and memory of reading a large slide, with and without a pyramid."""
    print_header(
        f"{LARGE_SLIDE_SIDE:,} x {LARGE_SLIDE_SIDE:,} px",
        "Finding tissue and reading every patch, s",
        "Peak GB beyond start-up",
    )
    _, startup_gb = measure_command("-c", READING_PROGRAM)
    path = directory / "large.svs"
    size = (LARGE_SLIDE_SIDE, LARGE_SLIDE_SIDE)
    tissue_size = (LARGE_TISSUE_SIDE, LARGE_TISSUE_SIDE)
    for name, downsamples in (("pyramid", (1, 4, 16, 64)), ("single level", (1,))):
        write_slide(path, image, size, 0.25, downsamples, tissue=tissue_size)
        seconds, peak_gb = measure_command("-c", READING_PROGRAM, path)
        print_row(name, seconds, peak_gb - startup_gb)


def main() -> None:
    image = find_darkest_region(sys.argv[1])
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        print_reading_table(image, directory)
        print_embedding_table(image, "dino-s", EMBEDDING_PATCHES_PER_SIDE, directory)
        print_memory_table(image, directory)


if __name__ == "__main__":
    main()
