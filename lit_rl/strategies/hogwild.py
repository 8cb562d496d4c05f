"""Hogwild (Niu et al. 2011): processes that update one shared model without locks."""

import copy
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.optim import Optimizer

from lit_rl.core.peers import SharedModel
from lit_rl.core.trainer import loop
from lit_rl.core.trainer.launching import LaunchedStrategy
from lit_rl.graph.optimizer import parameters_of
from lit_rl.strategies import processes
from lit_rl.strategies.launcher import HogwildLauncher
from lit_rl.strategies.shared_model import SharedStep, share
from lit_rl.strategies.shared_rest import SharedRest, share_rest
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import seed_globals

T = TypeVar("T")

# At the end of a run, workers that have finished no batch for this long are taken to hang.
STALL_SECONDS = 20.0


class HogwildStrategy(LaunchedStrategy, SharedModel):
    """Runs `devices` workers, each with a local copy of any LightningModule.

    A worker computes gradients on its copy, steps the shared weights through an optimizer whose state is shared too,
    and pulls the result. Target networks, buffers and normalisers are shared as well. The calling process is worker 0:
    it alone logs and saves, and its model ends up with the trained weights.

    Args:
        start_method: By default `fork` on Linux, unless a GPU is in use, and otherwise `spawn`.
        local_device: Where the local copies live, such as `cuda:0`. The shared model stays on the CPU.
    """

    strategy_name = "hogwild"
    is_distributed = True  # so that Lightning deals a map-style dataset out to the workers

    def __init__(self, start_method: Literal["fork", "spawn"] | None = None, local_device: str | None = None) -> None:
        super().__init__()
        if not hasattr(signal, "SIGUSR2"):
            raise ConfigError(
                "Hogwild needs POSIX signals to watch its workers, and Windows has none. Use WSL, or train in one "
                "process with strategy auto and devices 1."
            )
        self.start_method, self.local_device = start_method, local_device
        self.rank = 0
        self.workers: processes.Workers | None = None  # in worker 0
        self.connection: Connection | None = None  # in the others
        self._steps: list[SharedStep] = []
        self._rest: SharedRest | None = None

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

    def setup_environment(self) -> None:
        """The accelerator only counts the workers, and would refuse a local device that is not its own."""
        assert self.accelerator is not None
        assert self.parallel_devices is not None
        self.accelerator.setup_device(self.parallel_devices[self.rank])
        if isinstance(self.precision_plugin, MixedPrecision):
            self.precision_plugin.device = self.root_device.type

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

    # Checkpoints get copies, since memory that other workers write to as it is saved would not match its checksum.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        return copy.deepcopy(super().optimizer_state(optimizer))

    def make_launcher(self) -> HogwildLauncher:
        return HogwildLauncher(self, _Link(self))

    # A fit

    def choose_start_method(self) -> str:
        try:
            torch.empty(0, device=self.root_device)
        except (AssertionError, ImportError, RuntimeError) as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(
                f"local_device must be a device of this machine, but is {self.local_device}: {reason}"
            ) from None
        on_cpu = self.root_device.type == "cpu"
        if self.start_method == "fork" and not on_cpu:
            raise ConfigError(f"A forked worker cannot use {self.root_device}. Set start_method to spawn.")
        can_fork = sys.platform == "linux" and on_cpu and not torch.cuda.is_initialized()
        return self.start_method or ("fork" if can_fork else "spawn")

    def attach(self, cells: torch.Tensor) -> None:
        """Take up the shared integers: the stop flag, each worker's tally, and each worker's count of batches."""
        self._stop, self.tallies, self._beats = np.split(cells.numpy(), [1, 1 + self.world_size])
        self._last_beat, self._longest_pause = time.monotonic(), 0.0

    def beat(self) -> None:
        """Show that this worker does not hang."""
        self._beats[self.rank] += 1
        before, self._last_beat = self._last_beat, time.monotonic()
        self._longest_pause = max(self._longest_pause, self._last_beat - before)

    def stop(self) -> None:
        self._stop[0] = 1

    def share_model(self, trainer: Trainer) -> None:
        """Called once a checkpoint has been restored, so worker 0's weights and optimizer state are the ones shared."""
        model, optimizers = trainer.lightning_module, trainer.optimizers
        optimized = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        shares, rest = self._from_worker_zero(
            lambda: (share(optimizers), share_rest(model, optimized, self.world_size))
        )
        self._reseed()  # again, since a checkpoint may have brought worker 0's random state
        self._rest = SharedRest(model, optimized, rest, self.rank)
        self._steps = [SharedStep(*pair, self._rest.exchange_copies) for pair in zip(optimizers, shares, strict=True)]
        self.shared_of = {local: shared for step in self._steps for local, shared in step.shared_of.items()}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        for step in self._steps:
            step.adopt_state()
        return super().training_step(*args, **kwargs)

    def send(self, message: Any) -> None:
        assert self.connection is not None
        processes.send(self.connection, message)

    def poll(self, trainer: Trainer) -> None:
        assert self._rest is not None
        self._rest.exchange_statistics()
        self.beat()
        if self.workers is not None:
            self._deliver()
            self.workers.check()
        if self._stop[0]:
            loop.finish(trainer)

    def finish(self, stop: bool = True) -> None:
        if stop:
            self.stop()
        if self.workers is not None:
            # Workers that go on to their own limits may pause for as long as this one did.
            self.workers.join(STALL_SECONDS + (0 if stop else 2 * self._longest_pause), self._beats.sum)
            self._deliver()
            for step in self._steps:
                step.pull()
        if self._rest is not None:
            self._rest.exchange_statistics()
            self._rest.exchange_copies()

    def release(self) -> None:
        self.stop()
        if self.workers is not None:
            self.workers.close(grace=bool(self._steps))
        for step in self._steps:
            step.remove()
        if self._rest is not None:
            self._rest.remove()
        self._steps, self._rest, self.shared_of, self.workers, self.on_message = [], None, {}, None, None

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


class _Link(Callback):
    """Calls the strategy at those points of a fit for which strategies have no hook."""

    runs_first = True

    def __init__(self, strategy: HogwildStrategy) -> None:
        self.strategy = strategy

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.strategy.share_model(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.strategy.poll(trainer)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self.strategy.beat()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.strategy.finish(stop=trainer.should_stop)  # One that has merely reached its limits lets the others do so.
