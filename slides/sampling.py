"""Cuts random tissue patches from slides, with the class of their annotation or their slide."""

import argparse
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

import data
import vit
from data import InputError, Sample, flatten_samples
from inputs.dataset import list_unlabelled_names
from inputs.discovery import find_hospitals
from runtime.config import Settings
from slides import annotations, geojson, reader, tissue
from slides.dataset import SlideDataset, process_slides, validate_slides
from storage.files import JsonObject, read_json
from storage.output_directory import OVERWRITE_HINT, OutputDirectory, lock_output_directory

MIN_PATCH_PIXELS = 256  # a saved patch's side, unless the preset's input is larger
MAX_DIRECTORY_NAME_LENGTH = 100
UNLABELLED = ""  # the class of patches from slides without annotations or a label

# By class and slide: the coordinates (n, 2) of the patches that may be cut.
Candidates = dict[str, dict[Sample, np.ndarray]]


def sample_patches(args: argparse.Namespace) -> None:
    """Run sample_patches.py. Raises InputError for bad input, and at the end if a slide failed."""
    settings = Settings().apply_args(args)
    microns, patch_pixels = select_patch_size(settings.model, args.microns)
    hospital = args.target[0]
    request = [data.normalise_name(hospital), microns, args.patches, settings.seed, args.unlabelled]
    directory = args.out or Path("patches", Path(hospital).absolute().name)
    with lock_output_directory(directory, "patches") as output:
        check_output_is_replaceable(output, request, args.overwrite)
        unlabelled_names = list_unlabelled_names(args)
        hospitals, _ = find_hospitals(
            args.data, args.target, ("slides",), unlabelled_names, output.path
        )
        if args.unlabelled:
            for samples in hospitals.values():
                samples[:] = [sample._replace(annotations="") for sample in samples]
        slides = validate_slides(hospitals)
        candidates = find_candidates(slides, microns)
        rng = np.random.default_rng(settings.seed)
        if any(sample.annotations for sample in flatten_samples(slides.hospitals)):
            selected = select_patches(
                drop_rare_classes(candidates, args.patches), args.patches, rng
            )
        else:  # a target's labels must not affect which patches training sees
            selected = apply_slide_labels(select_patches(candidates, args.patches, rng)[UNLABELLED])
        directory_names = choose_directory_names(list(selected))

        output.remove_files([data.SAMPLING_FILENAME, *output.hashes])
        slide_metadata, counts = write_patches(
            output, slides, selected, directory_names, microns, patch_pixels
        )
        metadata = {
            "pfm-lmmd": request,
            "microns": microns,
            "classes": {directory: name for name, directory in directory_names.items() if name},
            "slides": slide_metadata,
            "failed": slides.failed,
        }
        output.write_json(data.SAMPLING_FILENAME, metadata)
    summary = ", ".join(f"{count} {label or 'unlabelled'}" for label, count in counts.items())
    print(
        f"Saved patches of {microns:g} microns from {len(slide_metadata)} slides "
        f"in {directory}: {summary}"
    )
    if slides.failed:
        raise InputError(
            f"these slides were excluded: {', '.join(slides.failed)}. "
            "Fix them, and run the same command"
        )


def select_patch_size(model: str, microns: float | None) -> tuple[float, int]:
    """A patch's side in microns, and in the pixels at which it is saved."""
    if model not in vit.PRESETS and microns is None:
        raise InputError(f"--model {model} is not a preset, so give a patch's side with --microns")
    spec = vit.PRESETS.get(model, vit.PRESETS["uni"]).spec
    microns = microns or spec.microns
    if microns % 1 == 0:
        microns = int(microns)  # it is hashed as JSON, in which 128.0 differs from 128
    return microns, max(MIN_PATCH_PIXELS, spec.resize)


