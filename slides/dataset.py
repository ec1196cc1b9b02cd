"""Validated slides or feature files. One that cannot be used is excluded from the others."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

import data
from data import Hospitals, InputError, Sample, flatten_samples
from inputs.feature_files import ValidatedFeatures, validate_feature_files
from inputs.validation import FailedFiles, exclude_failed, validate_and_hash_files
from runtime import distributed
from slides import reader
from storage.run_config import FeatureInfo

# A slide is too large to hash whole, so its digest covers pieces from all over the file.
HASHED_PIECE_COUNT = 64
HASHED_PIECE_BYTES = 2**16
MAX_STEM_LENGTH = 150


@dataclass
class SlideDataset:
    hospitals: Hospitals  # the samples that can be used; it shrinks when one fails later
    failed: FailedFiles
    listed: Hospitals  # both of those
    slides: dict[str, reader.Slide]  # by file; empty for feature files
    features: ValidatedFeatures | None  # None for slides
    output_stems: dict[str, str]  # by file: a unique name for the slide's outputs


def validate_slides(
    hospitals: Hospitals, kind: str = "slides", expected_features: FeatureInfo | None = None
) -> SlideDataset:
    """Open and hash every slide, or validate every feature file if that is their `kind`."""
    slides: dict[str, reader.Slide] = {}

    def open_and_hash_slide(sample: Sample) -> str:
        slides[sample.file] = reader.open_slide(sample.file, sample.mpp)
        return hash_slide(slides[sample.file])

    features = None
    if kind == "features":
        features = validate_feature_files(hospitals, expected_features)
        valid, failed = features.hospitals, features.failed
    else:
        valid, failed = validate_and_hash_files(hospitals, open_and_hash_slide)

    repeated_paths = find_repeated_dicom_files(flatten_samples(valid), slides)
    valid = exclude_failed(valid, dict.fromkeys(repeated_paths, ""))
    hashed_samples = {sample.file: sample for sample in flatten_samples(valid)}
    listed = {
        name: [hashed_samples.get(s.file, s) for s in samples if s.path not in repeated_paths]
        for name, samples in hospitals.items()
    }
    stems = choose_output_stems(flatten_samples(listed))
    return SlideDataset(valid, failed, listed, slides, features, stems)


def hash_slide(slide: reader.Slide) -> str:
    size = os.path.getsize(slide.path)
    digest = hashlib.sha256(f"{size} {slide.quickhash} {slide.mpp}".encode())
    with open(slide.path, "rb") as file:
        for start in range(0, size, max(HASHED_PIECE_BYTES, size // HASHED_PIECE_COUNT)):
            file.seek(start)
            digest.update(file.read(HASHED_PIECE_BYTES))
    return digest.hexdigest()


def find_repeated_dicom_files(
    samples: Sequence[Sample], slides: dict[str, reader.Slide]
) -> set[str]:
    """The paths of all but the first file of each DICOM series, which is one slide."""
    first_samples: dict[str, Sample] = {}
    repeated_paths = set()
    for sample in samples:
        series = slides[sample.file].series if sample.file in slides else None
        if not series:
            continue
        first = first_samples.setdefault(series, sample)
        has_same_label = data.normalise_name(first.label) == data.normalise_name(sample.label)
        if first.hospital != sample.hospital or not has_same_label:
            raise InputError(
                f"{first.path} and {sample.path} are one DICOM slide, "
                "but differ in hospital or label"
            )
        if sample.path != first.path:
            repeated_paths.add(sample.path)
    return repeated_paths


def choose_output_stems(samples: Sequence[Sample]) -> dict[str, str]:
    """Each file's stem, followed by a hash of its path if two slides share that stem."""
    stems = {s.file: Path(s.file).stem[:MAX_STEM_LENGTH].lstrip(".") for s in samples}
    counts = Counter(data.normalise_name(stem) for stem in stems.values())
    for sample in samples:
        if counts[data.normalise_name(stems[sample.file])] > 1:
            stems[sample.file] += "-" + hashlib.sha256(os.fsencode(sample.path)).hexdigest()[:8]
    return stems


def process_slides(
    dataset: SlideDataset, process: Callable[[Sample], None], samples: Sequence[Sample], title: str
) -> None:
    """Call `process` on each sample, and exclude from `dataset` those that raise InputError.

    Under torchrun, every process must call this, and each takes its shard.
    """
    failed = {}
    shard = distributed.shard_tasks(samples)
    is_quiet = distributed.get_rank() > 0 or None  # None is quiet off a terminal
    for sample in tqdm(shard, title, unit="slide", leave=False, delay=1, disable=is_quiet):
        try:
            process(sample)
        except InputError as error:
            failed[sample.path] = str(error)
    failures = [pair for part in distributed.gather_values(failed) for pair in part.items()]
    for path, reason in sorted(failures):
        dataset.failed[path] = reason
        distributed.print_on_rank_zero(f"excluded: {reason}")
    dataset.hospitals = exclude_failed(dataset.hospitals, dataset.failed)
