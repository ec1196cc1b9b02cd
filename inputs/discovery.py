"""Finds the files of the hospitals that a command names, and tells which kind they are."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import data
from data import Hospitals, InputError, Sample, flatten_samples
from runtime.distributed import print_on_rank_zero
from storage.files import JsonObject, read_json

MAX_TILED_PATCH_SIDE = 512  # px; a larger TIFF that looks like a scan is a slide
INSPECTED_TIFF_COUNT = 5  # opened to tell slides from patches


def find_hospitals(
    location: str | Path | None,
    names: Sequence[str] | None,
    kinds: Sequence[str],
    unlabelled_names: Sequence[str] = (),
    output_directory: Path | None = None,
) -> tuple[Hospitals, str]:
    """The hospitals' samples, and their kind, which is one of `kinds`. No file is decoded.

    `location` is a table or a directory, from which `names` are taken, or all hospitals if that is
    None. Without a `location`, each name is the path of a hospital's directory. The labels of
    `unlabelled_names` are dropped. Raises InputError if the files are missing, mixed or badly laid
    out, or if `output_directory` holds some of them.
    """
    available, titles = read_hospitals(location, names, kinds)
    names = names or titles
    is_table = location is not None and Path(location).is_file()
    if output_directory:
        roots = [location] if location else names
        reject_data_in_output(output_directory, available, roots, is_table)

    selected = data.select_hospitals(available, titles)
    selected = {title: add_sampling_metadata(samples) for title, samples in selected.items()}
    kind, skipped_files = detect_kind(flatten_samples(selected), kinds, is_table)
    hospitals = {}
    for name, title in zip(names, selected):
        samples = [sample for sample in selected[title] if sample.file not in skipped_files]
        if not samples:
            raise InputError(
                f"{title} has no {kind}, as the other hospitals have. "
                "List one kind of file in a table"
            )
        if name not in unlabelled_names and not is_table:
            data.validate_layout(find_hospital_directory(location, name, samples[0]), samples)
        if kind == "features" and not is_table:
            samples = remove_shared_directory_names(samples)
        if name in unlabelled_names:
            samples = [sample._replace(label="") for sample in samples]
        hospitals[title] = samples
    return hospitals, kind


def find_hospital_directory(location: str | Path | None, name: str, sample: Sample) -> Path:
    """As it is spelt on disk, which within `location` may differ from `name`."""
    if location is None:
        return Path(name)
    return Path(location, Path(sample.path).relative_to(location).parts[0])


def remove_shared_directory_names(samples: list[Sample]) -> list[Sample]:
    """A subdirectory that recurs in several classes, such as h5_files, is no slide."""
    class_counts = Counter(slide for slide, _ in {(s.slide, s.label) for s in samples})
    return [s._replace(slide="") if class_counts[s.slide] > 1 else s for s in samples]


def read_hospitals(
    location: str | Path | None, names: Sequence[str] | None, kinds: Sequence[str]
) -> tuple[Hospitals, list[str]]:
    """The hospitals that are available, and the titles of those in `names`."""
    skipped: list[Sample] = []
    try:
        if location is None:
            titles = choose_hospital_titles(names or [])
            return read_hospital_directories(names or [], titles, kinds, skipped), titles
        available = data.read_dataset(location, kinds, skipped)
        return available, list(names or sorted(available))
    finally:  # after an error too, since they may be why a hospital is empty
        if location and names:
            selected = {data.normalise_name(name) for name in names}
            skipped = [s for s in skipped if data.normalise_name(s.hospital) in selected]
        print_skipped_files(skipped, " or ".join(kinds))


def print_skipped_files(samples: Sequence[Sample], expected_kind: str) -> None:
    """Name every file, with a line for each directory."""
    names_by_directory = defaultdict(list)
    for sample in samples:
        directory, name = os.path.split(sample.path)
        names_by_directory[directory].append(name)
    for directory, names in names_by_directory.items():
        print_on_rank_zero(
            f"skipped {len(names)} files in {directory} that are not {expected_kind} "
            f"of a known format: {', '.join(names)}"
        )


def choose_hospital_titles(paths: Sequence[str]) -> list[str]:
    """Each directory's own name, or the paths as given if those names collide."""
    names = [Path(path).absolute().name for path in paths]
    are_distinct = len({data.normalise_name(name) for name in names}) == len(set(paths))
    return names if are_distinct else list(paths)


def read_hospital_directories(
    paths: Sequence[str], titles: Sequence[str], kinds: Sequence[str], skipped: list[Sample]
) -> Hospitals:
    hospitals = {}
    for path, title in zip(paths, titles):
        hospitals[title] = data.read_directory(Path(path), title, kinds, skipped)
        if not hospitals[title]:
            raise InputError(
                f"{path} is not a directory that holds {' or '.join(kinds)}. Give each hospital's "
                "path, or its name and --data. (The demo runs only if all are h1 to h6, "
                "and none exists.)"
            )
    return hospitals


def reject_data_in_output(
    output_directory: Path, hospitals: Hospitals, roots: Sequence[str | Path], is_table: bool
) -> None:
    """Later commands skip an output directory, so it may not be part of the data.

    It may enclose the data's root, as the demo's does.
    """
    output = output_directory.resolve()
    if is_table:
        is_below_root = Path(roots[0]).resolve().parent in output.parents
    else:
        is_below_root = any(output.is_relative_to(Path(root).resolve()) for root in roots)
    if not is_below_root:
        return
    prefix = os.path.join(os.path.abspath(output_directory), "")
    for sample in flatten_samples(hospitals):
        if sample.file.startswith(prefix):
            raise InputError(
                f"--out {output_directory} holds data, such as {sample.path}. "
                "Choose a directory of its own"
            )


