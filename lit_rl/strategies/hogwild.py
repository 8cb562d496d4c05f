"""Hogwild (Niu et al. 2011): processes that update one shared model without locks."""

import copy
import signal
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core.trainer import loop
from lit_rl.core.trainer.launching import FitLauncher
from lit_rl.graph.processor import limit_threads
from lit_rl.strategies.launcher import choose_start_method, start_workers
from lit_rl.strategies.processes import MainWorker, Worker
from lit_rl.strategies.shared_model import SharedModel
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import seed_globals

MAX_WORKERS = 256  # Each takes three of worker 0's open files, of which the usual limit is 1,024.


class HogwildStrategy(ParallelStrategy):
    """Runs `devices` workers, each with a local copy of any LightningModule.

    A worker computes gradients on its copy, steps the shared weights through an optimizer whose state is shared too,
    and pulls the result. Target networks, buffers and normalisers are shared as well. The calling process is worker 0:
    it alone logs and saves, and its model ends up with the trained weights.

    Args:
        start_method: By default `fork` on Linux, unless a GPU is in use, and otherwise `spawn`.
        local_device: Where the local copies live, such as `cuda:0`. The shared model stays on the CPU.
    """

    strategy_name = "hogwild"
    launcher = FitLauncher()  # Lightning's own would run worker 0 in a child, and the caller would lose its state.
    is_distributed = True  # so that Lightning splits a map-style dataset among the workers

    def __init__(self, start_method: Literal["fork", "spawn"] | None = None, local_device: str | None = None) -> None:
        super().__init__()
        if not hasattr(signal, "SIGURG"):
            raise ConfigError(
                "Hogwild needs POSIX signals to watch its workers, and Windows has none. Use WSL, or train in one "
                "process with strategy auto and devices 1."
            )
        self.start_method, self.local_device = start_method, local_device
        self.worker: Worker | None = None  # during a fit
        self.shared: SharedModel | None = None  # once training has started

    # What Lightning asks of a strategy. Workers run at their own pace, so in training nothing waits for another.

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return torch.device(self.local_device or self.parallel_devices[self.global_rank])

    @property
    def global_rank(self) -> int:
        return self.worker.rank if self.worker else 0

    local_rank = global_rank

    @property
    def world_size(self) -> int:
        return len(self.parallel_devices or [None])

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        if self.lightning_module.trainer.training:
            return {"num_replicas": self.world_size, "rank": self.global_rank}
        return {"num_replicas": 1, "rank": 0}  # Metrics are not combined, so each worker validates on all the data.

    def setup_environment(self) -> None:
        """The accelerator only counts the workers, and would refuse a local device that is not its own."""
        assert self.accelerator is not None
        assert self.parallel_devices is not None
        self.accelerator.setup_device(self.parallel_devices[self.global_rank])
        if isinstance(self.precision_plugin, MixedPrecision):
            self.precision_plugin.device = self.root_device.type

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        if name == "pre_setup" and self.worker:  # This is the only one that waits, for worker 0's `prepare_data`.
            self.worker.broadcast(lambda: None)

    def setup(self, trainer: Trainer) -> None:
        """Until now all workers have drawn the same random numbers, and so have made the same splits of their data."""
        super().setup(trainer)
        _reseed(self.global_rank)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        for optimizer in self.shared.optimizers if self.shared else ():
            optimizer.adopt_state()
        return super().training_step(*args, **kwargs)

    def broadcast[T](self, obj: T, src: int = 0) -> T:
        return obj

    def reduce[T](self, tensor: T, *args: Any, **kwargs: Any) -> T:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision

    # Checkpoints get copies, since shared memory may change while it is saved, and then fail its checksum.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return copy.deepcopy(super().optimizer_state(optimizer))

    # Running a fit

    def set_world_ranks(self) -> None:
        """Lightning calls this as the Trainer is built, once the devices are known."""
        if self.world_size > MAX_WORKERS:
            raise ConfigError(
                f"devices is {self.world_size:,}, but hogwild runs at most {MAX_WORKERS} workers. Use one per core."
            )

    def launch_fit(self, trainer: Any, fit: Callable[[], None]) -> None:
        if trainer.num_nodes > 1:
            raise ConfigError("Hogwild workers share memory, so they must be on one machine. Set num_nodes to 1.")
        start_method = choose_start_method(self.start_method, self.local_device)
        main = MainWorker(self.world_size, signalled=lambda: trainer.received_sigterm)
        trainer.callbacks.insert(0, hooks := _StrategyHooks())
        try:
            with limit_threads(1):
                start_workers(main, start_method, trainer, fit)
                self.worker = main
                fit()
        except Exception:
            main.check()  # The code that a worker's failure interrupted may have raised another error in its place.
            raise
        finally:
            main.close(grace=self.shared is not None)
            if self.shared is not None:
                self.shared.detach()
            self.worker = self.shared = None
            trainer.callbacks.remove(hooks)


class _StrategyHooks(Callback):
    """What the strategy does during a fit. A strategy's own hooks are fewer, and run after all callbacks."""

    runs_first = True

    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Any checkpoint has been restored by now, so worker 0's weights and optimizer state are the ones to share."""
        strategy = trainer.strategy
        strategy.shared = SharedModel(module, trainer.optimizers, strategy.worker)
        _reseed(strategy.global_rank)  # again, since a checkpoint may have brought worker 0's random state

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        worker = trainer.strategy.worker
        trainer.strategy.shared.buffers.exchange_statistics()
        worker.heartbeat()
        worker.poll()
        if worker.must_stop:
            loop.finish(trainer)

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        trainer.strategy.worker.heartbeat()

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        # A worker that has merely reached its own limits lets the others reach theirs.
        trainer.strategy.shared.finish(stop_all=trainer.should_stop)


def _reseed(rank: int) -> None:
    if rank > 0:
        (seed,) = np.random.SeedSequence([int(torch.randint(2**62, ())), rank]).generate_state(1).tolist()
        seed_globals(seed, devices=True)
