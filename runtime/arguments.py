"""Each command's flags. This file imports no torch, so that `--help` answers at once.

Each `parse_<script>_args` takes the script's docstring, and raises UsageError for invalid values.
"""

import argparse
import importlib
from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Literal

from runtime import config, study_options
from runtime.command import UsageError
from runtime.config import ENCODER_SETTINGS, HARDWARE_SETTINGS, SETTING_NAMES, Settings

MAX_FLAG_VALUE = 2**40  # of any number; it also rejects inf
LOAD_ARGUMENT_NAMES = {"name", "weights", "img_size", "spec"}  # of vit.load, so not valid in --spec
MOVED_WEIGHTS_HELP = {"weights": "the run's base weights, if they have moved; default: as stored"}


class StoreOrExtend(argparse.Action):
    """argparse's `store`, except that a repeated flag with a list of values drops none of them."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest, self.default)
        if isinstance(values, list) and earlier is not self.default:
            if self.nargs == 1:
                raise argparse.ArgumentError(self, "it takes one value, but is given twice")
            values = [*earlier, *values]
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that checks lower bounds, and makes flags of the fields of Settings."""

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self.register("action", None, StoreOrExtend)  # the default action
        self.minimums: dict[str, float] = {}

    def add_settings(
        self,
        names: Sequence[str],
        defaults: Settings = config.DA_DEFAULTS,
        help_texts: dict[str, str] | None = None,
    ) -> None:
        """Add a flag for each of `names`. One that is not given is absent from the result."""
        group = self.add_argument_group("settings")
        for setting in fields(Settings):
            if setting.name in names:
                options = build_flag_options(setting, defaults, help_texts or {})
                if "minimum" in options:
                    self.minimums[setting.name] = options.pop("minimum")
                group.add_argument(format_flag(setting.name), default=argparse.SUPPRESS, **options)

    def add_number(
        self,
        name: str,
        default: float | list[int] | None,
        minimum: float,
        help_text: str,
        number_type: type = int,
    ) -> None:
        """Add a numeric flag. If `default` is a list, it takes one or more values."""
        self.minimums[name] = minimum
        flag = format_flag(name)
        if isinstance(default, list):
            self.add_argument(flag, type=number_type, default=default, help=help_text, nargs="+")
        else:
            self.add_argument(flag, type=number_type, default=default, help=help_text)

    def add_switch(self, flag: str, help_text: str) -> None:
        self.add_argument(flag, action="store_true", help=f"{help_text}; default: off")

    def add_input_flags(
        self, target_help: str, target_count: Literal[1, "+"] = "+", required: bool = True
    ) -> None:
        self.add_argument(
            "--data",
            help="a directory <hospital>/<label>/<file>, or a table; "
            "default: each hospital's name is the path of its directory",
        )
        self.add_argument(
            "--target", nargs=target_count, required=required, default=[], help=target_help
        )
        self.add_switch("--unlabelled", "ignore the targets' labels or directory names")

    def add_output_flags(self, default: str) -> None:
        self.add_argument("--out", type=Path, help=f"where to write; default: {default}")
        self.add_switch("--overwrite", "replace what an earlier command wrote there")

    def parse_and_validate(self, extra_modules: Sequence[str] = ()) -> argparse.Namespace:
        """`extra_modules` are those of the `paper` extra that the command needs."""
        args = self.parse_args()
        for module in extra_modules:
            require_module(module)
        for name, minimum in self.minimums.items():
            validate_number(name, getattr(args, name, None), minimum)
        spec = getattr(args, "spec", {})
        if not isinstance(spec, dict) or not LOAD_ARGUMENT_NAMES.isdisjoint(spec):
            raise UsageError(
                '--spec must be a JSON object with fields of vit.Spec, such as {"heads": 16}'
            )
        if "steps" in args and ("epochs" in args or getattr(args, "recipe", None) == "paper"):
            raise UsageError(
                "--steps is the robust recipe's length, "
                "so it cannot be combined with --epochs or --recipe paper"
            )
        return args


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build_flag_options(setting: Field, defaults: Settings, help_texts: dict[str, str]) -> dict:
    """The keywords of `add_argument` for a field of Settings, and its `minimum` if it has one."""
    options = dict(setting.metadata)
    options["help"] = help_texts.get(setting.name, options["help"])
    default = getattr(defaults, setting.name)
    if default is False:
        options["action"] = "store_true"
        options["help"] += "; default: off"
    elif default is not None:
        options["type"] = type(default)
        options["help"] += f"; default: {default}"
    return options


def require_module(name: str) -> None:
    try:
        importlib.import_module(name)
    except ImportError:
        raise UsageError(
            f'this needs {name}, of the `paper` extra. In the repository: pip install ".[paper]"'
        ) from None


