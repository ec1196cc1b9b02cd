"""A study's tables, in Markdown and CSV, from its records alone."""

import argparse
import html
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

from paper import protocols, published
from paper.records import (
    GAIN_DECIMALS,
    Rows,
    compute_gain,
    compute_p_value,
    compute_score,
    group_by,
    group_by_method,
    has_metric,
    list_pair_gains,
    read_rows,
)
from runtime.config import PAPER_EPOCHS
from runtime.study_options import PROTOCOLS
from storage.files import JsonObject
from storage.output_directory import OutputDirectory, lock_output_directory
from storage.run_config import StudyConfig, read_config
from training.metrics import SCORE_TITLES

Table = list[list[str]]  # the first row is the header
TitledTables = dict[str, tuple[str, Table]]  # by file stem
LOSS_THRESHOLDS = (-3, -10)  # points of balanced accuracy


def rebuild_tables(args: argparse.Namespace) -> None:
    """Run tables.py."""
    read_rows(args.study)  # rejects a directory that is no study, before locking it
    with lock_output_directory(args.study, "study") as output:
        print(write_tables(output))


def write_tables(output: OutputDirectory) -> str:
    """Write tables.md and tables/*.csv, and return the Markdown."""
    rows = read_rows(output.path)
    config = read_config(output.path)
    assert isinstance(config, StudyConfig)
    paragraphs = [describe_study(config)]
    paragraphs += [f"Warning: {escape_markdown(warning)}" for warning in config.warnings]
    for stem, (title, table) in build_tables(rows, config).items():
        output.write_csv(f"tables/{stem}.csv", table)
        heading_level = "###" if stem.endswith("_pairs") else "##"
        paragraphs.append(f"{heading_level} {title}\n\n{format_markdown(table)}")
    text = "\n\n".join(paragraphs) + "\n"
    output.write_text("tables.md", text)
    return text


def write_pooled_table(output: OutputDirectory, study_directories: Sequence[Path]) -> None:
    """The pairs improved and the Wilcoxon test over all tasks and encoders (Section 4.2.1)."""
    gains: dict[str, list[float]] = defaultdict(list)
    for directory in study_directories:
        rows = group_by(read_rows(directory), "protocol").get("da", [])
        for method, method_rows in group_by(rows, "method").items():
            gains[method] += list_pair_gains(method_rows)
    if not gains:
        return
    table = [["Method", "Pairs improved", "Wilcoxon p", "Paper"]]
    for method, method_gains in gains.items():
        paper_result = published.POOLED_RESULT if method == "lmmd" else ""
        table.append([method, *format_improvement(method_gains), paper_result])
    output.write_csv("pooled.csv", table)
    print(f"\n## Adaptation, over all tasks and encoders\n\n{format_markdown(table)}")


def describe_study(config: StudyConfig) -> str:
    settings = config.settings
    encoder = "Stored embeddings"
    if config.encoder:
        encoder = f"{escape_markdown(settings.model)} at {config.encoder.spec['size']} px"
    length = f"{settings.epochs or PAPER_EPOCHS} epochs"
    if not settings.epochs:
        length += f", or for robust {settings.steps} steps"
        if config.dg_steps not in (None, settings.steps):
            length += f" ({config.dg_steps} without a target)"
    return (
        f"{encoder}; adapter {settings.adapter}, {length}; --lam-schedule {settings.lam_schedule} "
        "for lmmd and head. Percent (difference from the frozen model)."
    )


def build_tables(rows: Rows, config: StudyConfig) -> TitledTables:
    rows_with_all_classes = [row for row in rows if not protocols.lacks_class(row["ratio"])]
    by_protocol = group_by(rows_with_all_classes, "protocol")
    tables: TitledTables = {}
    for name, protocol in PROTOCOLS.items():
        if name in by_protocol:
            tables[name] = protocol.title, build_summary_table(by_protocol[name], config)
            tables[f"{name}_pairs"] = "By pair", build_grid_table(by_protocol[name], "pair", "Pair")
    if any(row["protocol"] == "shift" for row in rows):
        tables |= build_shift_tables(rows, config.classes)
    measured_rows = [row for row in rows if "robustness" in row]
    if measured_rows:
        title = "Robustness (Figure 3), which is no evidence of accuracy"
        tables["robustness"] = title, build_robustness_table(measured_rows)
    return tables


def build_summary_table(rows: Rows, config: StudyConfig) -> Table:
    """One protocol's scores, with a row for each method."""
    header = ["Method", *(title[0].upper() + title[1:] for title in SCORE_TITLES.values())]
    table = [[*header, "Pairs improved", "Wilcoxon p", "Seeds", "SD over seeds", "Paper"]]
    protocol = rows[0]["protocol"]
    for method, method_rows in group_by_method(rows).items():
        is_baseline = method == "frozen"
        cells = [method]
        cells += [format_score(method_rows, metric, not is_baseline) for metric in SCORE_TITLES]
        cells += ["", ""] if is_baseline else format_improvement(list_pair_gains(method_rows))
        cells += [str(len(group_by(method_rows, "seed"))), format_seed_std(method_rows)]
        paper_score = published.get_score(protocol, method, config.settings.model, config.task)
        table.append([*cells, str(paper_score or "")])
    return table


