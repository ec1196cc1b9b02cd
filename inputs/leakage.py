"""Records what a model was trained on, as hashes, so that a test on the same data is detected."""

import hashlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import data
from data import InputError, Sample
from runtime.distributed import print_on_rank_zero
from storage.files import JsonObject

# The content of trained_on.json. Its keys are hospitals, kinds, content, patients and slides, and
# for a run that stored no hashes, folders. TARGET_KEYS describe the cases of --target-labels.
TrainingRecord = dict[str, list[str]]

# Ids that different slides share: such as 7 or slide_07, and the file names in our feature cache.
GENERIC_SLIDE_ID_PATTERN = r"[a-z]*[ _-]?\d{0,4}|[0-9a-f]{20}"
DIGEST_LENGTH = 16
TARGET_KEYS = ("target_content", "target_patients", "target_slides")
OVERLAP_WARNINGS = {
    "copies": "are copies of source data",
    "shared_slides": "come from slides that the sources have too",
}


def hash_id(identifier: str) -> str:
    """Recognises a patient or slide without storing its id."""
    return hashlib.sha256(data.normalise_name(identifier).encode()).hexdigest()[:12]


def hash_slide_id(sample: Sample, kind: str) -> str:
    """Empty if the sample has no slide id that is specific enough to compare."""
    name = sample.slide
    if not name and kind != "patches":
        name = Path(sample.file).stem
    is_generic = re.fullmatch(GENERIC_SLIDE_ID_PATTERN, data.normalise_name(name))
    return "" if is_generic else hash_id(name)


def build_training_record(
    samples: Sequence[Sample], kind: str, earlier: TrainingRecord | None = None
) -> TrainingRecord:
    """The record of the labelled `samples`, joined with an `earlier` one."""
    samples = [sample for sample in samples if sample.label]
    kinds = {kind}  # the kinds of file whose content the record can recognise
    if any(sample.slide_digest for sample in samples):
        kinds.add("slides")
    digests = [digest for sample in samples for digest in (sample.digest, sample.slide_digest)]
    entries = {
        "hospitals": {data.normalise_name(sample.hospital) for sample in samples},
        "kinds": kinds,
        "content": {digest[:DIGEST_LENGTH] for digest in digests},
        "patients": {hash_id(sample.patient) for sample in samples if sample.patient},
        "slides": {hash_slide_id(sample, kind) for sample in samples},
    }
    for key, values in (earlier or {}).items():
        if key in entries or key in TARGET_KEYS:
            entries.setdefault(key, set()).update(values)
    return {key: sorted(values - {""}) for key, values in entries.items()}


def record_target_labels(
    samples: Sequence[Sample], labelled_files: Collection[str], kind: str
) -> TrainingRecord:
    """The entries for the target's `labelled_files`, with all `samples` of their patients."""
    cases = [sample for sample in samples if sample.file in labelled_files]
    if not cases:
        return {}
    slides = {sample.slide for sample in cases} - {""}
    groups = {sample.group for sample in cases}
    related = [sample for sample in samples if sample.group in groups or sample.slide in slides]
    digests = [digest for sample in related for digest in (sample.digest, sample.slide_digest)]
    entries = [
        {digest[:DIGEST_LENGTH] for digest in digests},
        {hash_id(sample.patient) for sample in related if sample.patient},
        set().union(*(hash_target_slide_ids(sample, kind) for sample in related)),
    ]
    return {key: sorted(values - {""}) for key, values in zip(TARGET_KEYS, entries)}


def find_unscored_files(record: TrainingRecord, samples: Sequence[Sample], kind: str) -> set[str]:
    """The files of the cases that training saw through --target-labels, and of their patients."""
    content, patients, slides = (set(record.get(key, [])) for key in TARGET_KEYS)

    def is_recorded(sample: Sample) -> bool:
        digests = sample.digest[:DIGEST_LENGTH], sample.slide_digest[:DIGEST_LENGTH]
        if not content.isdisjoint(digests) or hash_id(sample.patient) in patients:
            return True
        return not slides.isdisjoint(hash_target_slide_ids(sample, kind))

    return {
        sample.file for sample in samples if sample.is_unscored or (content and is_recorded(sample))
    }


def hash_target_slide_ids(sample: Sample, kind: str) -> set[str]:
    """Within one hospital, even a generic slide id identifies its slide."""
    local_id = hash_id(f"{sample.hospital}/{sample.slide}") if sample.slide else ""
    return {hash_slide_id(sample, kind), local_id} - {""}


def remove_labels(samples: Sequence[Sample], files: Collection[str]) -> list[Sample]:
    return [sample._replace(label="") if sample.file in files else sample for sample in samples]


def compare_with_training_data(
    record: TrainingRecord, samples: Sequence[Sample], kind: str, match_name: bool = False
) -> JsonObject:
    """A hospital's `role`, and its number of `copies` and `shared_slides` if it has any.

    Set `match_name` if the hospital was named in --data: a directory's own name, such as `train`,
    identifies nothing. Raises InputError if a target shares a patient with the training data.
    """
    content = set(record.get("content", []))
    patients = set(record.get("patients", []))
    slides = set(record.get("slides", []))
    directories = record.get("folders", [])

    counts = {"copies": 0, "shared_slides": 0}
    for sample in samples:
        is_in_directory = any(Path(sample.file).is_relative_to(path) for path in directories)
        if sample.digest[:DIGEST_LENGTH] in content or is_in_directory:
            counts["copies"] += 1
        elif (
            sample.slide_digest[:DIGEST_LENGTH] in content or hash_slide_id(sample, kind) in slides
        ):
            counts["shared_slides"] += 1
    shared_patients = [s for s in samples if s.patient and hash_id(s.patient) in patients]

    if counts["copies"] == len(samples):
        return {"role": "source"}
    if match_name and data.normalise_name(samples[0].hospital) in record["hospitals"]:
        can_compare_content = kind in record.get("kinds", [])
        if any(counts.values()) or shared_patients or not can_compare_content:
            return {"role": "source"}
    if shared_patients:
        raise InputError(
            f"patient {shared_patients[0].patient} ({shared_patients[0].path}) is also among the "
            "sources, which inflates the scores. Remove one side; if they are two people, "
            "give them different ids"
        )
    return {"role": "target"} | {key: count for key, count in counts.items() if count}


def compare_target(record: TrainingRecord, samples: Sequence[Sample], kind: str) -> JsonObject:
    """`compare_with_training_data` for a hospital named in --target. Prints any overlap."""
    metadata = compare_with_training_data(record, samples, kind)
    if metadata["role"] == "source":
        metadata = {"role": "target", "copies": len(samples)}
    warning = describe_overlap(metadata)
    if warning:
        print_on_rank_zero(f"{samples[0].hospital}: n = {len(samples)}{warning}")
    return metadata


def describe_overlap(metadata: JsonObject) -> str:
    """Clauses that each start with a semicolon; empty if there is no overlap."""
    return "".join(
        f"; {metadata[key]} {text}, which inflates the scores"
        for key, text in OVERLAP_WARNINGS.items()
        if key in metadata
    )
