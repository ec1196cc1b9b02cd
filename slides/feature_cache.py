"""Slides to bags of features, in a directory where a file's name identifies its inputs."""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from torch import Tensor, nn
from tqdm import tqdm

from data import MANIFEST_PREFIX, InputError, flatten_samples
from encoders.cached_encoder import CachedEncoder
from encoders.image_loader import pin_memory
from runtime import distributed
from slides import bag_file, heatmaps, reader, tissue
from slides.content import ContentRecord, hash_values, record_content
from slides.dataset import SlideDataset, process_slides
from slides.reader import Slide
from storage.files import acquire_lock, hash_tensors, read_json, write_atomically
from storage.run_config import FEATURE_VERSION, FORMAT
from training.model import get_trainable_state_dict

THUMBNAIL_FILENAME = "overview.jpg"
TISSUE_FILENAME = "tissue.jpg"
CONTENT_FILENAME = "content.json"
BAG_PATTERN = "[0-9a-f]" * 20 + ".safetensors"
JPEG_QUALITY = 88
MAX_STEM_LENGTH = 60
TRANSFER_BATCH_COUNT = 32  # copying features to the host waits for the GPU, so it is done rarely

EmbeddedBatch = tuple[np.ndarray, list[Tensor]]  # coordinates (n, 2), and each adapter's (n, d)


class StainNormaliser(NamedTuple):
    name: str
    function: Callable[[Tensor, Tensor], Tensor]  # of uint8 images and the reference
    reference: Tensor

    def normalise_images(self, images: Tensor) -> Tensor:
        return self.function(images, self.reference)


@dataclass(frozen=True)
class FeatureCache:
    """The features of slides under one base encoder, for each of several adapters."""

    directory: Path
    encoder: CachedEncoder
    adapters: Mapping[str, nn.Module]  # a model's f, or nn.Identity() for the frozen encoder
    filenames: dict[str, str]  # by adapter
    stain_normaliser: StainNormaliser | None
    preferred_version: int  # an ABMIL should get the features that it was trained on

    def get_slide_directory(self, slide: Slide) -> Path:
        """That of `preferred_version` if it is complete, and else that of the current version."""
        stat = os.stat(slide.path)
        file_id = os.path.realpath(slide.path), stat.st_size, stat.st_mtime_ns, slide.quickhash
        stem = Path(slide.path).stem[:MAX_STEM_LENGTH]

        def get_version_directory(version: int) -> Path:
            key = hash_values(version, file_id, slide.mpp, self.encoder.model.spec.microns)
            return self.directory / f"{stem}-{key}"

        preferred = get_version_directory(self.preferred_version)
        is_complete = all((preferred / name).exists() for name in self.filenames.values())
        return preferred if is_complete else get_version_directory(FEATURE_VERSION)

    def get_bag_path(self, slide: Slide, adapter_name: str) -> Path:
        return self.get_slide_directory(slide) / self.filenames[adapter_name]

    def list_missing_adapters(self, slide: Slide) -> list[str]:
        """Of adapters with identical features, only one is listed."""
        missing = [name for name in self.adapters if not self.get_bag_path(slide, name).exists()]
        return list({self.filenames[name]: name for name in missing}.values())

    def read_content_record(self, slide: Slide) -> ContentRecord | None:
        """Of the files that the slide's bags were made from. Earlier releases stored none."""
        path = self.get_slide_directory(slide) / CONTENT_FILENAME
        return ContentRecord(**read_json(path)) if path.is_file() else None

    def write_content_record(self, slide: Slide, record: ContentRecord) -> None:
        """The caller must hold the lock of the slide's directory."""
        with write_atomically(self.get_slide_directory(slide) / CONTENT_FILENAME) as partial_path:
            partial_path.write_text(json.dumps(record._asdict()))

    def store_content_record(self, slide: Slide, record: ContentRecord) -> None:
        """`write_content_record` under the lock. A shared cache may be read-only."""
        directory = self.get_slide_directory(slide)
        with suppress(OSError), acquire_lock(directory / ".lock", directory, wait=True):
            self.write_content_record(slide, record)

    def remove_stale_bags(self, slide: Slide) -> None:
        """Delete the slide's bags if it has changed, though its size and time have not."""
        directory = self.get_slide_directory(slide)
        stored = self.read_content_record(slide)
        if stored is None:
            return
        current = record_content(slide, stored)
        if current.content != stored.content:
            with acquire_lock(directory / ".lock", directory, wait=True):
                for path in directory.glob(BAG_PATTERN):
                    path.unlink()
        if current != stored:
            self.store_content_record(slide, current)

    def extract_slide(self, slide: Slide) -> None:
        """Write the slide's missing bags. Of two commands that share a cache, one waits.

        Raises InputError if the slide has no readable tissue.
        """
        if not self.list_missing_adapters(slide):
            return
        directory = self.get_slide_directory(slide)
        with acquire_lock(directory / ".lock", directory, wait=True), ExitStack() as stack:
            (self.directory / f"{MANIFEST_PREFIX}features").touch()
            self.write_content_record(slide, record_content(slide, self.read_content_record(slide)))
            grid = tissue.build_patch_grid(slide, self.encoder.model.spec.microns)
            save_thumbnails(grid, directory)
            files: dict[str, BinaryIO] = {}
            for name in self.list_missing_adapters(slide):
                partial_path = stack.enter_context(write_atomically(self.get_bag_path(slide, name)))
                files[name] = stack.enter_context(partial_path.open("wb"))
            self.write_bags(slide, grid, files)

    def write_bags(self, slide: Slide, grid: tissue.PatchGrid, files: dict[str, BinaryIO]) -> None:
        """Features go straight to disk, so memory does not grow with the slide."""
        for file in files.values():
            file.seek(bag_file.HEADER_BYTES)
        coordinate_batches = []
        for coords, features in copy_to_host(self.embed_patches(slide, grid, list(files))):
            coordinate_batches.append(coords)
            for file, z in zip(files.values(), features):
                if not np.isfinite(z.numpy()).all():
                    raise FloatingPointError(
                        f"features of {slide.path} are not finite. Try --precision fp32"
                    )
                file.write(z.numpy().data)

        embedded_count = sum(len(coords) for coords in coordinate_batches)
        corrupt_count = grid.unreadable + len(grid.coords) - embedded_count
        if embedded_count == 0:
            content = "readable tissue" if corrupt_count else "tissue"
            raise InputError(f"{slide.path} has no {content}")
        metadata: dict[str, object] = {
            "side": grid.side,
            "width": grid.width,
            "mpp": slide.mpp,
            "damaged": corrupt_count,
            "format": FORMAT,
        }
        for file in files.values():
            bag_file.finish_bag_file(
                file, np.concatenate(coordinate_batches), self.encoder.d, metadata
            )

    def embed_patches(
        self, slide: Slide, grid: tissue.PatchGrid, adapter_names: Sequence[str]
    ) -> Iterator[EmbeddedBatch]:
        """The adapters share the reading of the slide, and the encoder's first half."""
        encoder = self.encoder
        spec = encoder.model.spec
        adapters = [self.adapters[name] for name in adapter_names]
        is_cuda = encoder.device.type == "cuda"
        batches = reader.read_patches(
            slide, grid.coords, grid.side, spec.resize, spec.interpolation, fork=is_cuda
        )
        batch_count = math.ceil(len(grid.coords) / reader.BATCH_SIZE)
        options = {"unit": "batch", "leave": False, "delay": 2, "disable": None}
        for coords, pixels in tqdm(batches, total=batch_count, **options):
            pixels = pin_memory(encoder.model.crop_centre(pixels), encoder.device)
            if self.stain_normaliser:
                pixels = self.stain_normaliser.normalise_images(pixels.to(encoder.device))
            yield coords, encoder.predict_batch(adapters, encoder.compute_tokens(pixels))


