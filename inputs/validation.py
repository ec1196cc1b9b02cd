"""Reads every file once before long work starts, to find bad ones and to hash the rest."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from PIL import Image
from tqdm import tqdm

import data
from data import Hospitals, InputError, Sample
from runtime.distributed import print_on_rank_zero

MAX_DECODED_BYTES = 5e8  # of images that are cached, so that they are not decoded twice
MAX_SIZE_RATIO = 1.5  # between hospitals; scanners at one magnification differ by less

FailedFiles = dict[str, str]  # for each excluded sample's path, the reason


@dataclass
class ValidatedImages:
    hospitals: Hospitals  # with digests
    decoded_images: dict[str, Image.Image]  # by file; only as many as fit
    microns: dict[str, float]  # by hospital: its patches' median side, where that is known


def validate_images(hospitals: Hospitals) -> ValidatedImages:
    """Decode every patch, and hash its pixels.

    Raises InputError for the first bad one, or if the hospitals' patches differ in physical size.
    """
    decoded_images = {}
    sides: dict[str, list[float]] = {name: [] for name in hospitals}  # in microns
    remaining_bytes = MAX_DECODED_BYTES

    def hash_image(sample: Sample) -> str:
        nonlocal remaining_bytes
        image = data.open_image(sample.file)
        side = sample.microns or (sample.mpp or 0) * min(image.size)
        if side:
            sides[sample.hospital].append(side)
        if remaining_bytes > 0:
            remaining_bytes -= 4 * image.width * image.height  # Pillow pads RGB to 4 bytes
            decoded_images[sample.file] = image
        return hashlib.sha256(image.tobytes()).hexdigest()

    hashed, _ = validate_and_hash_files(hospitals, hash_image, exclude_invalid=False)
    microns = {name: median(values) for name, values in sides.items() if values}
    reject_different_sizes(microns)
    return ValidatedImages(hashed, decoded_images, microns)


def reject_different_sizes(microns: dict[str, float]) -> None:
    """`microns` holds the side of each hospital's patches. All are resized to the same pixels."""
    by_size = sorted(microns.items(), key=lambda item: item[1])
    if by_size and by_size[-1][1] > MAX_SIZE_RATIO * by_size[0][1]:
        (small_name, small), (large_name, large) = by_size[0], by_size[-1]
        raise InputError(
            f"the patches differ in size: {small:.4g} microns at {small_name}, and {large:.4g} at "
            f"{large_name} (mpp times a side in pixels). Cut them at one size, or correct mpp"
        )


def validate_and_hash_files(
    hospitals: Hospitals, compute_digest: Callable[[Sample], str], exclude_invalid: bool = True
) -> tuple[Hospitals, FailedFiles]:
    """The valid samples with their digests, and the others. `compute_digest` runs in threads.

    A sample is invalid if `compute_digest` raises InputError. That error is raised here unless
    `exclude_invalid` is set. Raises InputError if a hospital has no valid sample.
    """

    def try_hash(sample: Sample) -> Sample | InputError:
        try:
            return sample._replace(digest=compute_digest(sample))
        except InputError as error:
            return error

    samples = data.flatten_samples(hospitals)
    results = data.prefetch_in_threads(try_hash, samples)
    progress = tqdm(
        results, "validating", len(samples), leave=False, delay=2, unit="file", disable=None
    )
    valid: Hospitals = {name: [] for name in hospitals}
    failed: FailedFiles = {}
    for result, sample in zip(progress, samples):
        if isinstance(result, Sample):
            valid[sample.hospital].append(result)
        elif exclude_invalid:
            failed[sample.path] = str(result)
            print_on_rank_zero(f"excluded: {result}")
        else:
            raise result
    return exclude_failed(valid, failed), failed


def exclude_failed(hospitals: Hospitals, failed: FailedFiles) -> Hospitals:
    """Raises InputError if that leaves a hospital empty."""
    remaining = {}
    for name, samples in hospitals.items():
        remaining[name] = [sample for sample in samples if sample.path not in failed]
        if not remaining[name]:
            reasons = " ".join(list(failed.values())[:3])
            raise InputError(f"{name} has no usable file. {reasons}")
    return remaining


def require_all_classes(source_samples: Sequence[Sample], classes: Sequence[str]) -> None:
    """Raise InputError if excluding files has left a class without a source sample."""
    labels = {data.normalise_name(sample.label) for sample in source_samples}
    for name in classes:
        if data.normalise_name(name) not in labels:
            raise InputError(f"no source file of the class {name} could be used")
