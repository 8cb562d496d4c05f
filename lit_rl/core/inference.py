"""Running a module's networks on NumPy arrays, as traced graphs where possible."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lit_rl.core.update.compilation import RETRACES, explain, traces_acting
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.graph.graph import UntraceableError
from lit_rl.graph.module_graph import ModuleGraph


def to_device(tensor: Tensor, module: LightningModule) -> Tensor:
    """Floats are also cast to the module's dtype, since not every device supports float64."""
    kept = tensor.dtype == torch.float64 and cast(Any, module).preprocess.needs_float64 and module.device.type != "mps"
    dtype = cast(torch.dtype, module.dtype) if tensor.is_floating_point() and not kept else None
    return tensor.to(module.device, dtype, non_blocking=module.device.type == "cuda")


@contextmanager
def evaluation_mode(module: torch.nn.Module) -> Iterator[None]:
    """Unlike `eval()` followed by `train()`, this gives each submodule its own mode back."""
    training = [vars(part) for part in module.modules() if part.training]  # A module's `__setattr__` is slow.
    try:
        for attributes in training:
            attributes["training"] = False
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


class Inference:
    """Preprocesses raw observations, calls `function` on them without gradients, and returns an array.

    Given a memory, the function also takes that and returns the new one, which overwrites the old in place.

    Args:
        cache: The module's cache. Without one, the function runs eagerly.
    """

    def __init__(self, module: Any, function: Callable[..., Any], cache: InferenceCache | None = None) -> None:
        self.module, self.function, self._cache = module, function, cache
        self.device_type = module.device.type
        self.graph: ModuleGraph | None = None
        self._traces_left = 1 + RETRACES if cache else 0
        self._checked_for: object = None  # the cache's `promise` when the graph was last checked
        self._renew()

    def _renew(self) -> None:
        module, self.graph = self.module, None
        if self._traces_left and traces_acting(module, module.compile_setting):
            self._traces_left -= 1
            self.graph = ModuleGraph(self._run, module, arrays=self.device_type == "cpu")

    @torch.no_grad()
    def _run(self, *tensors: Tensor) -> list[Tensor]:
        module, preprocess = self.module, self.module.preprocess
        leaves = len(preprocess.shapes) + bool(preprocess.layout.mask_size)
        placed = [to_device(tensor, module) for tensor in tensors]
        result = self.function(preprocess(tuple(placed[:leaves]), module.dtype), *(memory := placed[leaves:]))
        return list(result) if memory else [result]

    def __call__(self, obs: Arrays, memory: np.ndarray | None) -> np.ndarray:
        if torch.is_autocast_enabled(self.device_type):  # Act in full precision, as the saved policy will.
            with torch.autocast(self.device_type, enabled=False):
                return self(obs, memory)
        inputs: Any = obs if memory is None else (*obs, memory)
        results = (self.graph and self._replay(inputs)) or _on_arrays(self._run, inputs)
        if memory is not None and memory.size:
            memory[:] = results[1]
        return results[0]

    def _replay(self, inputs: Arrays) -> list[Any] | None:
        """The graph's results, or None if the function has to run eagerly."""
        assert self._cache is not None
        with self._cache.lock:
            if (promise := self._cache.promise) is None or promise is not self._checked_for:
                self._checked_for = promise
                if self.graph is not None and not self.graph.is_current():
                    self._renew()
            if (graph := self.graph) is not None:
                try:
                    return graph(*inputs) if graph.arrays else _on_arrays(graph, inputs)
                except UntraceableError as reason:
                    explain(self.module, "Acting", reason)
                    self.graph = None
        return None


def _on_arrays(function: Callable[..., list[Tensor]], inputs: Arrays) -> list[np.ndarray]:
    return [result.numpy(force=True) for result in function(*map(torch.from_numpy, inputs))]


class InferenceCache:
    """One `Inference` for each of a module's networks and methods that it has run.

    Any other function runs eagerly and is not cached, because it may be new at each call and may read anything.

    Attributes:
        lock: Held by whichever graph runs, since tracing swaps the module's weights for copies.
        promise: A token that stays the same object while no user's code can change the module, and is otherwise None.
            A graph is checked against the module once for each token, or at each call if there is none.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Callable[..., Any], bool], Inference] = {}  # by function and training mode
        self.lock = threading.RLock()
        self.promise: object = None

    def get(self, module: Any, function: Callable[..., Any]) -> Inference:
        key = function, module.training
        if function.__hash__ is not None and (inference := self._known.get(key)) is not None:
            return inference
        if not _belongs_to(module, function):
            return Inference(module, function)
        with self.lock:
            return self._known.setdefault(key, Inference(module, function, self))

    @contextmanager
    def unchanging(self, sure: bool = True) -> Iterator[None]:
        """A block in which no user's code changes the module, so each graph is checked only once."""
        self.promise = object() if sure else None
        try:
            yield
        finally:
            self.promise = None

    def clear(self) -> None:
        self._known.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return InferenceCache, ()


def _belongs_to(module: torch.nn.Module, function: Any) -> bool:
    """Whether a function is a part of the module, or a method of such a part's class."""
    if inspect.ismethod(function):
        if getattr(type(function.__self__), function.__name__, None) is not function.__func__:
            return False
        function = function.__self__
    return isinstance(function, torch.nn.Module) and any(function is part for part in module.modules())
