"""Writes each slide's tissue mask and attention as images in an output directory."""

import re

from PIL import Image
from torch import Tensor

from data import flatten_samples
from slides import heatmaps
from slides.bag_file import read_bag_info
from slides.dataset import SlideDataset
from slides.feature_cache import JPEG_QUALITY, THUMBNAIL_FILENAME, TISSUE_FILENAME, FeatureCache
from storage.output_directory import OutputDirectory

DROPPED_HASH_DIGITS = 12  # from the end of a slide's cache directory name, which leaves 8


def write_thumbnails(
    output: OutputDirectory,
    dataset: SlideDataset,
    cache: FeatureCache,
    attention: dict[str, Tensor],
) -> dict[str, int]:
    """`attention` is by file, for any of the slides. Returns the counts of corrupt patches."""
    corrupt_patch_counts = {}
    for sample in flatten_samples(dataset.listed):
        slide = dataset.slides.get(sample.file)
        if slide is None:
            continue
        directory = cache.get_slide_directory(slide)
        stem = "pictures/" + re.sub(r"[^\w.-]", "_", directory.name[:-DROPPED_HASH_DIGITS])
        if (directory / TISSUE_FILENAME).exists():  # a slide without tissue has one, to show why
            output.write_bytes(f"{stem}_tissue.jpg", (directory / TISSUE_FILENAME).read_bytes())
        bag_path = cache.get_bag_path(slide, next(iter(cache.adapters)))
        if not bag_path.exists():
            continue
        bag = read_bag_info(bag_path)
        if bag.corrupt_patch_count:
            corrupt_patch_counts[sample.file] = bag.corrupt_patch_count
        if sample.file in attention:
            weights = attention[sample.file].numpy()
            with Image.open(directory / THUMBNAIL_FILENAME) as thumbnail:
                image = heatmaps.render_attention(
                    thumbnail, weights, bag.coords, bag.side, bag.width, slide
                )
            with output.write_file(f"{stem}_attention.jpg") as partial_path:
                image.save(partial_path, "JPEG", quality=JPEG_QUALITY)
    return corrupt_patch_counts
