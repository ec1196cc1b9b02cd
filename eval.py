"""Apply a saved run to any hospitals. Labelled ones are scored, beside the frozen model.

    python eval.py RUN --data DATA --target T [U ...] --out DIR

A run on patches takes patches, or slides, of which it makes maps. Any other run takes the kind of
file that it was trained on.
"""

from runtime.arguments import parse_eval_args
from runtime.command import run_command


def main() -> None:
    args = parse_eval_args(__doc__)
    from inference.evaluation import evaluate_run  # it loads torch, which --help need not wait for

    evaluate_run(args)


if __name__ == "__main__":
    run_command(main)
