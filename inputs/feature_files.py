"""Feature files, one per slide, as TRIDENT, CLAM, STAMP and this product write them.

A file holds a bag: one row for each patch. No code in a file is run.
"""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

import data
import vit
from data import Hospitals, InputError, Sample
from inputs.feature_metadata import FileInfo, merge_feature_info, parse_attributes
from inputs.validation import FailedFiles, exclude_failed, validate_and_hash_files
from robust.probe import OUTLIER_RATIO, find_outliers
from runtime.distributed import print_on_rank_zero
from storage.run_config import FeatureInfo

if TYPE_CHECKING:
    import h5py

H5_SUFFIXES = (".h5", ".hdf5")
FEATURE_KEYS = ("features", "feats")
MAX_CACHED_BYTES = 7.5e8  # of whole bags that are cached from validation
# Training uses about ROWS_PER_HOSPITAL rows, within these limits for each slide.
ROWS_PER_HOSPITAL = 4096
MIN_ROWS_PER_SLIDE = 32
MAX_ROWS_PER_SLIDE = 256
READ_ERRORS = (
    *(OSError, EOFError, SafetensorError, UnpicklingError),
    *(RuntimeError, LookupError, ValueError, TypeError),
)

# ---- One file ------------------------------------------------------------------------------------


def read_feature_file(file: str) -> tuple[Tensor, FileInfo]:
    """The bag (N, d) in fp32, and what the file states about it.

    Raises InputError if the file is missing, corrupt, empty, or holds no bag.
    """
    if not os.path.isfile(file):
        raise InputError(f"{file} does not exist")
    try:
        content, attributes = load_content(file)
    except READ_ERRORS:
        raise InputError(
            f"{file} is corrupt, or holds more than arrays (no code in a file is run)"
        ) from None
    bag = extract_bag(content, file)
    try:
        return bag, parse_attributes(bag.shape[1], attributes)
    except ValueError as error:
        raise InputError(f"{file} has a malformed attribute: {error}") from None


def load_content(file: str) -> tuple[object, dict]:
    """An array or a dictionary of arrays, and the file's attributes."""
    if file.lower().endswith(".safetensors"):
        with safe_open(file, "pt") as reader:
            return {key: reader.get_tensor(key) for key in reader.keys()}, reader.metadata() or {}
    if file.lower().endswith((".pt", ".pth")):
        torch.serialization.add_safe_globals(vit.list_inert_globals())  # TRIDENT saves NumPy arrays
        return torch.load(file, "cpu", weights_only=True), {}
    if file.lower().endswith(".npy"):
        return np.load(file, allow_pickle=False), {}
    with open_h5(file) as h5:
        key = find_feature_key(h5)
        if key is None:
            return dict.fromkeys(h5), {}
        coords_attributes = h5["coords"].attrs if "coords" in h5 else {}
        return h5[key][()], {**h5.attrs, **coords_attributes, **h5[key].attrs}


def open_h5(path: str | Path, mode: str = "r") -> "h5py.File":
    """Without HDF5's file lock, which cluster file systems may lack."""
    import h5py  # only here, since it is slow to import

    return h5py.File(path, mode, locking=False)


def find_feature_key(h5: "h5py.File") -> str | None:
    return next((key for key in FEATURE_KEYS if key in h5), None)


def extract_bag(content: object, file: str) -> Tensor:
    only_coordinates = f"{file} holds coordinates alone. List the files that the encoder wrote"
    if isinstance(content, dict):
        if set(content) == {"coords"}:
            raise InputError(only_coordinates)
        keys = [key for key in content if key in FEATURE_KEYS or len(content) == 1]
        content = content[keys[0]] if keys else None
    if isinstance(content, np.ndarray) and content.dtype.kind in "fiu":
        dtype = np.float32 if content.dtype.kind == "f" else np.int64
        content = torch.from_numpy(content.astype(dtype, copy=False))

    if not isinstance(content, Tensor):
        raise InputError(
            f"{file} must hold one (patches, d) array, or name it `features` or `feats`"
        )
    if content.numel() == 0:
        raise InputError(f"{file} is empty: it has no patches, as when no tissue was found")
    if not content.is_floating_point() and content.shape[-1:] == (2,):
        raise InputError(only_coordinates)
    is_batch_of_one = content.ndim == 3 and len(content) == 1
    if content.ndim not in (1, 2) and not is_batch_of_one:
        raise InputError(f"{file} has the shape {tuple(content.shape)}, not (patches, d)")
    return content.detach().float().reshape(-1, content.shape[-1]).contiguous()


