"""A model's open environments: reaching into them, and carrying them from one fit to the next."""

import copy
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from lit_rl.data.collector import Collector, Step
from lit_rl.envs.vector.access import Assignment, reach
from lit_rl.utils.errors import ConfigError, log
from lit_rl.utils.packing import Packed, pack
from lit_rl.utils.seeds import globals_kept


class Environments:
    """Reaches the attributes and methods of each copy and its wrappers, in this process or in subprocesses.

    `indices` picks some of the copies. A batched environment counts as one copy.
    """

    def __init__(self) -> None:
        self.collector: Collector | None = None
        self.assignments: list[Assignment] = []

    def get_attr(self, name: str, indices: Collection[int] | None = None) -> list[Any]:
        """The attribute's value in each copy."""
        return reach(self._opened().envs, "get", name, None, indices)

    def call(self, name: str, *args: Any, indices: Collection[int] | None = None, **kwargs: Any) -> list[Any]:
        """The method's result in each copy."""
        return reach(self._opened().envs, "call", name, (args, kwargs), indices)

    def set_attr(self, name: str, value: Any, indices: Collection[int] | None = None) -> None:
        """Give each copy its own copy of `value`, now or once they are open. Checkpoints keep it."""
        try:
            pack(value)
        except TypeError as error:
            raise ConfigError(
                f"set_attr takes numbers, text, arrays, lists and dicts, but {error}. Use call."
            ) from error
        step, oldest = self._position()
        new = Assignment(step, name, copy.deepcopy(value), None if indices is None else sorted(indices))
        if self.collector is not None:
            new.apply(self.collector.envs)
        # Of those from before every episode under way, only the latest for each attribute matters.
        old = {(each.name, str(each.indices)): each for each in self.assignments if each.step < oldest}
        kept = sorted(old.values(), key=lambda each: each.step)
        self.assignments = [*kept, *(each for each in self.assignments if each.step >= oldest), new]

    def open(self, make_collector: Callable[[], Collector]) -> Collector:
        if self.collector is None:
            with globals_kept():  # An unbroken run would draw nothing here.
                self.collector = make_collector()
                self._assign_all()
        return self.collector

    def close(self) -> None:
        collector, self.collector = self.collector, None
        if collector is not None:
            collector.close()

    def _assign_all(self) -> None:
        for each in self.assignments:
            each.apply(self._opened().envs)

    def _position(self) -> tuple[int, int]:
        """The step that assignments belong to, and the first step of the oldest episode under way."""
        return -1, 0

    def _opened(self) -> Collector:
        if self.collector is None:
            raise ConfigError(
                "The environments are open only while a stage runs, from its hook such as on_train_start."
            )
        return self.collector

    def get_state(self) -> dict[str, Any]:
        return {"assignments": [tuple(each) for each in self.assignments]}

    def set_state(self, state: dict[str, Any]) -> None:
        self.assignments = [Assignment(*each) for each in copy.deepcopy(state["assignments"])]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"collector": None}


class TrainingEnvironments(Environments):
    """Their episodes outlast a fit: `close` keeps them, and `start` brings them back.

    Attributes:
        running: The collector, once it has been reset or restored.
        action: One that the environments have been given, and have not yet answered.
    """

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.running: Collector | None = None
        self.action: np.ndarray | None = None
        self._suspended: dict[str, Any] | None = None  # the collector's state while it is not running
        self._no_steps = np.zeros(num_envs, np.int64)

    @property
    def waiting(self) -> bool:
        """Whether the environments have yet to answer a step, or their first reset."""
        return self.action is not None or self.running is None

    @property
    def lengths(self) -> np.ndarray:
        """The steps so far of the episode under way in each copy."""
        if self.running is not None:
            return self.running.lengths
        return self._suspended["steps"] - self._suspended["_started"] if self._suspended else self._no_steps

    def start(self, seed: np.random.SeedSequence, all_agree: Callable[[bool], bool], replay: bool) -> Step | bool:
        """Bring the open environments back to where they were, or else reset them.

        Args:
            all_agree: Whether the other ranks are back too. One that began anew alone would fall out of step.
            replay: Whether the episodes are this process's to go on with, and not another worker's.

        Returns:
            Whether they are back, or the step that was under way when they stopped.
        """
        collector, step = self._opened(), None
        try:
            with globals_kept():
                state, mid_step = copy.deepcopy(self._suspended), self.action is not None
                exact = bool(state) and collector.restore(state or {}, self.assignments, mid_step, replay)
            if exact and self.action is not None:
                step = collector.step(self.action)
        except Exception as error:  # A changed environment may refuse an action, or fail as it did before.
            log.debug("Restoring the environments failed: %r", error)
            exact = False
        if not (exact := all_agree(exact)):
            if self._suspended is not None:
                log.warning("The environments could not be restored exactly, so they start new episodes.")
                self._assign_all()
            collector.reset(seed)
            self.assignments = [each._replace(step=-1) for each in self.assignments]
        self.running, self._suspended, self.action = collector, None, None
        return step if exact and step is not None else exact

    def close(self) -> None:
        self._suspended, self.running = self._collector_state(), None
        super().close()

    def _position(self) -> tuple[int, int]:
        step = self.running.steps if self.running else self._suspended["steps"] if self._suspended else -1
        return step, max(step, 0) - int(self.lengths.max())

    def _collector_state(self) -> dict[str, Any] | None:
        return self._suspended if self.running is None else self.running.get_state()

    def get_state(self) -> dict[str, Any]:
        try:
            collector: Any = Packed(pack(self._collector_state()))
        except TypeError as error:
            log.warning("The environments are left out of this checkpoint, because of their state_dict: %s.", error)
            collector = {}
        return super().get_state() | {"collector": collector, "action": self.action}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.running, (self._suspended, self.action) = None, copy.deepcopy((state["collector"], state["action"]))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"running": None, "_suspended": self._collector_state()}