def check_output_is_replaceable(output: OutputDirectory, request: list, overwrite: bool) -> None:
    """Earlier patches are replaced only with `overwrite`, or to retry slides that failed."""
    image_patterns = [f"**/[!.]*{suffix}" for suffix in data.SUFFIXES["patches"]]
    output.check_no_untracked_files(*image_patterns, data.SAMPLING_FILENAME)  # they would mix in
    if overwrite or not output.is_tracked(data.SAMPLING_FILENAME):
        return
    earlier = read_json(output.path / data.SAMPLING_FILENAME)
    if not earlier["failed"] or earlier["pfm-lmmd"] != request:
        raise InputError(f"{output.path} is not empty: it holds sampled patches. {OVERWRITE_HINT}")


def find_candidates(slides: SlideDataset, microns: float) -> Candidates:
    """If no slide has annotations, all tissue counts, as UNLABELLED. Else only tissue with a class.

    A slide's label is then the class of all its tissue, unless it has annotations.
    """
    samples = flatten_samples(slides.hospitals)
    regions = read_regions(slides)  # every file is validated before any slide is read
    class_names = [name for slide_regions in regions.values() for name in slide_regions.classes]
    display_names = data.get_display_names(sample.label for sample in samples)
    display_names |= data.get_display_names(class_names)
    candidates: Candidates = defaultdict(dict)

    def add_candidates(sample: Sample) -> None:
        if regions and sample not in regions and not sample.label:
            print(f"{sample.path}: no annotations or label, so no patches")
            return
        grid = tissue.build_patch_grid(slides.slides[sample.file], microns)
        if len(grid.coords) == 0:
            raise InputError(f"{sample.file} has no tissue")
        if sample in regions:
            coords_by_class = label_grid(sample.path, regions[sample], grid)
        else:
            coords_by_class = {sample.label if regions else UNLABELLED: grid.coords}
        for name, coords in coords_by_class.items():
            candidates[display_names.get(data.normalise_name(name), name)][sample] = coords

    process_slides(slides, add_candidates, samples, "finding tissue")
    if not candidates:
        raise InputError("no annotation gave a patch. Draw larger regions, or lower --microns")
    return candidates


def read_regions(slides: SlideDataset) -> dict[Sample, annotations.Annotations]:
    """Of each slide that has a file of annotations. Raises InputError if none has a class."""
    samples = [sample for sample in flatten_samples(slides.hospitals) if sample.annotations]
    features = {sample: geojson.read_features(sample.annotations) for sample in samples}
    class_names = annotations.find_class_names(list(chain.from_iterable(features.values())))
    if samples and not class_names:
        raise InputError(
            f"no region in {samples[0].annotations}, or in any other file, has a class. "
            "In QuPath, set a class for each annotation, and export them again"
        )
    return {
        s: annotations.build_annotations(
            features[s], class_names, s.annotations, slides.slides[s.file]
        )
        for s in samples
    }


def apply_slide_labels(coords_by_slide: dict[Sample, np.ndarray]) -> Candidates:
    """Group the slides by their label, which may be UNLABELLED."""
    display_names = data.get_display_names(sample.label for sample in coords_by_slide)
    grouped: Candidates = defaultdict(dict)
    for sample, coords in coords_by_slide.items():
        grouped[display_names[data.normalise_name(sample.label)]][sample] = coords
    return grouped


def label_grid(
    path: str, regions: annotations.Annotations, grid: tissue.PatchGrid
) -> dict[str, np.ndarray]:
    """The coordinates of each class's patches. It prints what gave none."""
    for reason, count in regions.skipped.items():
        print(f"{path}: {count} objects skipped ({reason})")
    coords_by_class = {}
    for name, is_inside in annotations.label_patches(regions, grid.coords, grid.side).items():
        if name.endswith("*"):  # QuPath's mark for a class that is to be ignored
            print(f"{path}: no patch is cut from {name}")
        elif is_inside.any():
            coords_by_class[name] = grid.coords[is_inside]
        else:
            print(f"{path}: {name} gave no patch, since no tissue patch lies in that class alone")
    return coords_by_class


