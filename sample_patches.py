"""Cut random tissue patches from a hospital's slides, for train_da.py.

    python sample_patches.py --data slides.csv --target A --out patches/A
    python sample_patches.py --data slides.csv --target T --out patches/T
    python train_da.py --source patches/A --target patches/T

A patch's class is that of its region, if the table's `annotations` column names a QuPath GeoJSON
file for its slide. Otherwise it is the slide's label, if there is one.
"""

from runtime.arguments import parse_sample_patches_args
from runtime.command import run_command


def main() -> None:
    args = parse_sample_patches_args(__doc__)
    from slides.sampling import sample_patches  # it loads torch, which --help need not wait for

    sample_patches(args)


if __name__ == "__main__":
    run_command(main)
