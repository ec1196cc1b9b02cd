"""Writes frozen or adapted embeddings, with their paths, as a .npz file."""

import argparse
import os
import zipfile
from pathlib import Path

import numpy as np
from torch import nn

import data
from data import InputError
from encoders import embedding_source
from inputs.dataset import list_unlabelled_names
from inputs.discovery import find_hospitals
from runtime.config import Settings
from storage.files import acquire_lock, write_atomically
from storage.output_directory import OVERWRITE_HINT
from training.saved_run import open_saved_run


def write_embeddings(args: argparse.Namespace) -> None:
    """Run embed.py. Raises InputError for bad input, or if --out must not be replaced."""
    path = args.out or Path("embeddings.npz")
    if os.path.lexists(path) and not is_embedding_file(path):
        raise InputError(
            f"{path} exists, and is never replaced: it is not from embed.py, or it has changed "
            "since it was written. Move it, or choose another --out"
        )
    if path.suffix.lower() not in (".npz", ""):
        raise InputError(
            f"--out {path} must end in .npz. For .h5 files, pass --format h5 and a directory"
        )
    if path.exists() and not args.overwrite:
        raise InputError(f"{path} exists. {OVERWRITE_HINT}")
    run = open_saved_run(args.run, args) if args.run else None
    kind = "features" if run and run.uses_feature_files else "patches"
    settings = embedding_source.disable_token_cache(Settings().apply_args(args))
    embedding_source.validate_settings(settings, kind)
    hospitals, _ = find_hospitals(args.data, args.target, [kind], list_unlabelled_names(args))

    with acquire_lock(path.with_name(f".{path.name}.lock"), path):
        files = embedding_source.validate_files(
            hospitals, kind, run.config.features if run else None
        )
        failed = embedding_source.get_failed_files(files)
        if failed:
            raise InputError(
                f"cannot read {len(failed)} feature files: {', '.join(failed)}. "
                "Fix them, or remove them from the input"
            )
        f: nn.Module = nn.Identity()
        if run:
            encoder = run.load_encoder(files)
            f = run.load_patch_model(encoder).f
        else:  # in fp32 on a CPU, so that the result equals other libraries'
            encoder = embedding_source.load_embedding_source(
                files, settings, prefer_fp32_on_cpu=True
            )

        samples = data.flatten_samples(files.hospitals)
        (z,) = encoder.predict_samples([f], samples)
        with write_atomically(path) as partial_path:
            save_embeddings(partial_path, z.cpu().numpy(), samples)
    print(f"Saved {tuple(z.shape)} embeddings in {path}, from {encoder}")


def save_embeddings(path: Path, z: np.ndarray, samples: list[data.Sample]) -> None:
    with path.open("wb") as file:
        np.savez(
            file,
            z=z,
            path=[sample.path for sample in samples],
            hospital=[sample.hospital for sample in samples],
            label=[sample.label for sample in samples],
        )
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = compute_signature(archive)


def compute_signature(archive: zipfile.ZipFile) -> bytes:
    """What embed.py stores as the archive's comment, in place of a manifest."""
    checksums = [(member.filename, member.CRC) for member in archive.infolist()]
    return f"pfm-lmmd {checksums}".encode()


def is_embedding_file(path: Path) -> bool:
    """Whether embed.py wrote it, and it has not changed since."""
    if path.is_symlink() or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.comment == compute_signature(archive) and archive.testzip() is None
