"""Running a network on the collector's arrays."""

import inspect
import threading
from collections.abc import Callable
from contextlib import nullcontext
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
    """Floats are cast on the way, since not every device has float64."""
    dtype = cast(torch.dtype, module.dtype) if tensor.is_floating_point() else None
    return tensor.to(module.device, dtype, non_blocking=module.device.type == "cuda")


class Inference:
    """`function(preprocessed observation)` from arrays to an array, without gradients.

    With a memory, the function takes that too and also returns the new one, which then replaces the old in place.

    Args:
        turn: The lock of all the module's graphs, since tracing swaps its weights for copies. None means eager.
    """

    def __init__(self, module: Any, function: Callable[..., Any], turn: "threading.RLock | None" = None) -> None:
        self.module, self.function, self._turn = module, function, turn or nullcontext()
        self.device_type = module.device.type
        self.graph: ModuleGraph | None = None
        self._traces_left = 1 + RETRACES if turn else 0
        self._evaluated_at: int | None = None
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
        """The graph's results, unless the function has to run eagerly."""
        with self._turn:
            if self._may_have_changed() and self.graph is not None and not self.graph.is_current():
                self._renew()
            if (graph := self.graph) is not None:
                try:
                    return graph(*inputs) if graph.arrays else _on_arrays(graph, inputs)
                except UntraceableError as reason:
                    explain(self.module, "Acting", reason)
                    self.graph = None
        return None

    def _may_have_changed(self) -> bool:
        """Not inside a Lightning step or an evaluation, where only lit_rl's code runs. So a fit seldom has to check."""
        module = self.module
        if (learner := getattr(module, "_learner", None)) is None or not learner.runs_no_user_code:
            return True
        if module._current_fx_name == "training_step":
            return False
        last, self._evaluated_at = self._evaluated_at, module.env_steps if module.evaluating else None
        return last is None or last != self._evaluated_at


def _on_arrays(function: Callable[..., list[Tensor]], inputs: Arrays) -> list[np.ndarray]:
    return [result.numpy(force=True) for result in function(*map(torch.from_numpy, inputs))]


class InferenceCache:
    """One `Inference` for each of a module's networks and methods that it has run.

    Any other function runs eagerly and is not kept: it may be new at each call, and may read anything.
    """

    def __init__(self) -> None:
        self._known: dict[Callable[..., Any], Inference] = {}
        self._turn = threading.RLock()

    def get(self, module: Any, function: Callable[..., Any]) -> Inference:
        if function.__hash__ is not None and (inference := self._known.get(function)) is not None:
            return inference
        if not _belongs_to(module, function):
            return Inference(module, function)
        with self._turn:
            return self._known.setdefault(function, Inference(module, function, self._turn))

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
