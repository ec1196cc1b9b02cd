"""Write embeddings for your own analysis, or adapted feature files for other tools.

    python embed.py --run RUN --data DATA --target A B --out z.npz     # adapted
    python embed.py --model uni --data DATA --target A B --out z.npz   # frozen
    python embed.py --run RUN --data bags.csv --target A B --format h5 --out DIR

numpy.load gives z (n, d), and path, hospital and label (n,). For a feature file, z is the mean of
its adapted rows. With --format h5, each feature file gets an adapted copy of the same name.
"""

from runtime.arguments import parse_embed_args
from runtime.command import run_command


def main() -> None:
    args = parse_embed_args(__doc__)
    # These load torch, which --help need not wait for.
    from inference.adapted_features import write_adapted_features
    from inference.embedding import write_embeddings

    if args.format == "h5":
        write_adapted_features(args)
    else:
        write_embeddings(args)


if __name__ == "__main__":
    run_command(main)
