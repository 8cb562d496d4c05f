"""The ranks of torch.distributed as peers."""

import atexit
import gc
import itertools
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lit_rl.core.peers.single import Peers
from lit_rl.core.update.optimizers import replace_gradients
from lit_rl.data.episode_stats import means
from lit_rl.graph.graph import TRACING
from lit_rl.nn.moments import RunningMoments
from lit_rl.utils.seeds import seed_globals

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

# The ranks' real clocks differ, so each reading of the time adds this much. There is one for each update or action.
SECONDS_PER_READING = 0.1 / 64


class DdpPeers(Peers):
    """Ranks in lockstep. Each decision comes from numbers that all share, so all reach each exchange together."""

    in_lockstep, allows_cuda_graphs = True, False

    def __init__(self, module: RLModule) -> None:
        super().__init__(module)
        self.rank, self.size = module.trainer.global_rank, module.trainer.world_size
        self._reseeded: bool = isinstance(module.peers, DdpPeers) and module.peers._reseeded  # in an earlier fit
        self._normalizers = [part for part in module.modules() if isinstance(part, RunningMoments)]

    def join(self) -> None:
        module = self.module
        self.clock.own_steps = self.clock.env_steps // self.size
        for normalizer in self._normalizers:
            normalizer.gather = _gather_rows
        # Buffers that an update may change, such as a batch norm's statistics, are averaged with the gradients.
        saved = {name for name in module.state_dict() if not name.startswith("preprocess.")}
        self._averaged = [each for name, each in module.named_buffers() if name in saved and each.is_floating_point()]
        if not self._reseeded and module.trainer.ckpt_path is None and self.size > 1:
            module.run_seed = gather(module.run_seed)[0]
            self._reseed_exploration()
            seed_globals(int(module.rng.integers(2**32)), devices=True)
        self._reseeded = True

    def leave(self) -> Peers:
        for normalizer in self._normalizers:
            normalizer.gather = None
        return self  # A checkpoint that is saved after the fit still needs every rank's state.

    def timer(self) -> Callable[[], float]:
        return itertools.count(0.0, SECONDS_PER_READING).__next__

    def gather[T](self, value: T) -> list[T]:
        return gather(value)

    def gather_on_first[T](self, value: T) -> list[T]:
        if not dist.is_initialized():
            return [value]
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value if self.rank else None, values, group=_cpu_group(dist.group.WORLD))
        return [value, *(values or [])[1:]]

    def count_steps(self, own_steps: int, acting_ranks: int | None = None) -> None:
        clock, steps = self.clock, (acting_ranks or self.size) * self.module.num_envs
        if (collector := self.module.envs.collector) is not None and collector.may_idle:
            steps = sum(gather(own_steps))
        after = clock.env_steps + steps
        clock.advance(after // self.size - clock.env_steps // self.size, clock.env_steps, after)

    def skip_step(self) -> None:
        for normalizer in self._normalizers if self.module.envs.collector is not None else ():
            normalizer.observe()

    def end_step_early(self) -> None:
        pass

    def pool(self, metrics: dict[str, float]) -> dict[str, float]:
        reporter = self.module.reporter
        gathered = gather((reporter.outbox, reporter.custom, reporter.read_losses(), metrics))
        episodes, custom, losses, all_metrics = zip(*gathered, strict=True)
        reporter.outbox, reporter.custom, reporter.losses = [], [*itertools.chain(*custom)], means(list(losses))
        self.module.record_episodes([*itertools.chain(*episodes)])
        return all_metrics[0]

    def backward(self, loss: Tensor, parameters: list[Tensor]) -> None:
        """Like `manual_backward`, without triggering DDP's gradient reducer."""
        module, precision = self.module, self.module.trainer.precision_plugin
        precision.backward(precision.pre_backward(loss, module), module, None, inputs=parameters)
        replace_gradients(parameters, self.average)
        precision.post_backward(loss, module)

    @torch.no_grad()
    def average(self, gradients: list[Tensor]) -> list[Tensor]:
        """DDP's reducer expects one backward pass that reaches every parameter, and cannot run inside a graph."""
        tensors = [*gradients, *self._averaged]
        flat = _mean_over_ranks(torch.cat([tensor.flatten() for tensor in tensors]))
        pieces = flat.split([tensor.numel() for tensor in tensors])
        averages = [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
        for buffer, average in zip(self._averaged, averages[len(gradients) :], strict=True):
            buffer.copy_(average)
        return averages[: len(gradients)]


def gather[T](value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_cpu_group(dist.group.WORLD))
    return values


def _gather_rows(batch: np.ndarray) -> np.ndarray:
    return np.concatenate(gather(batch))


@torch.library.custom_op("lit_rl::mean_over_ranks", mutates_args=())
def _mean_over_ranks(tensor: Tensor) -> Tensor:
    mean = tensor / dist.get_world_size()
    if not TRACING.get():  # A rank traces when it meets a new shape, which the others may not have met.
        dist.all_reduce(mean)
    return mean


@cache
def _cpu_group(world: Any) -> Any:
    """A group of all ranks whose messages do not pass through their GPUs, where a replay might not fit."""
    return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


@atexit.register
def _destroy_groups() -> None:
    """gloo's threads abort the process if they free a tensor while Python shuts down. They end with their group."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
        gc.collect()  # DistributedDataParallel holds the group in a reference cycle.
    _cpu_group.cache_clear()
