"""A record of the Python state that a graph was built against, which is quick to compare with the present."""

import copy
import inspect
import operator
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

from lit_rl.graph.traceable import HOOKS, LIBRARIES, global_module_hooks, is_ours

_CONTAINERS = (dict, list, set)
_MODULE_STATE = ("training", "_parameters", "_buffers", "_modules", *HOOKS)
_UNUSED_BY_CALLS = vars(nn.Module()).keys() - set(_MODULE_STATE)  # such as the hooks on `state_dict`


class Snapshot:
    """The attributes, modes and hooks of a model and its submodules, and the memory of their tensors, not its values.

    Args:
        skipped: Children of the model to leave out.
    """

    def __init__(self, model: nn.Module, skipped: Collection[nn.Module] = ()) -> None:
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._empty: list[Any] = []
        self._selections: list[tuple[dict[str, Any], Any, Any]] = []
        self._tensor_dicts: list[dict[Any, Any]] = []  # Each holds a tensor under its key in `_tensor_keys`.
        self._tensor_keys: list[Any] = []
        self._aliases: list[Tensor] = []
        self._addresses: list[int] = []

        self._attributes = vars(model)  # A new one that shadows a method counts as a change.
        self._methods = {name for kind in type(model).__mro__ for name, each in vars(kind).items() if callable(each)}
        self._methods -= {"forward", *self._attributes}  # Distributed training replaces `forward` at each step.
        self.add(self._attributes, _watched_attributes(model))
        for part in {part for child in model.children() if child not in skipped for part in child.modules()}:
            # A class sets `volatile` if its plain attributes keep changing, but a graph reads only its buffers.
            self.add(vars(part), _MODULE_STATE if getattr(type(part), "volatile", False) else None)
        for hooks in global_module_hooks():
            self.add_container(hooks)

    def add(self, mapping: dict[str, Any], names: Iterable[str] | None = None) -> None:
        """Record a dict, or some of its items, and the contents of the containers among them."""
        if names is None:
            self.add_container(items := mapping)
        else:
            items = {name: mapping[name] for name in names}
            select = operator.itemgetter(*items)
            self._selections.append((mapping, select, select(mapping)))
            self._add_tensors(mapping, items)
        for name, value in items.items():
            if isinstance(value, _CONTAINERS) and name not in _UNUSED_BY_CALLS:
                self.add_container(value)

    def add_container(self, container: Any) -> None:
        if not container:
            return self._empty.append(container)
        self._containers.append(container)
        self._copies.append(copy.copy(container))
        if isinstance(container, dict):
            self._add_tensors(container, container)

    def _add_tensors(self, holder: dict[Any, Any], keys: Iterable[Any]) -> None:
        for key in keys:
            if isinstance(tensor := holder[key], Tensor):
                self._tensor_dicts.append(holder)
                self._tensor_keys.append(key)
                self._aliases.append(tensor.detach())
                self._addresses.append(tensor.data_ptr())

    def is_current(self) -> bool:
        """Whether nothing has changed. The loops run in C, since this may be called before each run of a graph."""
        try:
            tensors = list(map(operator.getitem, self._tensor_dicts, self._tensor_keys))
            return (
                not any(self._empty)
                and self._containers == self._copies
                and all(select(mapping) == values for mapping, select, values in self._selections)
                and self._methods.isdisjoint(self._attributes)
                and list(map(Tensor.data_ptr, tensors)) == self._addresses  # Moving to shared memory changes these.
                and all(map(Tensor.is_set_to, tensors, self._aliases))
            )
        except KeyError, RuntimeError, TypeError, ValueError:  # An item is gone, or `==` met another tensor or array.
            return False

    def restore(self) -> None:
        for container in self._empty:
            container.clear()
        for container, items in zip(self._containers, self._copies, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        for mapping, select, values in self._selections:
            mapping.update(zip(select({name: name for name in mapping}), values, strict=True))


def _watched_attributes(model: nn.Module) -> list[str]:
    """The model's attributes that a traced function may read. Learning rates reach a graph through the optimizers."""
    public = [name for name in vars(model) if name[0] != "_" and not name.endswith(("learning_rate", "forward"))]
    if is_ours(type(model)):
        return [*_MODULE_STATE, *(name for name in public if not isinstance(vars(model)[name], _CONTAINERS))]
    # Private attributes are the libraries' bookkeeping, except for those that the user's methods mention.
    users = [kind for kind in type(model).__mro__ if kind.__module__.partition(".")[0] not in LIBRARIES]
    methods = [inspect.unwrap(each) for kind in users for each in vars(kind).values() if inspect.isfunction(each)]
    named = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
    return [*_MODULE_STATE, *public, *(name for name in vars(model) if name[0] == "_" and name in named)]
