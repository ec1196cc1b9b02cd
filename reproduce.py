"""The paper's whole evaluation, with its tables and figures. Needs the `paper` extra.

    python reproduce.py --pathorob --out STUDY                  # UNI and CONCH, on lung and kidney
    python reproduce.py --data DATA --model uni --out STUDY     # the same study on your hospitals
    torchrun --nproc-per-node 4 -- reproduce.py ...             # processes share the runs

Each run is stored as one record. The same command resumes, and more --seeds, --protocols or
--methods add to a study.
"""

from runtime.arguments import parse_reproduce_args
from runtime.command import run_command


def main() -> None:
    args = parse_reproduce_args(__doc__)
    from paper.study import run_studies  # it loads torch, which --help need not wait for

    run_studies(args)


if __name__ == "__main__":
    run_command(main)
