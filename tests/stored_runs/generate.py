"""Writes the archives that tests/test_stored_runs.py reads, with the code of earlier commits.

    PYTHONPATH=tests python tests/stored_runs/generate.py inputs 1 2   # everything
    PYTHONPATH=tests python tests/stored_runs/generate.py 2            # one format

Run it from the root of a clone that has the commits in COMMITS. Regenerate an archive only to add
to it: if a later release cannot open one, fix that release. New inputs invalidate every format.

inputs.tar.xz holds a random encoder, and simulated patches, slides and feature files.
format_<n>.tar.xz holds the outputs, and in commands.json the command that wrote each of them.

The commits run unmodified, except that:
- the working directory is written as NEUTRAL_PREFIX in every file;
- all but ABMIL_UNIT_COUNT units of each ABMIL layer start at zero, so that the weights compress;
- a run named unfinished_* is interrupted after its first checkpoint.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tarfile
import tempfile
import types
from pathlib import Path

import numpy as np
import tifffile
import timm
import torch
from helpers import ROOT, make_patch_image, randomise_parameters, write_table
from safetensors.torch import save_file

ARCHIVE_DIRECTORY = Path(__file__).absolute().parent
COMMITS = {1: "b3b1f2d", 2: "7a0fa33"}
NEUTRAL_PREFIX = "/stored"
ABMIL_UNIT_COUNT = 8
CLASSES = ("normal", "tumour")

# ---- Inputs --------------------------------------------------------------------------------------


def write_encoder(directory):
    model_args = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 4, "num_heads": 2}
    torch.manual_seed(0)
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **model_args)
    directory.mkdir()
    save_file(randomise_parameters(model).state_dict(), directory / "model.safetensors")
    preprocessing = {
        "input_size": [3, 32, 32],
        "crop_pct": 1.0,
        "mean": [0.7] * 3,
        "std": [0.2] * 3,
        "num_classes": 0,
    }
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": 0,
        "model_args": model_args,
        "pretrained_cfg": preprocessing,
    }
    (directory / "config.json").write_text(json.dumps(config))


def write_patches(directory, rng):
    """Hospitals A, B and C, with 8 patches of each class."""
    for hospital, tint in {"A": 0, "B": 12, "C": -12}.items():
        for label, class_name in enumerate(CLASSES):
            (directory / hospital / class_name).mkdir(parents=True)
            for index in range(8):
                image = make_patch_image(rng, label, tint)
                image.save(directory / hospital / class_name / f"{index}.png")


def write_slides(directory, rng):
    """Hospitals A and B, with 4 slides of 4 patches. A tumour slide's upper half is darker."""
    directory.mkdir()
    rows = []
    for hospital in "AB":
        for index in range(4):
            label = index % 2
            pixels = rng.normal((205, 120, 190), 18, (16, 16, 3))
            pixels[: 8 * label] -= (70, 50, 30)
            pixels = pixels.clip(0, 255).astype(np.uint8).repeat(8, 0).repeat(8, 1)
            filename = f"{hospital}{index}.tiff"
            options = {"resolution": (5000, 5000), "resolutionunit": "CENTIMETER"}  # 2 microns
            tifffile.imwrite(directory / filename, pixels, tile=(128, 128), **options)
            rows.append([filename, hospital, CLASSES[label]])
    write_table(directory / "slides.csv", rows)


def write_feature_files(directory, rng):
    """Hospitals A and B, with 4 files of 6 rows."""
    directory.mkdir()
    rows = []
    for hospital, shift in {"A": 0, "B": 0.5}.items():
        for index in range(4):
            label = index % 2
            features = torch.tensor(rng.normal(shift + label, 1, (6, 8)), dtype=torch.float32)
            filename = f"{hospital}{index}.safetensors"
            save_file({"features": features}, directory / filename)
            rows.append([filename, hospital, CLASSES[label]])
    write_table(directory / "bags.csv", rows)


def generate_inputs(directory):
    rng = np.random.default_rng(0)
    write_encoder(directory / "encoder")
    write_patches(directory / "patches", rng)
    write_slides(directory / "slides", rng)
    write_feature_files(directory / "bags", rng)
    write_archive("inputs", sorted(directory.iterdir()))


# ---- Outputs -------------------------------------------------------------------------------------


