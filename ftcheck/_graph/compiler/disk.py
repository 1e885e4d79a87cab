"""The cache on disk of compiled code. Any trouble with it is a miss.

It keeps no verdict of the check. That holds for one call's inputs, and a toy run must not vouch for a real one.
Each entry is a zip file, whose checksums show damage. It is no stored format, since another release misses.
"""

import functools
import hashlib
import os
import platform
import re
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import torch

from ftcheck._tape.ops.settings import all_flags
from ftcheck._torch.compilers import inductor

_MOST_BYTES = 2**30


@functools.cache
def _installation() -> object:
    """The code is compiled for this very processor, which has no portable name."""
    processor = [platform.machine(), torch.backends.cpu.get_cpu_capability(), platform.node()]
    with suppress(OSError):
        processor[-1:] = (
            re.findall(r"(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text())[:1] or processor[-1:]
        )
    return torch.__version__, torch.version.git_version, torch.__file__, sys.version, processor


def key_of(*contents: object) -> str:
    state = torch.get_num_threads(), torch.get_default_dtype(), [flag.get() for flag in all_flags()]
    return hashlib.sha256(repr((_installation(), inductor.settings(), state, contents)).encode()).hexdigest()


def _folder() -> Path:
    """Raises PermissionError unless only this user can write there, since what it holds will be run."""
    home = os.environ.get("XDG_CACHE_HOME", "")
    folder = Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "ftcheck")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    _check_is_private(folder.stat())
    return folder


def _check_is_private(status: os.stat_result) -> None:
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError


def read(key: str) -> inductor.Files | None:
    # A damaged header may name any decompressor, and each has errors of its own.
    with suppress(Exception), (path := _folder() / f"{key}.zip").open("rb") as file:
        _check_is_private(os.fstat(file.fileno()))
        with zipfile.ZipFile(file) as entry:
            files = {name: entry.read(name) for name in entry.namelist()}
            if entry.comment != _seal(key, files):
                return None
        with suppress(OSError):
            path.touch()
        return files
    return None


def _seal(key: str, files: inductor.Files) -> bytes:
    """A zip file's own checksums do not cover its list of names."""
    return hashlib.sha256(repr((key, sorted(files))).encode()).hexdigest().encode()


def write(key: str, files: inductor.Files) -> None:
    """Another process sees all of an entry or none. Those used longest ago make room."""
    with suppress(OSError):
        descriptor, temporary = tempfile.mkstemp(".part", dir=(folder := _folder()))
        with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as entry:
            entry.comment = _seal(key, files)
            for name, contents in files.items():
                entry.writestr(name, contents)
        os.replace(temporary, folder / f"{key}.zip")
        entries = {path: path.stat() for path in folder.iterdir() if path.suffix in (".zip", ".part")}
        total = 0
        for path in sorted(entries, key=lambda path: entries[path].st_mtime, reverse=True):
            total += max(entries[path].st_size, 4096)
            if total > _MOST_BYTES:
                path.unlink(missing_ok=True)
