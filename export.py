"""Save a run for other libraries.

    python export.py RUN --out DIR

    DIR/model.safetensors, config.json   the encoder with LoRA merged, for timm or transformers
    DIR/classifier.safetensors           g: `weight` and `bias`, with the classes in its metadata
    DIR/peft/                            LoRA alone, for PeftModel.from_pretrained on the base model

The base model's licence applies to the result. UNI's and CONCH's forbid redistributing it.
"""

from runtime.arguments import parse_export_args
from runtime.command import run_command


def main() -> None:
    args = parse_export_args(__doc__)
    from inference.export import export_run  # it loads torch, which --help need not wait for

    export_run(args)


if __name__ == "__main__":
    run_command(main)