def list_commands(format_version):
    """Each command without its --out, by the name of its output directory, in the order to run."""
    hardware = "--device cpu"
    if format_version > 1:  # on a CPU, format 1 always used fp32, and stored "auto"
        hardware += " --precision fp32"
    training = f"--epochs 3 --batch-size 12 {hardware}"
    # This learning rate makes the adapter change the predictions by far more than rounding does.
    patches = f"--data patches --model encoder --rank 2 --lr-lora 0.003 {training}"
    patch_run = f"--run format_{format_version}/lora --weights encoder/model.safetensors"
    slides = f"--data slides/slides.csv --epochs 3 --lr 0.01 {hardware}"
    bags = f"--data bags/bags.csv {training}"
    study = f"reproduce.py --patches 16 --neighbours 5 {patches}"
    commands = {
        "lora": f"train_da.py --source A C --target B --recipe paper {patches}",
        "head": f"train_da.py --source A --target B --recipe paper --adapter head {patches}",
        "dg": f"train_dg.py --source A C --target B --recipe paper {patches}",
        "robust": f"train_da.py --source A --target B --recipe robust {patches}",
        "slide": f"train_slide.py --source A --target B {patch_run} {slides}",
        "study": f"{study} --protocols da --methods source-only lmmd --pairs A:B",
    }
    if format_version == 1:
        commands["dg"] = f"train_dg.py --source A C --target B {patches}"  # its only recipe
        return commands
    methods = "source-only head lmmd robust-source-only robust"
    return commands | {
        "study": f"{study} --protocols da dg --dg-sources 2 --methods {methods} --pairs A:B A+C:B",
        "features": f"train_da.py --source A --target B --recipe paper {bags}",
        "unfinished_paper": commands["lora"],
        "unfinished_robust": commands["robust"],
    }


def neutralise_paths(content):
    return content.replace(os.fsencode(Path.cwd()), NEUTRAL_PREFIX.encode())


def patch_format_1():
    sys.modules["simplejpeg"] = types.ModuleType("simplejpeg")  # no slide here is JPEG
    import runs

    write = runs.write
    runs.write = lambda path, content: write(path, neutralise_paths(content))


def patch_format_2():
    from training import batches, outputs

    write = outputs.Output.write
    outputs.Output.write = lambda self, name, content: write(self, name, neutralise_paths(content))
    save = batches.Batches.save

    def save_and_interrupt(self, output, *args):
        save(self, output, *args)
        if output.folder.name.startswith("unfinished_"):
            raise KeyboardInterrupt

    batches.Batches.save = save_and_interrupt


def patch_abmil():
    """The zeroed units get no gradient, so they stay zero."""
    from abmil import ABMIL

    initialise = ABMIL.__init__

    def initialise_sparsely(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        for parameter in self.f.parameters():
            parameter.data[ABMIL_UNIT_COUNT:] = 0
        for layer in (self.f.V, self.f.U, self.f.w):
            layer.weight.data[:, ABMIL_UNIT_COUNT:] = 0
            layer.weight.data *= 8  # so that the attention is not uniform

    ABMIL.__init__ = initialise_sparsely


def run_commands(format_version, code_directory, working_directory):
    """Run in a new process, since the commits' modules have the same names."""
    sys.path.insert(0, str(code_directory))
    os.chdir(working_directory)
    if format_version == 1:
        patch_format_1()
    else:
        patch_format_2()
    patch_abmil()
    commands = list_commands(format_version)
    for name, command in commands.items():
        sys.argv = [*command.split(), "--out", f"format_{format_version}/{name}"]
        expected_errors = [SystemExit] if name.startswith("unfinished_") else []
        with contextlib.suppress(*expected_errors):
            runpy.run_path(str(code_directory / sys.argv[0]), run_name="__main__")
    Path(f"format_{format_version}/commands.json").write_text(json.dumps(commands, indent=1))


def generate_outputs(format_version, directory):
    code_directory = directory / "code"
    working_directory = directory / "working"
    code_archive = directory / "code.tar"
    command = ["git", "archive", "--output", code_archive, COMMITS[format_version]]
    subprocess.run(command, cwd=ROOT, check=True)
    extract_archive(code_archive, code_directory)
    extract_archive(ARCHIVE_DIRECTORY / "inputs.tar.xz", working_directory)

    arguments = format_version, code_directory, working_directory
    process = multiprocessing.get_context("spawn").Process(target=run_commands, args=arguments)
    process.start()
    process.join()
    if process.exitcode != 0:
        sys.exit(f"the commands of format {format_version} exited with {process.exitcode}")
    name = f"format_{format_version}"
    write_archive(name, [working_directory / name])


# ---- Archives ------------------------------------------------------------------------------------


def extract_archive(path, directory):
    with tarfile.open(path) as archive:
        archive.extractall(directory, filter="data")


def write_archive(name, paths):
    """Every file gets modification time 0, and no owner."""

    def clear_metadata(member):
        member.mtime = 0
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(ARCHIVE_DIRECTORY / f"{name}.tar.xz", "w:xz") as archive:
        for path in paths:
            archive.add(path, path.name, filter=clear_metadata)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archives", nargs="+", choices=["inputs", *map(str, COMMITS)])
    for name in parser.parse_args().archives:
        with tempfile.TemporaryDirectory() as directory:
            if name == "inputs":
                generate_inputs(Path(directory))
            else:
                generate_outputs(int(name), Path(directory).resolve())


if __name__ == "__main__":
    main()
