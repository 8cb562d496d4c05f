"""Hogwild (Niu et al. 2011): processes that update one shared model without locks."""

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy

from lit_rl.core import loop
from lit_rl.core.team import SharedModel
from lit_rl.seeds import seed_globals
from lit_rl.strategies import processes
from lit_rl.strategies.launcher import HogwildLauncher
from lit_rl.strategies.shared_model import SharedStep, share

T = TypeVar("T")


class HogwildStrategy(ParallelStrategy, SharedModel):
    """Runs `devices` workers, each with a local copy of any LightningModule.

    A worker computes gradients on its copy, steps the shared weights through an optimizer whose state is shared too,
    and pulls the result. The calling process is worker 0: it alone logs and saves, and its model ends up
    with the trained weights.

    Args:
        start_method: By default `fork` on Linux, unless a GPU is in use, and otherwise `spawn`.
        local_device: Where the local copies live, such as `cuda:0`. The shared model stays on the CPU.
    """

    strategy_name = "hogwild"
    is_distributed = True  # so that Lightning deals a map-style dataset out to the workers

    def __init__(self, start_method: Literal["fork", "spawn"] | None = None, local_device: str | None = None) -> None:
        super().__init__()
        self.start_method, self.local_device = start_method, local_device
        self.rank = 0
        self.workers: processes.Workers | None = None  # in worker 0
        self.connection: Connection | None = None  # in the others
        self._steps: list[SharedStep] = []

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("hogwild", cls, description="Workers update one model without locks", override=True)
        strategy_registry.register("hogwild_spawn", cls, start_method="spawn", override=True)

    # What Lightning asks of a strategy. Workers run at their own pace, so in training nothing waits for another.

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return torch.device(self.local_device or self.parallel_devices[self.rank])

    @property
    def global_rank(self) -> int:
        return self.rank

    @property
    def local_rank(self) -> int:
        return self.rank

    @property
    def world_size(self) -> int:
        return len(self.parallel_devices or [None])

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        if self.lightning_module.trainer.training:
            return {"num_replicas": self.world_size, "rank": self.rank}
        return {"num_replicas": 1, "rank": 0}  # Metrics are not combined, so each worker validates on all the data.

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        if name == "pre_setup":  # The only one that waits: for worker 0's `prepare_data`.
            self._from_worker_zero(lambda: None)

    def setup(self, trainer: Trainer) -> None:
        """Until now all workers have drawn the same random numbers, and so have made the same splits of their data."""
        super().setup(trainer)
        self._reseed()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj

    def reduce(self, tensor: T, *args: Any, **kwargs: Any) -> T:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision

    def _configure_launcher(self) -> None:
        self._launcher = HogwildLauncher(self)

    # A fit

    def attach(self, cells: torch.Tensor) -> None:
        """Take up the shared integers: the stop flag, and then a tally for each worker."""
        self._stop, self.tallies = cells.numpy()[:1], cells.numpy()[1:]

    def stop(self) -> None:
        self._stop[0] = 1

    def share_model(self, trainer: Trainer) -> None:
        """Called once a checkpoint has been restored, so worker 0's weights and optimizer state are the ones shared."""
        shares = self._from_worker_zero(lambda: share(trainer.optimizers))
        self._reseed()  # again, since a checkpoint may have brought worker 0's random state
        self._steps = [SharedStep(*pair) for pair in zip(trainer.optimizers, shares, strict=True)]
        self.shared_of = {local: shared for step in self._steps for local, shared in step.shared_of.items()}

    def send(self, message: Any) -> None:
        assert self.connection is not None
        processes.send(self.connection, message)

    def poll(self, trainer: Trainer) -> None:
        if self.workers is not None and not trainer.received_sigterm:  # which the other workers may have got too
            self._deliver()
            self.workers.check()
        if self._stop[0]:
            loop.finish(trainer)

    def finish(self, stop: bool = True) -> None:
        if stop:
            self.stop()
        if self.workers is not None:
            self.workers.join()
            self._deliver()
            for step in self._steps:
                step.pull()

    def release(self) -> None:
        self.stop()
        if self.workers is not None:
            self.workers.close(grace=bool(self._steps))
        for step in self._steps:
            step.remove()
        self._steps, self.shared_of, self.workers, self.on_message = [], {}, None, None

    def _from_worker_zero(self, make: Callable[[], T]) -> T:
        if self.connection is not None:
            return processes.receive(self.connection)
        value = make()
        if self.workers is not None:
            self.workers.broadcast(value)
        return value

    def _reseed(self) -> None:
        if self.rank > 0:
            (seed,) = np.random.SeedSequence([int(torch.randint(2**62, ())), self.rank]).generate_state(1).tolist()
            seed_globals(seed, devices=True)

    def _deliver(self) -> None:
        while self.workers is not None and self.workers.inbox:
            message = self.workers.inbox.popleft()
            if self.on_message is not None:
                self.on_message(message)
