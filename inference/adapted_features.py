"""Writes each slide's adapted features as an .h5 file that is laid out as its input is."""

import argparse
import glob
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import data
from data import InputError, Sample
from encoders.cached_encoder import require_finite_output
from encoders.precomputed_features import PREDICTION_CHUNK_ROWS, PrecomputedFeatures
from inputs.dataset import list_unlabelled_names
from inputs.discovery import find_hospitals
from inputs.feature_files import (
    H5_SUFFIXES,
    find_feature_key,
    load_content,
    open_h5,
    read_feature_file,
    validate_feature_files,
)
from inputs.feature_metadata import ADAPTER_ATTRIBUTE, UNSCORED_ATTRIBUTE
from inputs.leakage import find_unscored_files
from runtime.command import FilesExcludedError
from storage.files import hash_tensors
from storage.output_directory import OVERWRITE_HINT, OutputDirectory, lock_output_directory
from training.model import get_trainable_state_dict
from training.saved_run import open_saved_run

RUN_ATTRIBUTE = "pfm_lmmd_run"  # the name of the run's directory
INPUT_ATTRIBUTE = "pfm_lmmd_input"  # the SHA-256 of the frozen features


def write_adapted_features(args: argparse.Namespace) -> None:
    """Run embed.py --format h5. Raises InputError for bad input, or if --out holds other files."""
    run = open_saved_run(args.run, args) if args.run else None
    if run is None or not run.uses_feature_files:
        raise InputError("--format h5 needs a --run that was trained on feature files")
    directory = args.out or Path("adapted_features")
    if directory.suffix.lower() in H5_SUFFIXES:
        raise InputError(
            f"--format h5 writes a file for each slide, so --out {directory} must name a directory"
        )

    with lock_output_directory(directory, "adapted") as output:
        unlabelled_names = list_unlabelled_names(args)
        hospitals, _ = find_hospitals(
            args.data, args.target, ["features"], unlabelled_names, directory
        )
        names = choose_output_names(data.flatten_samples(hospitals))
        output.check_no_untracked_files(*map(glob.escape, names.values()))
        files = validate_feature_files(hospitals, run.config.features, cache_rows=False)
        samples = data.flatten_samples(files.hospitals)
        encoder = run.load_encoder(files)
        assert isinstance(encoder, PrecomputedFeatures)
        f = run.load_patch_model(encoder).f
        adapter_hash = hash_tensors(get_trainable_state_dict(f))[:16]
        outdated_names = list_outdated_files(
            output, adapter_hash, {names[s.file]: s.digest for s in samples}
        )
        if outdated_names and not args.overwrite:
            raise InputError(
                f"{directory / outdated_names[0]} is from another run or input. {OVERWRITE_HINT}"
            )
        output.remove_files(outdated_names)

        unscored_files = find_unscored_files(run.training_record, samples, "features")
        attributes = {ADAPTER_ATTRIBUTE: adapter_hash, RUN_ATTRIBUTE: args.run.resolve().name}
        for sample in tqdm(samples, "writing", unit="file", leave=False, delay=2, disable=None):
            with output.write_file(names[sample.file]) as path, open_h5(path, "w") as h5:
                copy_layout(sample.file, h5)
                write_features(sample.file, h5, f, encoder.device)
                h5.attrs.update(attributes | {INPUT_ATTRIBUTE: sample.digest})
                h5.attrs[UNSCORED_ATTRIBUTE] = int(sample.file in unscored_files)
    print(f"Saved the adapted features of {len(samples)} slides in {directory}")
    for failed_path, reason in files.failed.items():
        print(f"FAILED {failed_path}: {reason}")
    if files.failed:
        raise FilesExcludedError


def choose_output_names(samples: list[Sample]) -> dict[str, str]:
    """By file: its own name, with the suffix .h5. Raises InputError if two would be the same."""
    names = {sample.file: Path(sample.file).stem + ".h5" for sample in samples}
    first_samples: dict[str, Sample] = {}
    for sample in samples:
        first = first_samples.setdefault(names[sample.file].casefold(), sample)
        if first is not sample:
            raise InputError(
                f"{first.path} and {sample.path} would both be written as {names[sample.file]}. "
                "Rename one, or give each hospital its own --out"
            )
    return names


def list_outdated_files(
    output: OutputDirectory, adapter_hash: str, digests: dict[str, str]
) -> list[str]:
    """The files of another adapter, and those that would be replaced from another input.

    `digests` holds the input's digest for each name that will be written.
    """
    outdated_names = []
    for name in filter(output.is_tracked, list(output.hashes)):
        with open_h5(output.path / name) as h5:
            is_same_input = name not in digests or h5.attrs[INPUT_ATTRIBUTE] == digests[name]
            if h5.attrs[ADAPTER_ATTRIBUTE] != adapter_hash or not is_same_input:
                outdated_names.append(name)
    return outdated_names


def copy_layout(file: str, destination: h5py.File) -> None:
    """Copy everything in `file` but its features. For those of an .h5, create an empty array."""
    if file.lower().endswith(H5_SUFFIXES):
        with open_h5(file) as source:
            destination.attrs.update(source.attrs)
            feature_key = find_feature_key(source)
            for key in source:
                if key != feature_key:
                    source.copy(key, destination)
            features = source[feature_key]
            dtype = features.dtype if features.dtype.kind == "f" else np.float32
            destination.create_dataset(feature_key, features.shape, dtype)
            destination[feature_key].attrs.update(features.attrs)
    else:
        content, attributes = load_content(file)
        destination.attrs.update(attributes)
        if isinstance(content, dict) and "coords" in content:
            destination["coords"] = np.asarray(content["coords"])


@torch.no_grad()
def write_features(file: str, destination: h5py.File, f: nn.Module, device: torch.device) -> None:
    """Write f of the rows of `file`. Raises FloatingPointError if they overflow their type."""
    bag, _ = read_feature_file(file)
    z = torch.cat([f(chunk.to(device)).cpu() for chunk in bag.split(PREDICTION_CHUNK_ROWS)])
    key = find_feature_key(destination)
    features = destination[key] if key else destination.create_dataset("features", z.shape, "f4")
    adapted = z.numpy().astype(features.dtype.newbyteorder("="), copy=False)
    require_finite_output(torch.from_numpy(adapted))
    features[...] = adapted.reshape(features.shape)
