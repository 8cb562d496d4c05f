"""A turn-based game for two, as the environment of one of its players."""

import copy
import pkgutil
from collections.abc import Callable
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from lit_rl.envs.hooks import SUMMARY
from lit_rl.envs.multi_agent.agents import mask_of, shared_spaces
from lit_rl.envs.persistent_state import layers
from lit_rl.envs.spaces.masks import MASK
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError, blamed_on_settings

# Takes an observation and its action mask, or None, and gives a move. A `reset` method is called before each game.
Opponent = Callable[[Any, Any], Any]

GAME_ARGUMENTS = ("opponent", "side")
MOST_DEALS = 1_000  # the games in a row that may end before the agent's first move


class Opponents(Protocol):
    """Earlier policies, numbered from 0 up to `newest`."""

    newest: int

    def draw(self, newest: int, rng: np.random.Generator) -> Opponent: ...


class TwoPlayerGame(gym.Env):
    """A step is the agent's move, and then the opponent's moves until it is the agent's turn again.

    Args:
        game: A PettingZoo `AECEnv`.
        opponent: `random`, an `Opponent`, or the import path of one. By default training draws from `pool`, and
            everything else plays at random.
        side: 0 or 1 to always play that one of the game's `possible_agents`. By default the sides alternate.
    """

    def __init__(self, game: Any, opponent: str | Opponent | None = None, side: int | None = None) -> None:
        if len(game.possible_agents) != 2:
            raise ConfigError(
                f"A turn-based game must have two players, but this one has {len(game.possible_agents)}. If its agents "
                "can act at the same time, use its parallel_env."
            )
        self.game, self.metadata = game, getattr(game, "metadata", {})
        self.render_mode = getattr(game.unwrapped, "render_mode", None)
        self.observation_space, self.action_space = shared_spaces(game)
        if not isinstance(self.action_space, gym.spaces.Discrete):
            raise ConfigError(f"A turn-based game needs Discrete actions, but has {self.action_space}.")
        self.has_own_opponent, self.opponent = opponent is not None, self._find(opponent)
        self.fixed_side = checks.one_of("env_kwargs.side", side, (None, 0, 1))
        self.pool: Opponents | None = None
        self.side, self._restored_newest = 0, None
        self._first_side: int | None = None

    def set_evaluation(self, index: int, copies: int) -> None:
        """Half of the copies begin on each side."""
        self._first_side = index % 2

    def require_unchanged_by(self, outermost: gym.Env) -> None:
        """Earlier policies play inside the wrappers, so those must leave observations and actions as they are."""
        for layer in layers(outermost):
            same = (layer.observation_space, layer.action_space) == (self.observation_space, self.action_space)
            if isinstance(layer, gym.ObservationWrapper | gym.ActionWrapper) or not same:
                raise ConfigError(
                    f"In self-play, {type(layer).__name__} would apply to only one of the two players. Wrap the "
                    "PettingZoo game itself, in a function that you give as env."
                )

    def _find(self, opponent: Any) -> Opponent:
        if opponent in (None, "random"):
            return lambda _, mask: random_move(self.action_space, mask, self.np_random)
        with blamed_on_settings("The opponent must be random, or the import path of a function, as in module:name"):
            found = pkgutil.resolve_name(opponent) if isinstance(opponent, str) else opponent
        if not callable(found) or isinstance(found, type):
            raise ConfigError(f"The opponent must be a function of an observation and a mask, not {opponent!r:.80}.")
        return copy.copy(found)  # A policy keeps the state of its game.

    def state_dict(self) -> dict[str, Any]:
        return {"side": self.side, "newest": None if self.pool is None else self.pool.newest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.side, self._restored_newest = state["side"], state["newest"]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self.fixed_side is not None or seed is None:
            self.side = 1 - self.side if self.fixed_side is None else self.fixed_side
        else:
            self.side = seed % 2 if self._first_side is None else self._first_side
        self.player, newest, self._restored_newest = self.game.possible_agents[self.side], self._restored_newest, None
        if self.pool is not None:
            self.opponent = self.pool.draw(self.pool.newest if newest is None else newest, self.np_random)
        for _ in range(MOST_DEALS):
            self.game.reset(seed=int(self.np_random.integers(2**31)), options=options)
            getattr(self.opponent, "reset", lambda: None)()
            obs, self._unpaid, terminated, truncated, info = self._next_turn()
            if not (terminated or truncated):
                self._total = 0.0
                return obs, info
        raise ConfigError(f"{MOST_DEALS:,} games in a row ended before {self.player} had a move.")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.game.step(int(action))
        obs, reward, terminated, truncated, info = self._next_turn()
        reward, self._unpaid = reward + self._unpaid, 0.0
        self._total += reward
        if terminated or truncated:
            outcome = {"win": self._total > 0, "draw": self._total == 0, "loss": self._total < 0}
            info[SUMMARY] = outcome | info.get(SUMMARY, {})
        return obs, reward, terminated, truncated, info

    def _next_turn(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Let the opponent move. The reward is all that the agent has earned since its last move."""
        game = self.game
        while game.agent_selection != self.player:
            obs, _, terminated, truncated, info = game.last()
            if terminated or truncated:
                game.step(None)
                continue
            move = self.opponent(obs, mask := mask_of(obs, info))
            if not self.action_space.contains(move) or not (mask is None or mask[move - self.action_space.start]):  # type: ignore[attr-defined]
                raise ConfigError(f"The opponent chose {move!r:.80}, which is not a legal move.")
            game.step(int(move))
        obs, reward, terminated, truncated, info = game.last()
        masks = {} if (mask := mask_of(obs, info)) is None else {MASK: mask}
        return obs, float(reward), terminated, truncated, info | masks

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


def random_move(space: Any, mask: Any, rng: np.random.Generator) -> int:
    legal = np.arange(space.n) if mask is None else np.flatnonzero(mask)
    return int(space.start + legal[int(rng.random() * len(legal))])