# ---- Patches from sample_patches.py --------------------------------------------------------------


def add_sampling_metadata(samples: list[Sample]) -> list[Sample]:
    """Give each patch that sample_patches.py cut its size, slide, patient and exact class name."""
    read_cached_metadata = cache(read_sampling_metadata)
    result = []
    for sample in samples:
        match = re.fullmatch(r"(.*)_x\d+_y\d+\.png", os.path.basename(sample.file))
        # sampling.json is beside the patch, or above its <class>/<slide>/ directories.
        directories = Path(sample.file).parents[:3] if match else ()
        metadata = next(filter(None, map(read_cached_metadata, directories)), {})
        if match and match[1] in metadata.get("slides", {}):
            slide = metadata["slides"][match[1]]
            has_own_id = sample.slide not in ("", match[1])  # from a table
            sample = sample._replace(
                label=metadata.get("classes", {}).get(sample.label, sample.label),
                slide=sample.slide if has_own_id else slide.get("slide", match[1]),
                patient=sample.patient or slide["patient"],
                slide_digest=slide["digest"],
                microns=metadata["microns"],
            )
        result.append(sample)
    return result


def read_sampling_metadata(directory: Path) -> JsonObject:
    """The content of the sampling.json that sample_patches.py wrote there, or nothing."""
    path = directory / data.SAMPLING_FILENAME
    return read_json(path) if path.is_file() and b'"pfm-lmmd"' in path.read_bytes() else {}


def get_patch_microns(hospitals: Hospitals) -> float | None:
    """The side of the patches that sample_patches.py cut. Raises InputError if they differ."""
    examples = {s.microns: s.path for s in flatten_samples(hospitals) if s.microns}
    if len(examples) > 1:
        sizes = " and ".join(f"{size:g} microns ({path})" for size, path in examples.items())
        raise InputError(
            f"the patches differ in size: {sizes}. Cut them all with the same --microns"
        )
    return next(iter(examples), None)


# ---- Patches, slides or feature files ------------------------------------------------------------


def detect_kind(
    samples: Sequence[Sample], kinds: Sequence[str], is_table: bool
) -> tuple[str, set[str]]:
    """The most frequent kind of file, and the files of other kinds.

    A directory may hold thumbnails or sampled patches beside slides, or a slide beside patches.
    Raises InputError if a table mixes kinds, or if the kind is not one of `kinds`.
    """
    samples_by_kind = group_by_kind(samples, kinds)

    def rank_kind(kind: str) -> tuple[int, bool]:
        original_count = sum(not sample.slide_digest for sample in samples_by_kind[kind])
        # In a tie, .npy files lose: they may be the patches' masks.
        has_other_files = any(not s.file.endswith(".npy") for s in samples_by_kind[kind])
        return original_count, has_other_files

    kind = max(samples_by_kind, key=rank_kind)
    example = samples_by_kind.pop(kind)[0].path
    others = flatten_samples(samples_by_kind)
    if others and is_table:
        raise InputError(f"the table mixes {kind} ({example}) with other files ({others[0].path})")
    print_skipped_files(others, kind)
    if kind not in kinds:
        message = f"this needs {' or '.join(kinds)}, but the data lists {kind}: {example}."
        if kind == "slides" and "patches" in kinds:
            message += " sample_patches.py cuts patches from slides, and gives them their labels."
        raise InputError(message)
    return kind, {sample.file for sample in others}


def group_by_kind(samples: Sequence[Sample], kinds: Sequence[str]) -> dict[str, list[Sample]]:
    """By suffix. A TIFF may be a patch or a slide, and all TIFFs are taken for the same."""
    tiffs = [s for s in samples if data.has_suffix(s, "patches") and data.has_suffix(s, "slides")]
    are_tiffs_slides = "slides" in kinds
    if are_tiffs_slides and "patches" in kinds:
        are_tiffs_slides = any(is_slide(sample) for sample in tiffs[:INSPECTED_TIFF_COUNT])

    samples_by_kind: dict[str, list[Sample]] = {"slides": [], "features": [], "patches": []}
    for sample in samples:
        matching_kinds = [kind for kind in data.SUFFIXES if data.has_suffix(sample, kind)]
        if len(matching_kinds) > 1:
            kind = "slides" if are_tiffs_slides else "patches"
        else:
            kind = matching_kinds[0] if matching_kinds else kinds[0]
        samples_by_kind[kind].append(sample)
    return samples_by_kind


def is_slide(sample: Sample) -> bool:
    """Whether a TIFF is a whole slide and not a patch."""
    import tifffile  # only here, so that patches need no slide library

    try:
        with tifffile.TiffFile(sample.file) as tiff:
            page = tiff.pages.first
            side = max(page.imagewidth, page.imagelength)
            if side > data.MAX_PATCH_SIDE or len(tiff.pages) > 1:
                return True
            looks_like_scan = page.is_tiled or tiff.is_ome or sample.mpp is not None
            return side > MAX_TILED_PATCH_SIDE and looks_like_scan
    except (OSError, ValueError, IndexError):  # validation reports the file
        return False


def describe_samples(samples: Sequence[Sample], kind: str) -> str:
    """Such as `30 patches (20 normal, 10 tumour)`."""
    counts = data.count_classes(samples)
    parts = [f"{count} {label}" for label, count in counts.items()]
    unlabelled_count = len(samples) - sum(counts.values())
    if unlabelled_count:
        parts.append(f"{unlabelled_count} unlabelled")
    noun = "feature files" if kind == "features" else kind
    return f"{len(samples)} {noun} ({', '.join(parts)})"
