"""The rule for writing: a command replaces or deletes only what this product wrote for that output.

An output directory has a manifest, with the name and hash of each file written. A file that is not
in it, or that has changed since, is untracked, and belongs to the user. Every file is written
atomically, and one command at a time holds a directory.
"""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from data import MANIFEST_PREFIX, InputError
from runtime import distributed
from storage import filenames, files, migration

Cell = TypeVar("Cell")

OUTPUT_KINDS = {
    "run": "a training run",
    "eval": "an evaluation",
    "export": "an export",
    "study": "a study",
    "patches": "sampled patches",
    "adapted": "adapted features",
}
OVERWRITE_HINT = "Choose another --out, or pass --overwrite"
SOURCE_RUN_KEY = ""  # the manifest's entry for the run that an evaluation or export was made from


@dataclass
class OutputDirectory:
    """A directory and its manifest. File names are relative to `path`, with forward slashes.

    Write only inside `lock_output_directory`. Every write raises InputError if an untracked file
    has that name.
    """

    path: Path
    kind: str
    # A name has several hashes while it is being replaced: after a kill, either may be on disk.
    hashes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    # ---- The manifest

    @property
    def manifest_path(self) -> Path:
        return self.path / f"{MANIFEST_PREFIX}{self.kind}"

    def load_manifest(self) -> None:
        self.hashes = defaultdict(set)
        if not self.manifest_path.is_file():
            return
        for line in self.manifest_path.read_bytes().splitlines():
            with suppress(ValueError):  # a line that a full disk truncated
                name, digest = json.loads(line)
                if name == SOURCE_RUN_KEY:
                    self.hashes[name].clear()  # the last entry holds
                self.hashes[name].add(digest)

    def record_hash(self, name: str, digest: str) -> None:
        self.hashes[name].add(digest)
        with self.manifest_path.open("a") as file:
            file.write("\n" + json.dumps([name, digest]))

    def compact_manifest(self) -> None:
        """Drop deleted files, so that a user's later file of the same name is not tracked."""
        self.load_manifest()
        names = [name for name in self.hashes if (self.path / name).is_file()]
        if not names:
            self.manifest_path.unlink(missing_ok=True)
            return
        names.append(SOURCE_RUN_KEY)
        lines = [json.dumps([name, digest]) for name in names for digest in self.hashes[name]]
        # On a full disk, the longer manifest serves as well.
        with suppress(OSError), files.write_atomically(self.manifest_path) as partial_path:
            partial_path.write_text("\n".join(lines))

    def is_tracked(self, name: str) -> bool:
        path = self.path / name
        if name not in self.hashes or path.is_symlink() or not path.is_file():
            return False
        if path.name == filenames.CHECKPOINT:  # a corrupt checkpoint may be replaced too
            return True
        return files.hash_file(path) in self.hashes[name]

    def is_derived_from(self, run_directory: Path) -> bool:
        """Whether this evaluation or export is of that run. Unrecorded, it is of its parent."""
        recorded = self.hashes.get(SOURCE_RUN_KEY, {".."})
        return recorded == {os.path.relpath(run_directory, self.path)}

    def check_no_untracked_files(self, *patterns: str) -> None:
        """Raise InputError if a glob matches an untracked file. Call it before long work."""
        for pattern in patterns:
            for path in sorted(self.path.glob(pattern)):
                self._check_replaceable(path.relative_to(self.path).as_posix())

    def _check_replaceable(self, name: str) -> None:
        if os.path.lexists(self.path / name) and not self.is_tracked(name):
            raise InputError(
                f"{self.path / name} exists, and is never replaced: it is not in the manifest "
                f"{self.manifest_path.name}, or it has changed since it was written. "
                "Move it, or choose another --out"
            )

    # ---- Writing

    @contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path to write to. It becomes the tracked file `name`."""
        self._check_replaceable(name)
        with files.write_atomically(self.path / name) as partial_path:
            yield partial_path
            self.record_hash(name, files.hash_file(partial_path))

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.write_file(name) as partial_path:
            partial_path.write_bytes(content)

    def write_if_changed(self, name: str, content: bytes) -> None:
        """Leave an identical file, and its modification time, as it is."""
        path = self.path / name
        if not path.is_file() or path.read_bytes() != content:
            self.write_bytes(name, content)

    def write_text(self, name: str, text: str) -> None:
        self.write_bytes(name, text.encode(errors="backslashreplace"))

    def write_json(self, name: str, value: object) -> None:
        self.write_text(name, json.dumps(value, indent=1, ensure_ascii=False) + "\n")

    def write_tensors(self, name: str, tensors: dict[str, Tensor], **metadata: str) -> None:
        self.write_bytes(name, files.encode_tensors(tensors, metadata or None))

    def write_csv(self, name: str, rows: Iterable[Sequence[object]]) -> None:
        buffer = io.StringIO()
        csv.writer(buffer).writerows([escape_formula(cell) for cell in row] for row in rows)
        self.write_text(name, buffer.getvalue())

    # ---- Deleting

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete those of `names` that are tracked, and the directories that become empty."""
        for name in list(names):
            if self.is_tracked(name):
                (self.path / name).unlink()
                for parent in Path(name).parents[:-1]:
                    with suppress(OSError):  # it is not empty
                        (self.path / parent).rmdir()
            self.hashes.pop(name, None)

    def clear_results(self, source_run: Path | None = None) -> None:
        """Delete this output, and its evaluations and exports inside it. Simulated inputs stay.

        `source_run` is recorded as the run that the next results are made from.
        """
        if self.is_tracked(filenames.CONFIG):
            self._remove_derived_outputs()
        # The order matters after a kill: a partial run must not look finished, and a checkpoint
        # must not outlive the config that identifies its run.
        self.remove_files([filenames.METRICS])
        names = [name for name in self.hashes if not name.startswith(filenames.SIMULATED_PREFIX)]
        self.remove_files(name for name in names if name != filenames.CONFIG)
        self.remove_files([filenames.CONFIG])
        if source_run:
            self.record_hash(SOURCE_RUN_KEY, os.path.relpath(source_run, self.path))

    def _remove_derived_outputs(self) -> None:
        for kind in ("eval", "export"):
            for manifest_path in sorted(self.path.glob(f"*/**/{MANIFEST_PREFIX}{kind}")):
                with lock_output_directory(manifest_path.parent, kind) as derived:
                    if derived.is_derived_from(self.path):
                        derived.remove_files(derived.hashes)

    def remove_partial_files(self) -> None:
        """Delete the temporary files that a kill left behind."""
        directories = {self.path} | {(self.path / name).parent for name in self.hashes if name}
        for directory in directories:
            for path in directory.glob(f".*{files.PARTIAL_SUFFIX}"):
                if path.is_file():
                    path.unlink()


