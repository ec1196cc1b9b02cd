"""Locking, atomic writing, hashing and reading of single files."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
from torch import Tensor

from data import InputError

JsonObject = dict[str, Any]
PARTIAL_SUFFIX = ".pfm-lmmd.partial"  # of a file that is being written


@contextmanager
def acquire_lock(lock_path: Path, guarded_path: Path, wait: bool = False) -> Iterator[None]:
    """Hold `lock_path`. A native lock is released if the process is killed.

    Unless `wait` is set, raises InputError, naming `guarded_path`, if another process holds it.
    """
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock_type: type[filelock.BaseFileLock] = filelock.FileLock
    remedy = "Wait for it, or choose another --out"
    if not supports_native_locks(lock_path.parent):
        lock_type = filelock.SoftFileLock
        remedy += f". If it was killed, delete {lock_path}"
    try:
        lock = lock_type(lock_path, timeout=-1 if wait else 0).acquire()
    except filelock.Timeout:
        raise InputError(f"another command is writing {guarded_path}. {remedy}") from None
    with lock:
        try:
            yield
        finally:
            if lock_type is filelock.FileLock:  # the other type deletes its own file
                with suppress(OSError):
                    lock_path.unlink()


def supports_native_locks(directory: Path) -> bool:
    """Cluster file systems may lack flock. A lock is then the existence of its file."""
    if sys.platform == "win32":
        return True
    import fcntl  # Windows has no such module

    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` when the block ends and it is on disk."""
    partial_path = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial_path.touch()
        mode = partial_path.stat().st_mode
        yield partial_path
        partial_path.chmod(mode)  # safetensors would leave it readable by its owner alone
        with partial_path.open("rb+") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(
            f"could not write {path}: {error}. Fix that, then run the same command"
        ) from None
    finally:
        partial_path.unlink(missing_ok=True)


def hash_file(path: Path) -> str:
    """The first 16 hexadecimal digits of the file's SHA-256."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:16]


def encode_tensors(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes of a safetensors file."""
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(cpu_tensors, metadata)


def hash_tensors(tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(encode_tensors(tensors)).hexdigest()


def read_json(path: Path) -> Any:
    """Raises InputError if the file is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is corrupt: it is not JSON") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Raises InputError if the file is not in the safetensors format."""
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError:
        raise InputError(f"{path} is corrupt: it is not a safetensors file") from None
