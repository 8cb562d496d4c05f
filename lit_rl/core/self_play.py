"""The pool of an agent's own earlier policies, which are its opponents in a game for two."""

import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lit_rl.envs.multi_agent.two_players import random_move
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, did_you_mean

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

OPTIONS = {"pool_size": 10, "interval": None, "randomness": 0.2}


class OpponentPool:
    """Takes a copy of the policy at regular steps. Each game's opponent is one of the latest, drawn uniformly.

    Attributes:
        newest: The number of the latest copy. They are counted from 0, which is the policy as training began.
        weights: Those of each copy. One more than `pool_size` is kept, for games that began before the latest.
    """

    def __init__(self, module: RLModule, options: Mapping[str, Any] | None) -> None:
        if not isinstance(options, Mapping | None):
            raise ConfigError(f"self_play must be a mapping with any of {', '.join(OPTIONS)}, not {options!r:.80}.")
        for name in (options or {}).keys() - OPTIONS.keys():
            raise ConfigError(f"self_play has no setting {name}.{did_you_mean(str(name), OPTIONS)}")
        size, interval, randomness = (OPTIONS | dict(options or {})).values()
        self.module, self.size = module, checks.count("self_play.pool_size", size, maximum=1_000)
        self.interval = checks.optional(checks.count, "self_play.interval", interval)
        self.randomness = checks.fraction("self_play.randomness", randomness)
        self.newest, self._taken_at = 0, 0
        self.weights: dict[int, dict[str, Tensor]] = {}
        self._players: dict[int, tuple[int, RLModule]] = {}  # by slot: a copy's number, and a module that holds it

    def join(self, env: Any) -> None:
        """Supply the opponents of a training environment."""
        if not self.weights:
            self._take_copy()
        env.unwrapped.pool = self

    def observe(self) -> None:
        """Called after each step of the training environments."""
        if self.module.env_steps - self._taken_at >= (self.interval or math.ceil(self.module.total_steps / 100)):
            self.newest += 1
            self._take_copy()

    def _take_copy(self) -> None:
        state = self.module.state_dict()
        self.weights[self.newest] = {name: value.to("cpu", copy=True) for name, value in state.items()}
        self.weights = {number: each for number, each in self.weights.items() if number >= self.newest - self.size}
        self._taken_at = self.module.env_steps

    def draw(self, newest: int, rng: np.random.Generator) -> _Opponent:
        """Most opponents make few random moves and some make many, so the agent meets every kind of position."""
        number = int(rng.integers(max(newest - self.size + 1, 0), newest + 1))
        epsilon = rng.random() ** (1 / self.randomness - 1) if self.randomness else 0.0  # Its mean is `randomness`.
        return _Opponent(self, number, epsilon, rng)

    def player(self, number: int) -> RLModule:
        """A module with the weights of a copy, or of the oldest one left. Modules are reused, so few are traced."""
        number = max(number, min(self.weights)) if number <= self.newest else self.newest
        held, player = self._players.get(slot := number % (self.size + 1), (None, None))
        if player is None:
            player = self.module.twin()
            player.inference.promise = object()  # Only its weights change, and they stay in place.
        if held != number:
            player.load_state_dict(self.weights[number])
            self._players[slot] = number, player
        return player

    def get_state(self) -> dict[str, Any]:
        return {"newest": self.newest, "taken_at": self._taken_at, "weights": dict(self.weights)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.newest, self._taken_at, self._players = state["newest"], state["taken_at"], {}
        self.weights = copy.deepcopy(state["weights"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_players": {}}


class _Opponent:
    """One of the pool, for one game. All its randomness comes from the game's generator, so a game can be replayed."""

    def __init__(self, pool: OpponentPool, number: int, epsilon: float, rng: np.random.Generator) -> None:
        self.pool, self.number, self.epsilon, self.rng = pool, number, epsilon, rng
        self.reset()

    def reset(self) -> None:
        module = self.pool.module
        self._obs: Arrays | None = None
        self._memory, self._last_action = np.zeros((1, module.memory_size), np.float32), module.layout.no_action(1)

    def __call__(self, observation: Any, mask: Any) -> int:
        player = self.pool.player(self.number)
        layout, space = player.layout, player.actions.space
        frames = (*[leaf[None] for leaf in layout.split(observation)], *self._last_action)
        if layout.mask_size:
            frames += (np.ones((1, layout.mask_size), bool) if mask is None else np.array([mask], bool),)
        self._obs = player.frames.start(frames) if self._obs is None else player.frames.push(self._obs, frames)
        if hasattr(player, "probabilities"):
            chances = player.infer(player.probabilities, self._obs, self._memory)[0].cumsum(dtype=float)  # type: ignore[arg-type]
            move = int(space.start + chances.searchsorted(self.rng.random() * chances[-1], side="right"))
        else:
            move = player.actions.to_single(player.greedy(self._obs, self._memory))
        if self.rng.random() < self.epsilon:
            move = random_move(space, mask, self.rng)
        if layout.sees_action:
            self._last_action = (np.array([[move - space.start + 1]]),)
        return move