def escape_formula(cell: Cell) -> Cell | str:
    """Prefix text that a spreadsheet would run as a formula with an apostrophe."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    return cell if re.fullmatch(r"[+-][\d.]*", cell) else "'" + cell


def open_output_directory(path: Path, kind: str) -> OutputDirectory:
    """The directory with its manifest, without a lock."""
    output = OutputDirectory(path, kind)
    output.load_manifest()
    return output


@contextmanager
def lock_output_directory(path: Path, kind: str) -> Iterator[OutputDirectory]:
    """Hold `path` for output of one of OUTPUT_KINDS. Under torchrun, rank 0 holds it for all.

    Raises InputError if `path` is a file, is locked, or holds another kind of output. A directory
    that ends up empty is removed, unless it was the user's.
    """
    if distributed.get_rank() > 0:
        yield open_output_directory(path, kind)
        return
    if path.exists() and not path.is_dir():
        raise InputError(f"--out {path} is a file; it must be a directory")
    is_user_directory = path.exists()
    try:
        with files.acquire_lock(path / ".pfm-lmmd.lock", path):
            output = _open_as_kind(path, kind)
            output.remove_partial_files()
            is_user_directory = is_user_directory and not output.hashes
            try:
                yield output
            finally:
                output.compact_manifest()
    finally:
        if not is_user_directory:
            with suppress(OSError):  # it is not empty
                path.rmdir()


def _open_as_kind(path: Path, kind: str) -> OutputDirectory:
    """Open `path`, and give it a manifest if it is a run or study without one."""
    marked_kinds = [name for name in OUTPUT_KINDS if (path / f"{MANIFEST_PREFIX}{name}").exists()]
    existing_kind = marked_kinds[0] if marked_kinds else migration.detect_output_kind(path)
    if existing_kind not in (None, kind):
        raise InputError(f"{path} holds {OUTPUT_KINDS[existing_kind]}. Choose another --out")
    output = open_output_directory(path, kind)
    if existing_kind and not marked_kinds:
        for name in migration.list_output_files(path, kind):
            output.record_hash(name, files.hash_file(path / name))
    return output
