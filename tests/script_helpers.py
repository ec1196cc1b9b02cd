"""Helpers for the tests of the scripts, the launcher and the modules that can be copied."""

import os
import subprocess
import sys

from helpers import ROOT, run_python, split_arguments

# For each script, arguments that its parser accepts. No file is opened during parsing.
REQUIRED_ARGUMENTS = {
    "train_da": "--source A --target B",
    "train_dg": "--source A B",
    "train_slide": "--source A --target B",
    "eval": "RUN --target B",
    "embed": "--target B",
    "export": "RUN",
    "sample_patches": "--target B",
    "reproduce": "--data DATA",
    "tables": "STUDY",
    "figures": "RUN",
}

# For each module that imports no other product module, a program that calls its main functions.
# ENCODER and PATCHES are the directories of the fixtures `encoder` and `patches`.
LEAF_PROGRAMS = {
    "lmmd": """
z = torch.randn(8, 4, requires_grad=True)
y = torch.arange(8) % 2
for backend in ("auto", "blocked", "plain"):
    lmmd.lmmd(z, y, z + 1, y, backend=backend).backward()
""",
    "lora": """
attention = torch.nn.ModuleDict({"qkv": torch.nn.Linear(4, 12)})
model = torch.nn.ModuleDict({"attn": attention})
lora.inject(model, rank=2)
attention["qkv"](torch.randn(3, 4)).sum().backward()
lora.merge(model)
""",
    "vit": """
assert vit.load(ENCODER)(torch.zeros(1, 3, 32, 32)).shape == (1, 48)
""",
    "abmil": """
logits, attention = abmil.ABMIL(4, 2)(torch.randn(5, 4))
assert logits.shape == (2,)
""",
    "data": """
for location in (PATCHES, PATCHES + "/patches.csv"):
    hospitals = data.read_dataset(location)
    data.encode_labels(hospitals["A"], data.find_classes(hospitals))
    assert data.open_image(hospitals["A"][0].file).size == (32, 32)
""",
}

ROBUST_PROGRAM = """
from robust import RobustAdapter, loops, probe, pseudo_labels, teacher

y = torch.arange(40) % 2
z_s = torch.randn(40, 6) + 3 * y[:, None]
z_t = torch.randn(40, 6) + 3 * y[:, None]
classifier = probe.fit_probe([z_s], [y], 2)
labels = pseudo_labels.estimate_pseudo_labels([z_s], [y], z_t)
p_t = teacher.compute_teacher_logits(classifier, z_t, labels).softmax(1)
assert loops.scale_invariant_lmmd(z_s, y, z_t, p_t).isfinite()
assert RobustAdapter(steps=2).fit(z_s, y, z_t).predict(z_t).shape == (40,)
"""


def run_with_copied_modules(program, directory):
    """Run `program` in `directory`, from which alone it can import the product's modules.

    Every other top-level name of the product is blocked, since an installation would provide some.
    Returns what `program` printed.
    """
    product_names = {path.stem for path in ROOT.glob("*.py")}
    product_names.update(path.parent.name for path in ROOT.glob("*/__init__.py"))
    product_names.add("pfm_lmmd")
    copied_names = {path.stem for path in directory.iterdir()}
    blocked_names = sorted(product_names - copied_names)
    prelude = f"import sys\nsys.modules.update(dict.fromkeys({blocked_names}))\nimport torch\n"
    return run_python("-B", "-c", prelude + program, cwd=directory)


def run_without_torch(command, stub_directory):
    """Run `python <command>`, in which importing torch exits with code 3. Return the process."""
    (stub_directory / "torch.py").write_text("raise SystemExit(3)")
    return subprocess.run(
        [sys.executable, *split_arguments([command])],
        env=os.environ | {"PYTHONPATH": str(stub_directory)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
