"""The base of algorithms that learn from a replay buffer."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor
from torch.nn.functional import mse_loss

from lit_rl.core.module import RLModule
from lit_rl.core.settings import require_defaults
from lit_rl.data.batches import Transitions
from lit_rl.data.hindsight import STRATEGIES, HindsightSampler
from lit_rl.data.readers import NStepReader
from lit_rl.data.recorded import MixedSampler, fill_buffer
from lit_rl.data.replay import ReplayBuffer, slot_bytes
from lit_rl.data.replay_dataset import ReplayDataset
from lit_rl.data.samplers import PrioritizedSampler, Sampler
from lit_rl.envs.goals import REWARD, goal_leaves
from lit_rl.envs.make import EnvSpec
from lit_rl.envs.spaces.observations import Arrays
from lit_rl.functional.returns import td_target
from lit_rl.nn.exploration import HeldNoise
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.memory import memory_limit

LARGEST_BATCH, LONGEST_RETURN = 1_000_000, 10_000


class ReplayModule(RLModule):
    """An off-policy algorithm. It acts at random in the warm-up, and then as `behave` says.

    Args:
        batch_size: Transitions in each minibatch.
        buffer_size: Transitions that replay holds. By default the whole run, up to a million.
        learning_starts: Environment steps of warm-up. A tenth of `total_steps` by default, up to 5,000.
        train_freq: Steps of each environment between rounds of updates.
        gradient_steps: Updates in each round. `num_envs` by default, and -1 means one for each new transition.
        n_steps: How many rewards a target sums before it bootstraps. By default 5 in DQN and DiscreteDDPG, 3 in
            TD3, and else 1, as it always is with `her`.
        exploration_persistence: The time scale, in steps, on which random actions are held and noise is correlated.
            With 1, every step explores independently.
        prioritized_replay: Draw transitions with large TD errors more often.
        priority_alpha: A transition's chance is proportional to its TD error to this power. 0 is uniform.
        priority_beta: The exponent of the importance weights at the start. It rises to 1 over the run.
        her: Also learn from goals that were achieved, in place of the desired ones.
        n_sampled_goal: How many transitions get such a goal, for each one that keeps its own.
        goal_selection_strategy: Where in its episode that goal is from: a later step, the last one, or any.
        demonstrations: The folder or the id of a Minari dataset, to learn from beside the agent's own steps.
        demonstration_share: Their share of each minibatch.
    """

    dataset: ReplayDataset
    default_n_steps = 1
    search_space: ClassVar[dict[str, Any]] = {
        "batch_size": [64, 128, 256],
        "n_steps": [1, 3, 5, 10],
        "exploration_persistence": [1, 4, 16, 64],
    }

    def __init__(
        self,
        env: EnvSpec,
        *,
        batch_size: int = 128,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        train_freq: int = 1,
        gradient_steps: int | None = None,
        n_steps: int | None = None,
        exploration_persistence: int = 16,
        prioritized_replay: bool = False,
        priority_alpha: float = 0.6,
        priority_beta: float = 0.4,
        her: bool = False,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Literal["future", "final", "episode"] = "future",
        demonstrations: str | None = None,
        demonstration_share: float = 0.5,
        hidden_sizes: Sequence[int] = (128, 128),
        learning_rate: float = 2e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, hidden_sizes=hidden_sizes, learning_rate=learning_rate, **kwargs)
        self.batch_size = checks.count("batch_size", batch_size)
        self.buffer_size = checks.optional(checks.count, "buffer_size", buffer_size) or 1_000_000
        warm_up = min(self.total_steps // 10, 5_000) if learning_starts is None else learning_starts
        self.learning_starts = checks.count("learning_starts", warm_up, minimum=0)
        self.train_freq = checks.count("train_freq", train_freq)
        gradient_steps = self.train_freq * self.num_envs if gradient_steps == -1 else gradient_steps
        self.gradient_steps = checks.optional(checks.count, "gradient_steps", gradient_steps) or self.num_envs
        self.n_steps = checks.optional(checks.count, "n_steps", n_steps) or (1 if her else self.default_n_steps)
        self.prioritized_replay, self.her = prioritized_replay, her
        self.n_sampled_goal = checks.count("n_sampled_goal", n_sampled_goal)
        self.goal_selection_strategy = checks.one_of("goal_selection_strategy", goal_selection_strategy, STRATEGIES)
        self.demonstration_share = checks.fraction("demonstration_share", demonstration_share)
        self.demonstrations = None if demonstrations is None else self.refer_to(demonstrations)
        if her:
            self._set_up_hindsight()
        else:
            require_defaults(self, ("n_sampled_goal", "goal_selection_strategy"), "without her")
        if demonstrations is None:
            require_defaults(self, ("demonstration_share",), "without demonstrations")
        self.priority_alpha = checks.fraction("priority_alpha", priority_alpha)
        self.priority_beta = checks.fraction("priority_beta", priority_beta)

        self.persistence = checks.count("exploration_persistence", exploration_persistence, maximum=LONGEST_RETURN)
        held = self.persistence > 1 and self.actions.continuous and not self.actions.choices
        self.warm_up_noise = HeldNoise((self.num_envs, self.actions.continuous), [self.persistence]) if held else None

        self._check_sizes()
        if self.learning_starts >= self.total_steps:
            raise ConfigError(
                f"Nothing would be learned: learning_starts ({self.learning_starts:,}) must be below total_steps "
                f"({self.total_steps:,})."
            )

    def _set_up_hindsight(self) -> None:
        self.preprocess.share_statistics(*goal_leaves(self.layout))
        if self.prioritized_replay:
            raise ConfigError("With her a transition's error changes with each goal, so turn prioritized_replay off.")
        if self.hparams["normalize_rewards"] is True:
            raise ConfigError("With her most rewards are not those that were seen, so leave normalize_rewards at auto.")
        self.reward_normalizer = None

    def _check_sizes(self) -> None:
        if self.her and self.n_steps > 1:
            raise ConfigError("With her the later actions were chosen for another goal, so n_steps must be 1.")
        checks.count("batch_size", self.batch_size, maximum=LARGEST_BATCH)
        checks.count("n_steps", self.n_steps, maximum=LONGEST_RETURN)
        if self.batch_size > self.buffer_size:
            raise ConfigError(f"batch_size ({self.batch_size:,}) must not exceed buffer_size ({self.buffer_size:,}).")

    def apply_settings(self) -> None:
        self._check_sizes()
        super().apply_settings()

    def behave(self, obs: Arrays) -> np.ndarray:
        """The exploring action after the warm-up, from raw arrays. `explore` adds the warm-up and epsilon."""
        return self.greedy(obs)

    @property
    def warming_up(self) -> bool:
        """Whether it acts at random. A run that starts from a clone never does."""
        return self.clock.env_steps < self.dataset.learning_starts and self.anchor is None

    def explore(self, obs: Arrays, memory: np.ndarray) -> np.ndarray:
        return self.warm_up_actions(obs) if self.warming_up else self.behave(obs)

    def warm_up_actions(self, obs: Arrays) -> np.ndarray:
        """Uniform actions. In the first half, continuous ones are instead held, and mostly near their bounds.

        Held actions reach states that jitter never does. But alone they would leave too little data near the start.
        """
        if self.warm_up_noise is None or 2 * self.clock.env_steps >= self.dataset.learning_starts:
            return self.random_actions(obs, np.arange(self.num_envs))
        return np.tanh(2 * self.warm_up_noise.sample(self.rng)).astype(np.float32)

    def random_actions(self, obs: Arrays, envs: np.ndarray) -> np.ndarray:
        legal = self.frames.newest(obs)[-1][envs] if self.layout.mask_size else None
        return self.actions.random(self.rng, len(envs), legal)

    def td_loss(
        self, batch: Transitions, value: Tensor, next_value: Tensor, penalty: Callable[..., Tensor] = mse_loss
    ) -> dict[str, Tensor]:
        """The loss on the TD errors. next_value: [B]; value: [B], or [K, B] from K critics.

        Prioritised replay gets its errors from here.
        """
        if next_value.shape != batch.reward.shape or value.shape[-1:] != next_value.shape or value.ndim > 2:
            raise ConfigError(
                f"td_loss needs a value and a next value for each of {len(batch.reward)} transitions, but got the "
                f"shapes {list(value.shape)} and {list(next_value.shape)}. Drop a last axis of 1 with squeeze(-1)."
            )
        target = td_target(batch.reward, batch.discount, next_value)
        target = target if value.ndim == 1 else target.expand_as(value)
        if batch.weight is None:
            return {"loss": penalty(value, target)}
        errors = (target - value).abs().view(-1, len(next_value)).mean(0)
        return {"loss": (batch.weight * penalty(value, target, reduction="none")).mean(), "td_errors": errors}

    def make_dataset(self) -> ReplayDataset:
        return ReplayDataset(self)

    @property
    def replay_capacity(self) -> int:
        return min(self.buffer_size, self.total_steps)

    def make_buffer(self) -> ReplayBuffer:
        capacity = self.replay_capacity
        copies = self.trainer.num_devices if self.has_trainer else 1  # Each process has its own buffer.
        each, limit = slot_bytes(self.layout, self.actions), memory_limit()
        if copies * capacity * each > limit:
            raise ConfigError(
                f"A replay of {capacity:,} transitions of {each:,} bytes{f' in {copies} workers' * (copies > 1)} needs "
                f"{copies * capacity * each / 1e9:,.1f} GB, but there are {limit / 1e9:,.1f} GB. Lower buffer_size."
            )
        return ReplayBuffer(capacity, self.num_envs, self.layout, self.actions, self.frames)

    def make_sampler(self) -> Sampler:
        """A sampler over a new buffer, and over any demonstrations."""
        buffer = self.make_buffer()
        if self.prioritized_replay:
            reader = NStepReader(buffer, self.n_steps, self.scale_reward)
            own: Sampler = PrioritizedSampler(reader, self.clock, self.priority_alpha, self.priority_beta)
        else:
            own = self._uniform_sampler(buffer)
        if self.demonstrations is None:
            return own
        return MixedSampler(own, self.demonstration_sampler(), self)

    def demonstration_sampler(self) -> Sampler:
        assert self.demonstrations is not None
        return self._uniform_sampler(fill_buffer(self.demonstrations.read(), self))

    def _uniform_sampler(self, buffer: ReplayBuffer) -> Sampler:
        reader = NStepReader(buffer, self.n_steps, self.scale_reward)
        if not self.her:
            return Sampler(reader)
        if REWARD not in self.make_env.goal_methods:
            raise ConfigError(
                f"her needs a method {REWARD}(achieved_goal, desired_goal, info), on the environment or, if a "
                "wrapper changes the rewards or the goals, on that."
            )
        buffer.large_frames = False  # A terminal frame must be kept, since another goal may not end there.
        return HindsightSampler(reader, self)