def count_patches(coords_by_slide: dict[Sample, np.ndarray]) -> int:
    return sum(len(coords) for coords in coords_by_slide.values())


def drop_rare_classes(candidates: Candidates, patch_count: int) -> Candidates:
    """The classes that have enough patches to train on, sorted by name."""
    sizes = {name: min(count_patches(candidates[name]), patch_count) for name in sorted(candidates)}
    rare_classes = data.find_rare_classes(sizes)
    for name in rare_classes:
        print(f"{name} is excluded: its {sizes[name]} patches are too few to train on")
    return {name: candidates[name] for name in sizes if name not in rare_classes}


def select_patches(
    candidates: Candidates, patch_count: int, rng: np.random.Generator
) -> Candidates:
    """A random subset, spread evenly over the classes, and within a class over the slides."""
    class_sizes = [count_patches(slides) for slides in candidates.values()]
    class_counts = allocate_evenly(class_sizes, patch_count, rng)
    selected: Candidates = {}
    for (name, slides), class_count in zip(candidates.items(), class_counts):
        slide_counts = allocate_evenly([len(c) for c in slides.values()], class_count, rng)
        selected[name] = {
            sample: rng.permutation(coords)[:count]
            for (sample, coords), count in zip(slides.items(), slide_counts)
        }
    return selected


def allocate_evenly(sizes: Sequence[int], total: int, rng: np.random.Generator) -> list[int]:
    """Counts that sum to at most `total`, are at most `sizes`, and are otherwise equal."""
    slots = []  # each part takes one slot per round, in random order within the round
    for part, size in enumerate(sizes):
        slots += [(round_index, rng.random(), part) for round_index in range(min(size, total))]
    filled_parts = [part for _, _, part in sorted(slots)[:total]]
    return np.bincount(filled_parts, minlength=len(sizes)).tolist()


def choose_directory_names(classes: Sequence[str]) -> dict[str, str]:
    """A class name may hold characters that a path cannot. sampling.json keeps the exact name."""
    unsafe_pattern = r'[\\/:*?"<>|\x00-\x1f]|^[.@]|\.$'
    names = {c: re.sub(unsafe_pattern, "_", c)[:MAX_DIRECTORY_NAME_LENGTH] for c in classes}
    if len({data.normalise_name(name) for name in names.values()}) < len(names):
        raise InputError(
            f"two of the classes {', '.join(classes)} would share a directory. Rename one"
        )
    return names


def write_patches(
    output: OutputDirectory,
    slides: SlideDataset,
    selected: Candidates,
    directory_names: dict[str, str],
    microns: float,
    patch_pixels: int,
) -> tuple[dict[str, JsonObject], dict[str, int]]:
    """Returns each slide's entry in sampling.json, and each class's number of patches."""
    slide_indices = {s.file: index for index, s in enumerate(flatten_samples(slides.hospitals))}
    slide_metadata = {}
    counts = dict.fromkeys(selected, 0)
    for label, coords_by_slide in selected.items():
        for sample, coords in coords_by_slide.items():
            slide = slides.slides[sample.file]
            stem = slides.output_stems[sample.file]
            if label == UNLABELLED:
                stem = path_prefix = f"{slide_indices[sample.file]}_{stem}"
            else:
                path_prefix = f"{directory_names[label]}/{stem}/{stem}"
            slide_metadata[stem] = {
                "digest": sample.digest,
                "slide": sample.slide or slides.output_stems[sample.file],
                "patient": sample.patient,
            }
            side = slide.compute_patch_side(microns)
            for batch_coords, pixels in reader.read_patches(slide, coords, side, patch_pixels):
                for (x, y), patch in zip(batch_coords, pixels):
                    image = Image.fromarray(patch.permute(1, 2, 0).numpy())
                    with output.write_file(f"{path_prefix}_x{x}_y{y}.png") as partial_path:
                        image.save(partial_path, "PNG", compress_level=1)
                    counts[label] += 1
    return slide_metadata, counts