def create_feature_cache(
    directory: Path,
    encoder: CachedEncoder,
    adapters: Mapping[str, nn.Module],
    stain_normaliser: StainNormaliser | None = None,
    preferred_version: int = FEATURE_VERSION,
) -> FeatureCache:
    """It only computes file names; nothing is embedded or written."""
    stain_id = None
    if stain_normaliser:
        stain_id = stain_normaliser.name, hash_tensors({"reference": stain_normaliser.reference})
    filenames = {}
    for name, adapter in adapters.items():
        adapter_hash = hash_tensors(get_trainable_state_dict(adapter))
        key = hash_values(asdict(encoder.info), str(encoder.dtype), adapter_hash, stain_id)
        filenames[name] = f"{key}.safetensors"
    return FeatureCache(
        directory, encoder, adapters, filenames, stain_normaliser, preferred_version
    )


def extract_features(dataset: SlideDataset, cache: FeatureCache) -> None:
    """Embed the slides that `cache` lacks. Under torchrun, every process must call this."""
    samples = flatten_samples(dataset.hospitals)
    if distributed.get_rank() == 0:
        for sample in samples:
            cache.remove_stale_bags(dataset.slides[sample.file])
    missing = [s for s in samples if cache.list_missing_adapters(dataset.slides[s.file])]
    missing = distributed.broadcast_value(missing)
    distributed.print_on_rank_zero(
        f"features: {len(samples) - len(missing)} slides stored, {len(missing)} to do, "
        f"in {cache.directory}"
    )
    process_slides(
        dataset, lambda s: cache.extract_slide(dataset.slides[s.file]), missing, "embedding"
    )


def save_thumbnails(grid: tissue.PatchGrid, directory: Path) -> None:
    images = {
        THUMBNAIL_FILENAME: heatmaps.render_thumbnail(grid),
        TISSUE_FILENAME: heatmaps.render_tissue(grid),
    }
    for filename, image in images.items():
        with write_atomically(directory / filename) as partial_path:
            image.save(partial_path, "JPEG", quality=JPEG_QUALITY)


def copy_to_host(batches: Iterator[EmbeddedBatch]) -> Iterator[EmbeddedBatch]:
    while pending := list(itertools.islice(batches, TRANSFER_BATCH_COUNT)):
        for coords, features in pending:
            yield coords, [z.cpu() for z in features]