def validate_number(name: str, value: float | list[float] | None, minimum: float) -> None:
    if value is None:
        return
    numbers = value if isinstance(value, list) else [value]
    if not all(minimum <= number < MAX_FLAG_VALUE for number in numbers):
        raise UsageError(
            f"{format_flag(name)} must be a finite number, at least {minimum}; got {value}"
        )


def reject_robust_ramp(args: argparse.Namespace) -> None:
    if getattr(args, "lam_schedule", None) == "ramp" and getattr(args, "recipe", None) != "paper":
        raise UsageError(
            "--lam-schedule ramp needs --recipe paper. The robust recipe's lambda is constant"
        )


# ---- The commands --------------------------------------------------------------------------------


def parse_train_da_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    help_texts = {
        "steps": "the length of the robust recipe (not in the paper); "
        f"{config.ROBUST_LORA_STEPS} with LoRA unless given",
        "lr_lora": "initial learning rate of LoRA (paper); "
        f"{config.ROBUST_LORA_LR} in the robust recipe unless it or --epochs is given",
    }
    parser.add_settings(SETTING_NAMES, help_texts=help_texts)
    parser.add_argument("--source", nargs="+", required=True, help="labelled hospitals (required)")
    parser.add_argument(
        "--target-labels",
        type=Path,
        nargs="+",
        default=[],
        metavar="TABLE",
        help="labels of the target to train on, which are never scored: "
        "a column label, and one of path, slide and patient; default: none",
    )
    parser.add_input_flags("the hospital to adapt to; its labels are only scored (required)", 1)
    parser.add_output_flags("runs/da_<sources>_to_<target>")
    args = parser.parse_and_validate()
    reject_robust_ramp(args)
    settings = Settings().apply_args(args)
    ignores_labels = settings.recipe == "paper" or settings.adapter == "none" or settings.lam == 0
    if args.target_labels and ignores_labels:
        raise UsageError(
            "--recipe paper, --adapter none and --lam 0 train on no target labels, "
            "so they cannot be combined with --target-labels"
        )
    return args


def parse_train_dg_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    lam_help = (
        f"the weight of LMMD (paper); {config.ROBUST_DG_LAM} in the robust recipe unless given"
    )
    parser.add_settings(SETTING_NAMES, config.DG_DEFAULTS, {"lam": lam_help})
    parser.add_argument(
        "--source", nargs="+", required=True, help="two or more labelled hospitals (required)"
    )
    parser.add_input_flags("hospitals to score afterwards; default: none", required=False)
    parser.add_output_flags("runs/dg_<sources>_to_<targets>")
    args = parser.parse_and_validate()
    reject_robust_ramp(args)
    if len(args.source) < 2:
        raise UsageError(
            "generalisation needs at least two sources. "
            "With one source and a target, use train_da.py"
        )
    return args


def parse_train_slide_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    parser.add_settings(
        (*ENCODER_SETTINGS, "epochs", "lr", "seed", *HARDWARE_SETTINGS),
        config.ABMIL_DEFAULTS,
        {"epochs": "ABMIL's epochs (paper)", "lr": "ABMIL's initial learning rate (paper)"},
    )
    parser.add_argument("--source", nargs="+", required=True, help="labelled hospitals (required)")
    parser.add_argument(
        "--run", type=Path, help="a run of train_da.py or train_dg.py; default: the frozen encoder"
    )
    parser.add_argument(
        "--features",
        type=Path,
        help="the feature cache, which runs can share; default: <out>/features",
    )
    parser.add_input_flags("the hospitals to predict (required)")
    parser.add_output_flags("runs/slide_<sources>_to_<targets>")
    return parser.parse_and_validate()


def parse_eval_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    parser.add_settings(("weights", *HARDWARE_SETTINGS), help_texts=MOVED_WEIGHTS_HELP)
    parser.add_argument("run", type=Path, help="the directory of a finished run")
    parser.add_argument(
        "--features", type=Path, help="for slides, the feature cache; default: <out>/features"
    )
    parser.add_input_flags("the hospitals to predict (required)")
    parser.add_output_flags("<run>/eval_<targets>")
    return parser.parse_and_validate()


def parse_embed_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    parser.add_settings((*ENCODER_SETTINGS, *HARDWARE_SETTINGS))
    parser.add_argument(
        "--run", type=Path, help="a run of train_da.py or train_dg.py; default: the frozen --model"
    )
    parser.add_input_flags("the hospitals to embed (required)")
    parser.add_argument(
        "--format",
        choices=("npz", "h5"),
        default="npz",
        help="one file with a row for each sample, or a directory with an .h5 for each feature "
        "file; default: npz",
    )
    parser.add_output_flags("embeddings.npz, or adapted_features")
    return parser.parse_and_validate()


