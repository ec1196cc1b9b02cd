"""Running the training commands in benchmarks, and checking that they trained."""

import io
import runpy
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

from bench.timing import ROOT, measure_command
from storage import filenames
from storage.files import JsonObject, read_json


def run_script(name: str, *flags: object) -> None:
    """Run the script `name` in this process, and discard its standard output."""
    with mock.patch("sys.argv", [name, *map(str, flags)]), redirect_stdout(io.StringIO()):
        runpy.run_path(str(ROOT / name), run_name="__main__")


def read_hospital_metrics(run_directory: Path) -> dict[str, JsonObject]:
    """Return each hospital's entry in the metrics.json of `run_directory`."""
    return read_json(run_directory / filenames.METRICS)["hospitals"]


def require_adapted(run_directory: Path) -> None:
    """Raise RuntimeError if the default recipe kept the frozen probe, and so trained nothing."""
    for hospital, metrics in read_hospital_metrics(run_directory).items():
        if not metrics.get("adapted", True):
            raise RuntimeError(
                f"the time of {run_directory} excludes training, because it did not adapt to "
                f"{hospital}. {metrics['decision']}"
            )


def measure_adaptation(run_directory: Path, *flags: object) -> tuple[float, float]:
    """Run train_da.py into `run_directory`, and return its seconds and peak resident GB.

    Raises:
        RuntimeError: The command failed, or it trained nothing.
    """
    measurement = measure_command("train_da.py", *flags, "--out", run_directory)
    require_adapted(run_directory)
    return measurement
