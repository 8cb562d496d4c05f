"""A record of the Python state that a graph was built against, which is quick to compare with the present."""

import copy
import inspect
import operator
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

from lit_rl.graph.traceable import HOOKS, global_module_hooks, is_ours

_CONTAINERS = (dict, list, set)
_PARTS = ("training", "_parameters", "_buffers", "_modules", *HOOKS)
_UNUSED_BY_CALLS = vars(nn.Module()).keys() - set(_PARTS)  # such as the hooks on `state_dict`


class Snapshot:
    """The attributes, modes and hooks of an agent and its parts, and where their tensors lie, but not their values.

    Args:
        skipped: Children of the agent to leave out.
    """

    def __init__(self, agent: nn.Module, skipped: Collection[nn.Module] = ()) -> None:
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._empty: list[Any] = []
        self._selections: list[tuple[dict[str, Any], Any, Any]] = []
        self._holders: list[dict[Any, Any]] = []  # of the tensors, which they have under `_keys`
        self._keys: list[Any] = []
        self._aliases: list[Tensor] = []
        self._addresses: list[int] = []

        self._attributes = vars(agent)
        self._methods = {name for kind in type(agent).__mro__ for name, each in vars(kind).items() if callable(each)}
        self._methods -= {"forward", *self._attributes}  # An agent has no `forward`, but Lightning's ddp sets one.
        self.add(self._attributes, _settings_of(agent))
        for part in {part for child in agent.children() if child not in skipped for part in child.modules()}:
            # The attributes of a `volatile` part, such as running statistics, reach a graph only through its buffers.
            self.add(vars(part), _PARTS if getattr(type(part), "volatile", False) else None)
        for hooks in global_module_hooks():
            self.add_container(hooks)

    def add(self, mapping: dict[str, Any], names: Iterable[str] | None = None) -> None:
        """Record a dict, or some of its items, and what the containers among them hold."""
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
                self._holders.append(holder)
                self._keys.append(key)
                self._aliases.append(tensor.detach())
                self._addresses.append(tensor.data_ptr())

    def holds(self) -> bool:
        """Whether all is as it was. The loops run in C, since a policy asks before each action."""
        try:
            tensors = list(map(operator.getitem, self._holders, self._keys))
            return (
                not any(self._empty)
                and self._containers == self._copies
                and all(select(mapping) == values for mapping, select, values in self._selections)
                and self._methods.isdisjoint(self._attributes)
                and list(map(Tensor.data_ptr, tensors)) == self._addresses  # as a move to shared memory changes
                and all(map(Tensor.is_set_to, tensors, self._aliases))
            )
        except (KeyError, RuntimeError, TypeError, ValueError):  # An item is gone, or `==` met another tensor or array.
            return False

    def restore(self) -> None:
        for container in self._empty:
            container.clear()
        for container, items in zip(self._containers, self._copies, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        for mapping, select, values in self._selections:
            mapping.update(zip(select({name: name for name in mapping}), values, strict=True))


def _settings_of(agent: nn.Module) -> list[str]:
    """The attributes that losses and acting may read. Learning rates reach a graph through the optimizers."""
    public = [name for name in vars(agent) if name[0] != "_" and not name.endswith(("learning_rate", "forward"))]
    if is_ours(type(agent)):
        return [
            *_PARTS,
            *(name for name in public if not isinstance(vars(agent)[name], _CONTAINERS)),
        ]
    # Most private attributes are the fit's own bookkeeping, but not those that the user's classes name.
    users = [
        kind for kind in type(agent).__mro__ if not kind.__module__.startswith(("lit_rl.", "lightning.", "torch."))
    ]
    methods = [inspect.unwrap(each) for kind in users for each in vars(kind).values() if inspect.isfunction(each)]
    named = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
    return [*_PARTS, *public, *(name for name in vars(agent) if name[0] == "_" and name in named)]
