"""The sources and targets of one command, with their classes."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import data
from data import Hospitals
from inputs import demo, discovery
from runtime import distributed
from runtime.config import Settings
from storage.output_directory import OutputDirectory
from storage.run_config import RunConfig


@dataclass(frozen=True)
class Dataset:
    hospitals: Hospitals  # every listed sample, valid or not
    kind: str  # patches, slides or features
    sources: list[str]
    targets: list[str]
    classes: list[str]
    is_simulated: bool
    location: str | None  # --data, as an absolute path
    directories: list[str]  # the hospitals' names, as absolute paths; for use without --data
    is_unlabelled: bool  # --unlabelled


def load_dataset(
    args: argparse.Namespace,
    kinds: Sequence[str],
    output: OutputDirectory,
    classes: list[str] | None = None,
    allow_demo: bool = True,
) -> Dataset:
    """Find the hospitals of --source and --target, and print their sizes.

    `classes` defaults to the sources'. If the names are the demo's, its files are written in
    `output`. Raises InputError for missing files and for a label that is not a class.
    """
    source_names = getattr(args, "source", [])
    names = [*source_names, *args.target]
    location = args.data
    is_simulated = allow_demo and location is None and demo.is_requested(names)
    if is_simulated:
        location = write_demo(output, names, kinds)
    hospitals, kind = discovery.find_hospitals(
        location, names, kinds, list_unlabelled_names(args), output.path
    )
    sources = list(hospitals)[: len(source_names)]
    targets = list(hospitals)[len(source_names) :]
    for name, samples in hospitals.items():
        role = "source" if name in sources else "target"
        distributed.print_on_rank_zero(
            f"{role} {name}: {discovery.describe_samples(samples, kind)}"
        )

    classes = classes or data.find_classes({name: hospitals[name] for name in sources})
    data.encode_labels(data.flatten_samples(hospitals), classes)  # rejects a misspelt class
    return Dataset(
        hospitals=hospitals,
        kind=kind,
        sources=sources,
        targets=targets,
        classes=classes,
        is_simulated=is_simulated,
        location=os.path.abspath(location) if location else None,
        directories=[os.path.abspath(name) for name in names],
        is_unlabelled=args.unlabelled,
    )


def list_unlabelled_names(args: argparse.Namespace) -> list[str]:
    return args.target if args.unlabelled else []


def write_demo(output: OutputDirectory, names: Sequence[str], kinds: Sequence[str]) -> Path:
    """Simulate the hospitals on rank 0, and return their location."""
    location = output.path
    if distributed.get_rank() == 0:
        write_files = demo.write_patches if "patches" in kinds else demo.write_slides
        location = write_files(output, names)
        print(f"Demo: there are no such directories, so the hospitals are simulated, in {location}")
    return distributed.broadcast_value(location)


def read_settings(args: argparse.Namespace, defaults: Settings, dataset: Dataset) -> Settings:
    """The flags that were given, over the demo's encoder if it is the demo, over `defaults`."""
    if dataset.is_simulated:
        defaults = defaults.apply_values(demo.SETTINGS)
    return defaults.apply_args(args)


def build_run_config(kind: str, dataset: Dataset, settings: Settings) -> RunConfig:
    """What a config says of `dataset`. The caller adds the fingerprint and the encoder."""
    return RunConfig(
        kind=kind,
        sources=dataset.sources,
        targets=dataset.targets,
        classes=dataset.classes,
        simulated=dataset.is_simulated,
        location=dataset.location,
        folders=dataset.directories,
        unlabelled=dataset.is_unlabelled,
        settings=settings,
        encoder=None,
    )
