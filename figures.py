"""Draw the figures of a study or of one run. Needs the `paper` extra.

    python figures.py STUDY    # t-SNE, Robustness Index, the matrix of gains, training curves
    python figures.py RUN      # ROC and training curves; for patches, t-SNE and Robustness Index

They are written as PNG files in its subdirectory `figures`.
"""

from runtime.arguments import parse_figures_args
from runtime.command import run_command


def main() -> None:
    args = parse_figures_args(__doc__)
    from paper.figures import write_figures  # it loads torch, which --help need not wait for

    write_figures(args)


if __name__ == "__main__":
    run_command(main)
