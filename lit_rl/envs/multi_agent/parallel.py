"""Agents that act at the same time and share one policy."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from lit_rl.envs.episode_info import ENDING, read_ending
from lit_rl.envs.multi_agent.agents import mask_of, shared_spaces
from lit_rl.envs.spaces.masks import MASK
from lit_rl.envs.vector.arrays import as_batch
from lit_rl.envs.vector.batched import IDLE, Results


class ParallelAgents(VectorEnv):
    """Each agent of some copies of a PettingZoo parallel environment, as one environment of a vector.

    An agent that has finished, or has yet to join, is idle. A copy is reset once none of its agents is left.

    Attributes:
        games: For each agent, how many games its copy has finished since `reset`.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}  # type: ignore[misc]
    may_idle = True

    def __init__(self, copies: Sequence[Any]) -> None:
        self.copies, self.agents = copies, list(copies[0].possible_agents)
        self.num_envs = len(copies) * len(self.agents)
        self.single_observation_space, self.single_action_space = shared_spaces(copies[0])
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._obs: list[Any] = [None] * self.num_envs
        self.games = np.zeros(self.num_envs, np.int64)
        info: dict[str, Any] = {}
        for index, copy in enumerate(self.copies):
            obs, infos = copy.reset(seed=None if seed is None else seed + index, options=options)
            self._show(index, obs, infos, info)
        return as_batch(self.single_observation_space, self._obs), info

    def step(self, actions: Any) -> Results:
        each, info = list(iterate(self.action_space, actions)), dict[str, Any]()
        reward, idle = np.zeros(self.num_envs), np.ones(self.num_envs, bool)
        terminated, truncated = idle.copy(), ~idle
        for index, copy in enumerate(self.copies):
            rows = {agent: row for agent, row in self._rows(index).items() if agent in copy.agents}
            obs, rewards, terminations, truncations, infos = copy.step(
                {agent: each[row] for agent, row in rows.items()}
            )
            for agent, row in rows.items():
                idle[row], reward[row] = False, rewards[agent]
                terminated[row], truncated[row] = terminations[agent], truncations[agent]
            for agent, row in self._rows(index).items():
                if terminated[row] or truncated[row]:
                    last, own = deepcopy(obs.get(agent, self._obs[row])), infos.get(agent, {})
                    final = {ENDING: read_ending(own)} | _mask_info(last, own)
                    self._add_info(info, {"final_obs": last, "final_info": final}, row)
            if not copy.agents:
                obs, infos = copy.reset()
                self.games[[*self._rows(index).values()]] += 1
            self._show(index, obs, infos, info)
        return (
            as_batch(self.single_observation_space, self._obs),
            reward,
            terminated,
            truncated,
            info | {IDLE: idle.nonzero()[0]},
        )

    def close_extras(self, **kwargs: Any) -> None:
        for copy in self.copies:
            copy.close()

    def _rows(self, index: int) -> dict[Any, int]:
        return {agent: row for row, agent in enumerate(self.agents, index * len(self.agents))}

    def _show(self, index: int, obs: dict[Any, Any], infos: dict[Any, Any], info: dict[str, Any]) -> None:
        """An idle agent is shown what another sees, since the policy needs some valid input."""
        present = self.copies[index].agents
        for agent, row in self._rows(index).items():
            seen_by = agent if agent in present else present[0]
            self._obs[row] = obs[seen_by]
            self._add_info(info, _mask_info(obs[seen_by], infos.get(seen_by, {})), row)


def _mask_info(obs: Any, info: dict[str, Any]) -> dict[str, Any]:
    return {} if (mask := mask_of(obs, info)) is None else {MASK: np.asarray(mask)}
