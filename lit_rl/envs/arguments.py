"""Copying an environment's arguments, so that what one copy of the environment changes reaches no other."""

import copyreg
import io
import mmap
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import IO, Any

import numpy as np
import torch

from lit_rl.envs.generators import GENERATORS
from lit_rl.utils.errors import ConfigError, blamed_on_settings

# Arrays of at least this many bytes are copied on write, so a table that is only read is in memory once for all copies.
LARGE = 1 << 22

_PLAIN = {type(None), bool, int, float, dict, list, tuple, set, frozenset, bytearray, pickle.PickleBuffer}
_CONSTANTS = (str, bytes, type, FunctionType, BuiltinFunctionType, MethodWrapperType, ModuleType)
_HANDLE_PACKAGES = set("asyncio concurrent logging multiprocessing queue socket subprocess tempfile threading".split())
_CANNOT_COPY = (
    "Each copy of the environment needs arguments of its own. Create this one inside the environment or, to share it, "
    "pass a function that returns it"
)

# Copies that have a `__del__` are never freed, because it could close a file or a connection that others still use.
_KEPT_ALIVE: list[Any] = []


class Snapshot:
    """A value as it was when the snapshot was made, of which `copy` gives deep copies.

    Constants and handles, such as queues, locks, connections and open files, are shared. An object that holds one is
    copied around it.
    """

    def __init__(self, value: Any) -> None:
        with blamed_on_settings(_CANNOT_COPY):
            pickler = _Pickler(value)
        self._data, self._shared, self.has_generators = pickler.data, pickler.shared, bool(pickler.generators)
        self._originals = pickler.with_finalizers  # Freeing one could close its handles too.
        self._spans: list[slice] = []
        self._file: IO[bytes] | None = None
        if pickler.buffers:
            self._file = file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, file.close)
            for buffer in pickler.buffers:
                start = file.seek(file.tell() + -file.tell() % mmap.PAGESIZE)
                self._spans.append(slice(start, start + file.write(buffer.raw())))
            file.flush()

    def copy(self) -> Any:
        return self.copy_with_generators()[0]

    def copy_with_generators(self) -> tuple[Any, list[Any]]:
        """A copy, and the random generators inside it."""
        mapped = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY) if self._file else b"")
        unpickler = _Unpickler(io.BytesIO(self._data), buffers=[mapped[span] for span in self._spans])
        unpickler.shared = self._shared
        with blamed_on_settings(_CANNOT_COPY):
            value, generators, with_finalizers = unpickler.load()
        _KEPT_ALIVE.extend(with_finalizers)
        return value, generators

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.copy(),)


class _Pickler(pickle.Pickler):
    """Pickles a value, apart from its large arrays and the objects that copies share."""

    def __init__(self, value: Any) -> None:
        self.shared: list[Any] = []
        self.copied: dict[int, Any] = {}
        self.generators: list[Any] = []
        self.with_finalizers: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(stream := io.BytesIO(), protocol=5, buffer_callback=partial(_is_small, self.buffers))
        self.dump((value, self.generators, self.with_finalizers))  # Both lists fill while `value` is pickled.
        self.data = stream.getvalue()

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in _PLAIN or id(obj) in self.copied:
            return None
        if isinstance(obj, threading.Thread) and self._is_own_method(getattr(obj, "_target", None)):
            raise ConfigError(f"{_CANNOT_COPY}: the thread {obj.name} would update only the original.")
        if not self._is_own_method(obj) and _is_shared(obj):
            self.shared.append(obj)
            return len(self.shared) - 1
        self.copied[id(obj)] = obj
        if isinstance(obj, GENERATORS):
            self.generators.append(obj)
        if hasattr(type(obj), "__del__"):
            self.with_finalizers.append(obj)
        return None

    def _is_own_method(self, obj: Any) -> bool:
        """Whether `obj` is a method of an object that is being copied, and so must be bound to the copy."""
        return type(obj) is MethodType and id(obj.__self__) in self.copied

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and obj.numel() * obj.element_size() >= LARGE:
            with suppress(RuntimeError, TypeError):  # NumPy cannot represent it.
                return torch.from_numpy, (obj.numpy(),)
        if hasattr(type(obj), "__getattr__") and not hasattr(type(obj), "__setstate__"):
            # Unpickling would ask the empty object for `__setstate__`, and many a `__getattr__` fails at that.
            reduced = obj.__reduce_ex__(5)
            if len(reduced) == 5 and isinstance(reduced[2], dict):
                return *reduced, _set_attributes
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    shared: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.shared[index]


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)


def _is_small(large_buffers: list[pickle.PickleBuffer], buffer: pickle.PickleBuffer) -> bool:
    if large := buffer.raw().nbytes >= LARGE:
        large_buffers.append(buffer)
    return not large


def _is_shared(obj: Any) -> bool:
    """Whether `obj` itself is a constant or a handle. One that is neither, and cannot be copied, is refused."""
    kind = type(obj)
    if isinstance(obj, np.ndarray):
        return not obj.flags.writeable or isinstance(obj, np.memmap)
    if isinstance(obj, torch.Tensor):
        return obj.is_cpu and obj.is_shared()
    if isinstance(obj, io.IOBase):
        return not isinstance(obj, io.StringIO | io.BytesIO)
    if isinstance(obj, _CONSTANTS) or kind in (object, MethodType):
        return True
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    if _HANDLE_PACKAGES.intersection(packages) or ("_ctypes" in packages and not getattr(obj, "_b_needsfree_", True)):
        return True
    try:
        return kind not in copyreg.dispatch_table and isinstance(obj.__reduce_ex__(5), str)  # the name of a global
    except Exception as error:  # Each kind of handle refuses in its own way.
        is_handle = packages[0] in sys.stdlib_module_names or hasattr(kind, "close")
        if is_handle and not isinstance(obj, Iterator):
            return True
        raise ConfigError(f"{_CANNOT_COPY}: a {kind.__qualname__} cannot be copied.") from error