def parse_export_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    parser.add_settings(("weights",), help_texts=MOVED_WEIGHTS_HELP)
    parser.add_argument("run", type=Path, help="a finished run of train_da.py or train_dg.py")
    parser.add_output_flags("<run>/merged")
    return parser.parse_and_validate()


def parse_sample_patches_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    help_texts = {"model": "the preset whose patch size to use", "seed": "seed of the sampling"}
    parser.add_settings(("model", "seed"), help_texts=help_texts)
    parser.add_number(
        "patches",
        study_options.PATCHES_PER_HOSPITAL,
        minimum=1,
        help_text="how many, spread evenly over classes and slides (paper); default: %(default)s",
    )
    parser.add_number("microns", None, 1, "a patch's side; default: the preset's", float)
    parser.add_input_flags("the hospital (required)", 1)
    parser.add_output_flags("patches/<target>")
    return parser.parse_and_validate()


def parse_reproduce_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    dg = config.DG_DEFAULTS
    help_texts = {
        "recipe": "robust adds that recipe beside the paper's",
        "batch_size": f"patches per step (paper); {dg.batch_size} in generalisation unless given",
        "lam": f"the weight of LMMD (paper); {config.ROBUST_DG_LAM} in robust dg unless given",
        "steps": "the length of the robust recipe; "
        f"{config.ROBUST_LORA_STEPS} in adaptation with LoRA unless given",
        "lr_lora": f"LoRA's (paper); {config.ROBUST_LORA_LR} in robust adaptation unless given",
    }
    names = [name for name in SETTING_NAMES if name != "seed"]
    parser.add_settings(names, config.STUDY_DEFAULTS, help_texts)
    add_study_input_flags(parser)
    add_study_selection_flags(parser)
    parser.add_switch("--dry-run", "validate the input and count the runs, then stop")
    parser.add_output_flags("runs/study")
    return parser.parse_and_validate(("matplotlib", "scipy", "sklearn", "pyarrow"))


def add_study_input_flags(parser: Parser) -> None:
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(
        "--data",
        type=Path,
        help="labelled patches or feature files, as a directory or a table (this or --pathorob)",
    )
    group.add_argument(
        "--pathorob",
        nargs="?",
        const="download",
        metavar="DIRECTORY",
        help="PathoROB's TCGA parquet files; default: download them",
    )
    tasks = list(study_options.TASKS)
    parser.add_argument(
        "--tasks", nargs="+", choices=tasks, default=tasks, help="with --pathorob; default: both"
    )
    parser.add_argument(
        "--slides",
        type=Path,
        help="a table of slides or feature files, or with --pathorob a directory; default: none",
    )
    parser.add_argument("--hospitals", nargs="+", help="only these; default: all")


def add_study_selection_flags(parser: Parser) -> None:
    protocols = study_options.PROTOCOLS
    parser.add_argument(
        "--protocols",
        nargs="+",
        choices=list(protocols),
        default=[name for name, protocol in protocols.items() if protocol.is_default],
        help="default: all but shift",
    )
    parser.add_argument(
        "--methods", nargs="+", choices=study_options.METHODS, help="default: all but robust ones"
    )
    parser.add_argument(
        "--pairs", nargs="+", metavar="SOURCE:TARGET", help="only these; default: all"
    )
    parser.add_number("seeds", [0], 0, "each run is made once for each seed; default: 0")
    parser.add_number(
        "patches",
        study_options.PATCHES_PER_HOSPITAL,
        minimum=4,
        help_text="balanced patches per hospital (paper); default: %(default)s",
    )
    parser.add_number(
        "dg_sources",
        study_options.DG_SOURCE_COUNT,
        minimum=2,
        help_text="sources in generalisation (paper); default: %(default)s",
    )
    parser.add_number(
        "neighbours",
        study_options.ROBUSTNESS_NEIGHBOURS,
        minimum=1,
        help_text="k of the Robustness Index (PathoROB's, for TCGA); default: %(default)s",
    )


def parse_tables_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    parser.add_argument("study", type=Path, help="the --out of reproduce.py, finished or not")
    return parser.parse_and_validate(("scipy",))


def parse_figures_args(description: str | None) -> argparse.Namespace:
    parser = Parser(description)
    parser.add_settings(("weights", *HARDWARE_SETTINGS), help_texts=MOVED_WEIGHTS_HELP)
    parser.add_argument("directory", type=Path, help="a study, or a finished run")
    parser.add_argument("--data", help="a run's patches; default: where they were in training")
    return parser.parse_and_validate(("matplotlib", "scipy", "sklearn"))
