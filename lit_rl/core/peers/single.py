"""The interface to a fit's other processes, and its form for a fit that has none."""

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from lit_rl.data.episode_tracker import Episode
from lit_rl.utils.seeds import Stream, seed_for

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule


class Peers:
    """One process alone. The forms for ddp and hogwild override what differs.

    Attributes:
        rank: This process's number. Rank 0 logs, evaluates and saves.
        size: How many processes run in lockstep, and so must all take part in each exchange, validation and save.
        in_lockstep: Whether this form's processes run in lockstep, if there are several.
        takes_part: Whether this process runs the validation loop and handles signals.
        replays: Whether this process may replay a checkpoint's actions, to continue its episodes.
        allows_cuda_graphs: Whether an update can be captured on a GPU, which an exchange with others prevents.
        shared_of: The shared weights to step in place of each local parameter.
    """

    rank, size = 0, 1
    in_lockstep, takes_part, replays, allows_cuda_graphs = False, True, True, True
    shared_of: Mapping[Tensor, Tensor] = {}

    def __init__(self, module: RLModule) -> None:
        self.module, self.clock = module, module.clock

    def join(self) -> None:
        """Called by all processes as training starts."""

    def leave(self) -> Peers:
        """The peers that the module has after the fit."""
        return Peers(self.module)

    def timer(self) -> Callable[[], float]:
        """The source of the time by which Lightning steps are ended."""
        return time.monotonic

    def gather[T](self, value: T) -> list[T]:
        """The value of each process in lockstep, by rank."""
        return [value]

    def gather_on_first[T](self, value: T) -> list[T]:
        """Like `gather` on rank 0. Each other rank gets only its own value."""
        return [value]

    def count_steps(self, own_steps: int, acting_ranks: int | None = None) -> None:
        """Advance the clock by a step of the environments, which by default all ranks took."""
        clock = self.clock
        clock.advance(own_steps, clock.env_steps, clock.env_steps + own_steps)

    def skip_step(self) -> None:
        """Called when other ranks have stepped their environments, and this one has not."""

    def end_step_early(self) -> None:
        """End the Lightning step before the environments step again, unless that would put ranks out of step."""
        if self.clock.deadline < np.inf:
            self.clock.deadline = -np.inf

    def share_episodes(self, episodes: list[Episode]) -> None:
        """Add this process's finished episodes to the run's statistics. Other ranks send them to rank 0 later."""
        if self.rank == 0 and not self.in_lockstep:
            self.module.record_episodes(episodes)
        else:
            self.module.reporter.outbox += episodes

    def pool(self, metrics: dict[str, float]) -> dict[str, float]:
        """Called before each row of metrics, to combine those of all ranks. Returns rank 0's `metrics`."""
        return metrics

    def backward(self, loss: Tensor, parameters: list[Tensor]) -> None:
        self.module.manual_backward(loss, inputs=parameters)

    def average(self, gradients: list[Tensor]) -> list[Tensor]:
        """The mean of each gradient over the processes in lockstep."""
        return gradients

    def end_step(self) -> None:
        """Called at the end of each Lightning step."""

    def end_epoch(self, evaluate: Callable[[], None], last: bool) -> None:
        evaluate()

    def _reseed_exploration(self) -> None:
        """The processes start as copies of one, and would otherwise all explore alike."""
        module = self.module
        module.rng = np.random.default_rng(seed_for(module.run_seed, Stream.AGENT, module.env_steps, self.rank))
