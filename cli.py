"""The installed launcher: `pfm-lmmd train_da ...` runs `python train_da.py ...`."""

import ast
import importlib
import runpy
import sys
from pathlib import Path

TRAINING_SCRIPTS = ("train_da", "train_dg", "train_slide")
OTHER_SCRIPTS = ("eval", "embed", "export", "sample_patches", "reproduce", "tables", "figures")
SCRIPTS = TRAINING_SCRIPTS + OTHER_SCRIPTS
USAGE = f"""usage: pfm-lmmd SCRIPT [flags]
scripts: {", ".join(SCRIPTS)}
Each explains itself with --help."""


def validate_flags(script_path: Path) -> None:
    """Answer --help or a mistyped flag at once. A training script would import torch first."""
    arguments = importlib.import_module("runtime.arguments")
    command = importlib.import_module("runtime.command")
    docstring = ast.get_docstring(ast.parse(script_path.read_bytes()), clean=False)
    parse_args = getattr(arguments, f"parse_{script_path.stem}_args")
    command.run_command(lambda: parse_args(docstring))


def main() -> None:
    argument = sys.argv[1] if len(sys.argv) > 1 else ""
    name = argument.removesuffix(".py").replace("-", "_")
    if name not in SCRIPTS:
        print(USAGE)
        sys.exit(0 if argument in ("--help", "-h") else 2)
    script_path = Path(__file__).with_name(f"{name}.py")
    sys.path.insert(0, str(script_path.parent))  # the scripts import their siblings by plain names
    sys.argv = [script_path.name, *sys.argv[2:]]
    if name in TRAINING_SCRIPTS:
        validate_flags(script_path)
    runpy.run_path(str(script_path), run_name="__main__")


if __name__ == "__main__":
    main()
