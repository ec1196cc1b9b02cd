"""Write a study's tables, in Markdown and CSV, from its records. Needs the `paper` extra.

    python tables.py STUDY

The study need not be finished.
"""

from runtime.arguments import parse_tables_args
from runtime.command import run_command


def main() -> None:
    args = parse_tables_args(__doc__)
    from paper.tables import rebuild_tables  # it loads torch, which --help need not wait for

    rebuild_tables(args)


if __name__ == "__main__":
    run_command(main)
