"""Records of tensors in a folder, written and read on a thread. docs/long-runs.md describes the format.

Only the caller's thread makes and frees tensors. The other sees their bytes, and holds none of them.
"""

import json
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcheck._control.stores.memory import on_the_host
from ftcheck._tape.memory.layout import buffer_of
from ftcheck.errors import RematError

VERSION = 1

_MAGIC = b"ftcheck scan "
_SUFFIX = ".record"
_OURS = re.compile(rf"(run|backward|(carry|ys)-\d+)\{_SUFFIX}(\.part)?")
_LONGEST_HEADER = 2**26  # bytes


class Record(NamedTuple):
    """What one file holds."""

    facts: dict[str, Any]  # as JSON
    tensors: dict[str, Tensor]


class _Job(NamedTuple):
    """A write or a read that has been started."""

    future: Future[bool]
    name: str
    record: Record  # it keeps the memory alive


class Files:
    """It has one job at a time, so the record of that is all the memory that it takes."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._thread = folder, ThreadPoolExecutor(1, "ftcheck-files")
        self._job: _Job | None = None

    def names(self, kind: str) -> list[int]:
        """The numbers of the records of one kind, in order."""
        paths = (path for path in self.folder.glob(f"{kind}-*{_SUFFIX}") if _OURS.fullmatch(path.name))
        return sorted(int(path.stem.removeprefix(f"{kind}-")) for path in paths)

    def write(self, name: str, facts: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """The tensors must stay as they are until the next call."""
        self.wait()
        devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
        plain = {key: tensor.resolve_conj().resolve_neg().contiguous() for key, tensor in tensors.items()}
        plain = {key: tensor if tensor.is_cpu else on_the_host(tensor) for key, tensor in plain.items()}
        copied = [torch.accelerator.current_stream(device).record_event().synchronize for device in devices]
        layouts = {key: (str(x.dtype).removeprefix("torch."), x.shape) for key, x in plain.items()}
        header = b"%b%d\n%b\n" % (_MAGIC, VERSION, json.dumps({"facts": facts, "tensors": layouts}).encode())
        parts = [header, *map(buffer_of, plain.values())]
        self._job = _Job(
            self._thread.submit(_write, self._path(name), parts, copied), name, Record(facts, plain)
        )

    def start_reading(self, name: str) -> None:
        if self._job is not None and self._job.name == name:
            return
        self.wait()
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError):
            header, record = _empty_record(path := self._path(name))
            parts = list(map(buffer_of, record.tensors.values()))
            self._job = _Job(self._thread.submit(_read, path, header, parts), name, record)

    def read(self, name: str) -> Record | None:
        """None if it is missing or damaged."""
        self.start_reading(name)
        return self._job.record if self._job is not None and self._finished(self._job) else None

    def version_of(self, name: str) -> int | None:
        with suppress(OSError, ValueError), self._path(name).open("rb") as file:
            return int(line[len(_MAGIC) :]) if (line := file.readline(64)).startswith(_MAGIC) else None
        return None

    def remove(self, name: str) -> None:
        if self._job is not None and self._job.name == name:
            self.wait()
        self._path(name).unlink(missing_ok=True)

    def wait(self) -> None:
        if self._job is not None:
            self._finished(self._job)
            self._job = None

    def _finished(self, job: _Job) -> bool:
        try:
            return job.future.result()
        except OSError as error:
            self._job = None
            raise cannot_write(self.folder, error) from error

    def close(self) -> None:
        self._thread.shutdown()
        self._job = None

    def clear(self) -> None:
        """Remove the records, and nothing else."""
        for path in self.folder.glob(f"*{_SUFFIX}*"):
            if _OURS.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}{_SUFFIX}"


def cannot_write(folder: Path, error: OSError) -> RematError:
    return RematError(
        f"scan: cannot write a checkpoint to {folder}: {error.strerror or error}. Make room or choose another "
        "folder, or pass fewer checkpoints."
    )


def _checksum(parts: Sequence[Any]) -> bytes:
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return total.to_bytes(4, "little")


def _write(path: Path, parts: Sequence[Any], copied: Sequence[Callable[[], None]]) -> bool:
    for wait in copied:
        wait()
    with (temporary := path.with_name(f"{path.name}.part")).open("wb") as file:
        file.writelines([*parts, _checksum(parts)])
    os.replace(temporary, path)
    return True


def _empty_record(path: Path) -> tuple[bytes, Record]:
    """The header, and room for the tensors. Nothing is allocated that the file is too short for."""
    with path.open("rb") as file:
        first, second = file.readline(64), file.readline(_LONGEST_HEADER)
    header = json.loads(second)
    empty = lambda device: {
        key: torch.empty(shape, dtype=vars(torch)[dtype], device=device)
        for key, (dtype, shape) in header["tensors"].items()
    }
    size = len(first) + len(second) + sum(tensor.nbytes for tensor in empty("meta").values()) + 4
    if first != b"%b%d\n" % (_MAGIC, VERSION) or size != path.stat().st_size:
        raise ValueError(path)
    return first + second, Record(header["facts"], empty("cpu"))


def _read(path: Path, header: bytes, parts: Sequence[Any]) -> bool:
    with suppress(OSError), path.open("rb") as file:
        file.seek(len(header))
        is_whole = all(file.readinto(part) == len(part) for part in parts)
        return is_whole and file.read() == _checksum([header, *parts])
    return False
