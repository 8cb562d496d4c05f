"""Which modules are safe to trace. A graph replays their tensor operations, and runs none of their Python code."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

# The layers that are traced by default. The tests compare their traced updates with eager ones.
LAYERS = frozenset(
    getattr(nn, name)
    for name in """
    Sequential ModuleList ModuleDict Identity Flatten Unflatten Linear Conv1d Conv2d
    MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool2d LSTMCell
    BatchNorm1d BatchNorm2d GroupNorm LayerNorm RMSNorm Dropout Dropout2d
    ELU GELU Hardtanh LeakyReLU Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softplus Tanh
    """.split()
)

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
LIBRARIES = {"lit_rl", "torch", "lightning", "numpy"}  # Any code outside these and Python's own is the user's.
_BUILDERS = ("encoder", "build_optimizer")  # A model calls these attributes only to build its parts.


def global_module_hooks() -> list[dict[int, Any]]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS]


def hooks_on(module: nn.Module) -> Iterator[str]:
    """A description of each hook that calling the module would run."""
    if any(global_module_hooks()):
        yield "there is a global hook on modules"
    for name, part in module.named_modules():
        if any(getattr(part, hooks) for hooks in HOOKS):
            yield f"{name or type(part).__name__} has a hook"


def has_gradient_hook(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def is_ours(kind: Any) -> bool:
    """Whether lit_rl defines a class or a function."""
    return (getattr(kind, "__module__", None) or "").startswith("lit_rl.")


def is_known(module: nn.Module) -> bool:
    """Whether a module runs only lit_rl's code and `LAYERS`, on plain tensors, and so has no hidden Python state."""
    parts = list(module.modules())
    return (
        all(map(_is_known_class, set(map(type, parts))))
        and all(type(tensor) in (nn.Parameter, Tensor) for tensor in (*module.parameters(), *module.buffers()))
        and not any(_adds_code(part, name, value) for part in parts for name, value in vars(part).items())
    )


def _is_known_class(kind: type) -> bool:
    methods = (each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each))
    return (is_ours(kind) or kind in LAYERS) and all(map(_is_from_a_library, methods))


def _is_from_a_library(function: Any) -> bool:
    """This goes by the function's globals, since `functools.wraps` copies its `__module__`."""
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package in LIBRARIES or package in sys.stdlib_module_names


def _adds_code(part: nn.Module, name: str, value: Any) -> bool:
    """Whether an instance's attribute replaces one of its methods, or is a function of the user's."""
    if not callable(value) or name in _BUILDERS:
        return False
    if (method := getattr(type(part), name, None)) is not None:  # Distributed training binds `forward` to itself.
        return getattr(value, "__func__", None) is not method or value.__self__ is not part
    if name.startswith("_") or inspect.isbuiltin(value) or is_ours(type(value)):
        return False
    return not (hasattr(value, "__globals__") and _is_from_a_library(value))
