"""Split a directory's bags.safetensors, keyed by slide, into one feature file for each slide.

python -m bench.split_bags ../shared/data/tcga_lung runs/tcga_lung

It also writes slides.csv, which the scripts read with --data.
"""

import csv
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

COLUMNS = ("path", "slide", "hospital", "label", "patient")


def main() -> None:
    input_directory, output_directory = map(Path, sys.argv[1:])
    bags = load_file(input_directory / "bags.safetensors")
    with open(input_directory / "slides.csv", newline="") as file:
        rows = list(csv.DictReader(file))

    output_directory.mkdir(parents=True, exist_ok=True)
    with open(output_directory / "slides.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        for row in rows:
            filename = f"{row['slide']}.safetensors"
            writer.writerow(row | {"path": filename})
            save_file({"features": bags[row["slide"]]}, output_directory / filename)


if __name__ == "__main__":
    main()
