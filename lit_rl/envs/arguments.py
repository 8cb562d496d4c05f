"""Arguments of which each copy of an environment gets its own, so that what one changes reaches no other."""

import io
import mmap
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from multiprocessing.managers import BaseProxy
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

# Arrays of at least this many bytes are copied on write, so a table that is only read is in memory once for all copies.
LARGE = 1 << 22

_NUMBERS = (type(None), bool, int, float, pickle.PickleBuffer)
_CONTAINERS = (dict, list, tuple, set, deque, SimpleNamespace, partial)
_CONSTANTS = (str, bytes, type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)


class Snapshot:
    """A value as it was when this was made. `copy` gives a deep copy, in which live objects are still themselves.

    An object is live if it cannot be copied, or stands for something outside this process's memory: a queue, a lock,
    a connection, an open file, or an object that holds one. Containers and dataclasses are copied around them.
    """

    def __init__(self, value: Any) -> None:
        pickled = _Pickled(value, partial(_is_passed_on, copyable={}))
        self._data, self._kept = pickled.data, pickled.kept
        self._spans: list[slice] = []
        self._file: IO[bytes] | None = None
        if pickled.buffers:
            self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            for buffer in pickled.buffers:
                start = file.seek(file.tell() + -file.tell() % mmap.PAGESIZE)
                self._spans.append(slice(start, start + file.write(buffer.raw())))
            file.flush()

    def copy(self) -> Any:
        mapped = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY) if self._file else b"")
        return _Unpickler(self._data, self._kept, [mapped[span] for span in self._spans]).load()

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.copy(),)


class _Pickled(pickle.Pickler):
    """A pickle that leaves out large arrays, and the objects that `keep` picks, which it holds by reference."""

    def __init__(self, value: Any, keep: Callable[[Any], bool]) -> None:
        self.keep = keep
        self.kept: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(stream := io.BytesIO(), protocol=5, buffer_callback=partial(_stays_inside, self.buffers))
        self.dump(value)
        self.data = stream.getvalue()

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in _NUMBERS or not self.keep(obj):
            return None
        self.kept.append(obj)
        return len(self.kept) - 1

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.numel() * obj.element_size() >= LARGE:
            with suppress(RuntimeError, TypeError):  # NumPy has no form of it.
                return torch.from_numpy, (obj.numpy(),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, kept: list[Any], buffers: list[Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self.kept = kept

    def persistent_load(self, index: int) -> Any:
        return self.kept[index]


def _stays_inside(outside: list[pickle.PickleBuffer], buffer: pickle.PickleBuffer) -> bool:
    if large := buffer.raw().nbytes >= LARGE:
        outside.append(buffer)
    return not large


def _is_constant(obj: Any) -> bool:
    read_only = isinstance(obj, np.ndarray) and not obj.flags.writeable
    return read_only or isinstance(obj, _CONSTANTS) or type(obj) is object


def _is_passed_on(obj: Any, copyable: dict[int, Any]) -> bool:
    """Whether `obj` is constant or live. `copyable` has those known to be neither, by id, so none is tried twice."""
    if _is_constant(obj):
        return True
    if id(obj) in copyable or type(obj) in _CONTAINERS:
        return False
    parts: dict[int, Any] = {}
    if container := isinstance(obj, _CONTAINERS) or is_dataclass(obj):
        copyable[id(obj)] = obj  # for the time being, since it may hold itself

    def keep(part: Any) -> bool:
        if container:
            return _is_passed_on(part, copyable)
        if _is_constant(part) or id(part) in copyable:
            return True
        # These can be pickled, but a copy would be cut off from the original, or would close what they both hold.
        shared = isinstance(part, torch.Tensor) and part.is_cpu and part.is_shared()
        if shared or isinstance(part, BaseProxy | np.memmap) or hasattr(type(part), "__del__"):
            raise pickle.PicklingError
        parts[id(part)] = part
        return False

    try:
        trial = _Pickled(obj, keep)
        _Unpickler(trial.data, trial.kept, trial.buffers).load()
    except Exception:  # Each kind of live object refuses in its own way.
        copyable.pop(id(obj), None)
        return True
    copyable |= parts
    return False