def build_grid_table(rows: Rows, key: str, title: str) -> Table:
    """Balanced accuracy, with a row for each value of `key`, and a column for each method."""
    methods = list(group_by_method(rows))
    table = [[title, *methods]]
    for value, value_rows in [*group_by(rows, key).items(), ("mean", rows)]:
        by_method = group_by_method(value_rows)
        cells = [f"{compute_score(by_method[m]):.1f}" if m in by_method else "" for m in methods]
        table.append([" to ".join(value) if isinstance(value, tuple) else value, *cells])
    return table


def build_shift_tables(rows: Rows, classes: Sequence[str]) -> TitledTables:
    """The `shift` protocol, together with the balanced runs of the same pairs."""
    shift_rows = [row for row in rows if row["protocol"] == "shift"]
    shifted_runs = {(row["method"], row["pair"], row["seed"]) for row in shift_rows}
    balanced_rows = [
        row
        for row in rows
        if row["protocol"] == "da" and (row["method"], row["pair"], row["seed"]) in shifted_runs
    ]
    rows = [row | {"target": describe_target(row, classes)} for row in balanced_rows + shift_rows]
    return {
        "shares": ("By the target's proportions", build_grid_table(rows, "target", "Target")),
        "shares_pairs": ("By pair, over all proportions", build_grid_table(rows, "pair", "Pair")),
        "harm": ("Gains and losses by proportions", build_regression_table(rows, len(classes))),
    }


def describe_target(row: JsonObject, classes: Sequence[str]) -> str:
    ratio = row["ratio"]
    class_name = classes[row["rare"]]
    if protocols.lacks_class(ratio):
        return f"only {class_name}" if ratio == protocols.ALONE else f"without {class_name}"
    proportions = protocols.describe_ratio(ratio, len(classes))
    return proportions if ratio == protocols.BALANCED else f"{proportions}, {class_name} rare"


def build_regression_table(rows: Rows, class_count: int) -> Table:
    """How often each method ends below the frozen probe."""
    header = ["Method", "Target", "Gain", "SD over seeds", "Runs", "Runs trained"]
    header += [f"Runs below {threshold}" for threshold in LOSS_THRESHOLDS]
    table = [[*header, "Worst run", "AUROC gain", "Log loss change"]]
    for method, method_rows in group_by(rows, "method").items():
        by_ratio = group_by(method_rows, "ratio")
        for ratio in sorted(by_ratio, key=lambda ratio: (protocols.lacks_class(ratio), -ratio)):
            target = protocols.describe_ratio(ratio, class_count)
            table.append([method, target, *format_regressions(by_ratio[ratio])])
    return table


def format_regressions(rows: Rows) -> list[str]:
    gains = [round(compute_gain([row]), GAIN_DECIMALS) for row in rows]
    counts = [len(rows), sum(bool(row["log"]) for row in rows)]
    counts += [sum(gain < threshold for gain in gains) for threshold in LOSS_THRESHOLDS]
    cells = [f"{compute_gain(rows):+.1f}", format_seed_std(rows), *map(str, counts)]
    cells.append(f"{min(gains):+.1f}")
    cells.append(f"{compute_gain(rows, 'auroc'):+.1f}" if has_metric(rows, "auroc") else "")
    has_log_loss = has_metric(rows, "log_loss")
    cells.append(f"{compute_gain(rows, 'log_loss') / 100:+.3f}" if has_log_loss else "")
    return cells


def build_robustness_table(rows: Rows) -> Table:
    table = [["Embedding", "Robustness Index", "Inertia ratio"]]
    for method, method_rows in group_by_method(rows).items():
        embedding = "frozen" if method == "frozen" else "adapted"
        cells = [method]
        for key in ("index", "inertia_ratio"):
            values = [row["robustness"][embedding][key] for row in method_rows]
            cells.append("" if None in values else f"{mean(values):.3f}")
        table.append(cells)
    return table


def format_score(rows: Rows, metric: str, with_gain: bool) -> str:
    if not has_metric(rows, metric):
        return ""
    score = f"{compute_score(rows, metric):.1f}"
    return f"{score} ({compute_gain(rows, metric):+.1f})" if with_gain else score


def format_improvement(gains: Sequence[float]) -> list[str]:
    """The cells `Pairs improved` and `Wilcoxon p`."""
    improved_count = sum(round(gain, GAIN_DECIMALS) > 0 for gain in gains)
    return [f"{improved_count} of {len(gains)}", f"{compute_p_value(gains):.2g}"]


def format_seed_std(rows: Rows) -> str:
    """The score's standard deviation over the seeds that have every pair."""
    pairs = group_by(rows, "pair").keys()
    seeds = group_by(rows, "seed").values()
    scores = [compute_score(seed) for seed in seeds if group_by(seed, "pair").keys() == pairs]
    return f"{stdev(scores):.1f}" if len(scores) > 1 else ""


def format_markdown(table: Table) -> str:
    """Columns without values are omitted."""
    columns = [column for column in zip(*table) if any(column[1:])]
    rows = [[escape_markdown(cell) for cell in row] for row in zip(*columns)]
    rows.insert(1, ["---"] * len(columns))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def escape_markdown(text: str) -> str:
    """Markdown that shows `text` as it is, on one line. An underscore within a word is inert."""
    text = html.escape(" ".join(text.splitlines()), quote=False)
    return re.sub(r"[\\|*`\[\]~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