# ---- A cohort ------------------------------------------------------------------------------------


@dataclass
class ValidatedFeatures:
    hospitals: Hospitals  # the valid samples, with digests
    failed: FailedFiles
    info: FeatureInfo
    sampled_rows: dict[str, Tensor]  # by file: the rows to train on
    cached_bags: dict[str, Tensor]  # by file; only as many as fit


def validate_feature_files(
    hospitals: Hospitals, expected: FeatureInfo | None = None, cache_rows: bool = True
) -> ValidatedFeatures:
    """Read each file once: to validate it, to hash it, and to sample its rows for training.

    A bad file is excluded. Without `cache_rows`, no rows stay in memory. Raises InputError if the
    files disagree in what they state, among themselves or with a run's `expected`, or if a slide
    is listed in two formats.
    """
    info_by_file, magnitudes, sampled_rows, cached_bags = {}, {}, {}, {}
    remaining_bytes = MAX_CACHED_BYTES

    def hash_bag(sample: Sample) -> str:
        nonlocal remaining_bytes
        bag, info = read_feature_file(sample.file)
        if sample.encoder:
            info = replace(info, encoder=sample.encoder, slide_encoder="")
        info_by_file[sample.file] = info
        magnitudes[sample.file] = float(torch.stack(bag.aminmax()).abs().max())
        if not math.isfinite(magnitudes[sample.file]):
            raise InputError(f"{sample.file} has values that are not finite")
        if magnitudes[sample.file] == torch.finfo(torch.float16).max:
            raise InputError(f"{sample.file} has the value 65504, at which float16 overflows")
        digest = hashlib.sha256(bag.numpy().data).hexdigest()
        if not cache_rows:
            return digest
        rows = sample_rows(bag, digest, len(hospitals[sample.hospital]))
        sampled_rows[sample.file] = rows
        if bag.nbytes <= remaining_bytes:
            remaining_bytes -= bag.nbytes
            # A copy, since the bag may map its file and so hold it open.
            cached_bags[sample.file] = rows if len(rows) == len(bag) else bag.clone()
        return digest

    valid, failed = validate_and_hash_files(hospitals, hash_bag)
    reject_duplicate_formats(valid)
    for members in valid.values():
        members[:] = [s._replace(is_unscored=info_by_file[s.file].is_unscored) for s in members]
    samples = data.flatten_samples(valid)
    info_by_path: dict[str, FeatureInfo] = {"the run": expected} if expected else {}
    info = merge_feature_info(info_by_path | {s.path: info_by_file[s.file] for s in samples})
    failed |= find_overflowed_files(samples, magnitudes)
    return ValidatedFeatures(exclude_failed(valid, failed), failed, info, sampled_rows, cached_bags)


def find_overflowed_files(samples: Sequence[Sample], magnitudes: dict[str, float]) -> FailedFiles:
    """The files whose largest absolute value, in `magnitudes`, is far above the other files'."""
    failed = {}
    for index in find_outliers(torch.tensor([magnitudes[sample.file] for sample in samples])):
        sample = samples[index]
        failed[sample.path] = (
            f"{sample.file} has a value of magnitude {magnitudes[sample.file]:g}, over "
            f"{OUTLIER_RATIO} times the largest in most other files, as after an overflow"
        )
        print_on_rank_zero(f"excluded: {failed[sample.path]}")
    return failed


def sample_rows(bag: Tensor, digest: str, slide_count: int) -> Tensor:
    """Random rows of `bag`, seeded by its content, for a hospital with `slide_count` slides."""
    row_count = max(MIN_ROWS_PER_SLIDE, min(MAX_ROWS_PER_SLIDE, ROWS_PER_HOSPITAL // slide_count))
    indices = np.random.default_rng(int(digest, 16)).permutation(len(bag))[:row_count]
    return bag[np.sort(indices)]


def reject_duplicate_formats(hospitals: Hospitals) -> None:
    """CLAM and TRIDENT save each slide both as .h5 and as .pt."""
    first_samples: dict[tuple[str, str, str], Sample] = {}
    for sample in data.flatten_samples(hospitals):
        stem, suffix = os.path.splitext(os.path.basename(sample.file))
        first = first_samples.setdefault((sample.hospital, stem, sample.digest), sample)
        if not first.file.endswith(suffix):
            raise InputError(
                f"{first.path} and {sample.path} are one slide. "
                "List the files of one format in a table"
            )
