"""How the ranks of a process group check that they are doing the same thing, and tell each other of errors.

Before each collective they *meet*: each says in a few bytes what it is about to do, and all raise if they
differ. They meet once more at the end of the outermost call of ftcheck's, where one that has failed says so.
That answers whichever meeting the others have come to, so none is left waiting.

Meetings have a gloo connection of their own. So they never wait for a GPU, and cannot be taken for one of the
user's collectives.
"""

import hashlib
import inspect
import json
import struct
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ftcheck._torch.dispatch import Bare, no_modes
from ftcheck._torch.distributed import group_named, timeout_of
from ftcheck.errors import RematError

T = TypeVar("T")

_ROOM = 100  # bytes of a value that travel with the message
_MESSAGE = struct.Struct(
    f"<16si{_ROOM}s264s"
)  # a digest of what it does, its value's size, that value, and words
_RAISED, _RETURNED = "has raised", "has come to the end of the call"

_channels = weakref.WeakKeyDictionary[Any, "Channel"]()  # by process group
# By the frame of an outermost call: the channels that it uses, each with whether they have met yet.
calls: dict[FrameType, dict["Channel", bool]] = {}
entry_points: set[CodeType] = set()


class _Message(NamedTuple):
    """What one rank has said."""

    digest: bytes
    size: int
    value: bytes
    words: bytes


class Channel:
    """That of one process group. `count` numbers the collectives that Python has called since any error."""

    def __init__(self, group: Any) -> None:
        self.rank, self.size, self.count = group.rank(), group.size(), 0
        # Whether `shard_map` has been used, and a collective outside it. Only both together need a check.
        self.has_mapped = self.has_sent_outside = False
        store = dist.PrefixStore("ftcheck", group.get_group_store())  # type: ignore[attr-defined]
        self._connect: Any = partial(dist.ProcessGroupGloo, store, self.rank, self.size, timeout_of(group))
        self._connection: Any = None  # made at the first meeting, since a capture must not wait for anyone

    def expect(self, has_met: bool = False) -> None:
        """The other ranks may wait for this one, so they must be told if the running call fails."""
        is_known = any(self in channels and (channels[self] or not has_met) for channels in calls.values())
        if not is_known:
            stack = traceback.walk_stack(inspect.currentframe())
            if frames := [frame for frame, _ in stack if frame.f_code in entry_points]:
                calls.setdefault(frames[-1], {})[self] = has_met

    def meet(self, what: str, value: Any = None, where: str = "") -> list[Any]:
        """Raise unless all ranks give the same `what`. Returns the `value` of each, which travels as JSON."""
        self.expect(has_met=True)
        data = json.dumps(value).encode()
        messages = self.say(what, where, data)()
        if (longest := max(message.size for message in messages)) <= _ROOM:
            return [json.loads(message.value[: message.size]) for message in messages]
        return [json.loads(whole) for whole in self._exchange(data.ljust(longest))()]

    def say(self, what: str, where: str = "", data: bytes = b"") -> Callable[[], list[_Message]]:
        """Start a meeting. The result waits for the others."""
        digest = hashlib.blake2b(what.encode(), digest_size=16).digest()
        finish = self._exchange(_MESSAGE.pack(digest, len(data), data, f"{what}{where}".encode()))

        def heard() -> list[_Message]:
            messages = [_Message(*_MESSAGE.unpack(message)) for message in finish()]
            if what == _RAISED or any(message.digest != digest for message in messages):
                raise self._parted(_describe(messages, self.rank))
            return messages

        return heard

    def _exchange(self, data: bytes) -> Callable[[], list[bytes]]:
        """Each rank fills its own part of a buffer, and they add those up."""
        size = len(data)
        (buffer := bytearray(size * self.size))[self.rank * size : (self.rank + 1) * size] = data
        with self._noticing_a_loss(), Bare(), no_modes():
            self._connection = self._connection or self._connect()
            work = self._connection.allreduce([torch.frombuffer(buffer, dtype=torch.uint8)])

        def finish() -> list[bytes]:
            with self._noticing_a_loss():
                work.wait()
            return [bytes(buffer[start : start + size]) for start in range(0, len(buffer), size)]

        return finish

    @contextmanager
    def _noticing_a_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self._parted(f"another rank has ended, or has not come in time: {error}") from error

    def _parted(self, message: str) -> RematError:
        """All ranks know of it, so there is nothing more to tell them."""
        self.count = 0
        for channels in calls.values():
            channels.pop(self, None)
        return RematError(message)


def _describe(messages: list[_Message], own: int) -> str:
    said = [message.words.rstrip(b"\0").decode(errors="ignore") for message in messages]
    if failed := [rank for rank, words in enumerate(said) if words.startswith(_RAISED)]:
        return f"rank {failed[0]} {said[failed[0]]}"
    other = next(rank for rank, message in enumerate(messages) if message.digest != messages[own].digest)
    return (
        f"the ranks differ: rank {own} {said[own]}, and rank {other} {said[other]}. All must call the "
        "same collectives in the same order, on the same shapes, with the same tensors differentiated. Give "
        "them the same checkpoints and policies too, and mend any jit that warns on only some of them."
    )


def channel_of(name: str) -> Channel:
    group = group_named(name)
    return _channels.get(group) or _channels.setdefault(group, Channel(group))


def agreed(groups: Iterable[str], what: str, value: T, combine: Callable[[list[T]], T]) -> T:
    """What `combine` makes of every rank's value, over each of these groups in turn."""
    for name in groups:
        value = combine(channel_of(name).meet(what, value))
    return value


def end_call(frame: Any, error: BaseException | None) -> None:
    """An interrupt waits for nobody, since the process is about to end."""
    channels = calls.pop(frame, {})
    if error is None:
        for heard in [channel.say(_RETURNED) for channel, has_met in channels.items() if has_met]:
            heard()
    elif isinstance(error, Exception):
        with suppress(RuntimeError):  # a connection that is already lost
            for heard in [channel.say(_RAISED, f" {type(error).__name__}: {error}") for channel in channels]:
                with suppress(RematError):
                    heard()
