"""Runs a command's `main`, and turns expected errors into a message and an exit code."""

import io
import sys
from collections.abc import Callable

INTERRUPTED_EXIT_CODE = 130


class UsageError(Exception):
    """Flags that are invalid, or that need a package which is not installed."""


class FilesExcludedError(Exception):
    """The command finished, but without some input files, which its summary has named."""


def run_command(main: Callable[[], object]) -> None:
    """Call `main`. An error that the user cannot fix is a bug, and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the console cannot encode must not stop a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except FilesExcludedError:
        sys.exit(1)
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes from what was saved.", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)
    except Exception as error:
        message = describe_error(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")


def describe_error(error: Exception) -> str | None:
    """The message for an error that the user can fix, or None for any other."""
    if isinstance(error, (UsageError, OSError, FloatingPointError)):
        return str(error)

    # These load torch, which a usage error must not wait for.
    import torch

    from data import InputError
    from vit import CheckpointError

    if isinstance(error, (InputError, CheckpointError)):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return (
            "the device is out of memory. Lower --activation-gb and --cache-gb, or use --device cpu"
        )
    return None
