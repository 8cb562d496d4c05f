"""The one place that does backward, clip and step: through Lightning, or as a graph over the same losses."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core import loop, ranks
from lit_rl.core.agent import Agent
from lit_rl.core.graph import Graph
from lit_rl.core.optimizers import GraphOptimizer, parameters_of
from lit_rl.core.steps import Descend, Follow, UpdateStep
from lit_rl.core.team import SharedModel
from lit_rl.data.batches import Batch, flatten, unflatten
from lit_rl.nn.networks import follow

Metrics = dict[str, Tensor]


class Update:
    """Takes an algorithm's steps on a batch by Lightning's manual optimization, in any precision, with any optimizer.

    Args:
        module: The module being fitted, whose optimizers belong to the `Descend` steps in their order.
        steps: What one update does.
    """

    def __init__(self, module: Agent, steps: Sequence[UpdateStep]) -> None:
        self.module, self.distributed = module, ranks.is_ddp(module.trainer)
        self.buffers = ranks.learned_buffers(module) if self.distributed else []
        optimizers = iter(loop.lightning_optimizers(module.trainer))
        pairs = [(step, next(optimizers) if isinstance(step, Descend) else None) for step in steps]
        # Steps that are due together form a stage.
        self.stages = [(every, list(stage)) for every, stage in groupby(pairs, key=lambda pair: pair[0].every)]

    def __call__(self, batch: Batch, number: int) -> Metrics:
        """Run update number `number`, counted from 1."""
        metrics: Metrics = {}
        for index, (every, _) in enumerate(self.stages):
            if number % every == 0:
                metrics |= self.run_stage(index, batch)
        return metrics

    def run_stage(self, index: int, batch: Batch) -> Metrics:
        metrics: Metrics = {}
        batch = self.module.prepare(batch)
        for step, optimizer in self.stages[index][1]:
            if isinstance(step, Follow):
                follow(step.target, step.source, step.tau)
            else:
                assert optimizer is not None
                loss, step_metrics = step.evaluate(batch)
                self.descend(loss, optimizer)
                metrics |= step_metrics
        return metrics

    def descend(self, loss: Tensor, optimizer: LightningOptimizer) -> None:
        parameters = parameters_of(optimizer.optimizer)
        for parameter in parameters:
            parameter.grad = None
        inputs = [parameter for parameter in parameters if parameter.requires_grad]
        if self.distributed:  # as `manual_backward` does, but for waking torch's reducer
            precision = self.module.trainer.precision_plugin
            precision.backward(precision.pre_backward(loss, self.module), self.module, None, inputs=inputs)
            _replace_gradients(parameters, partial(ranks.average, buffers=self.buffers))
            precision.post_backward(loss, self.module)
        else:
            self.module.manual_backward(loss, inputs=inputs)
        optimizer.step()  # calls `clip_in_place`, after a gradient scaler has unscaled

    def clip_in_place(self, optimizer: Optimizer) -> None:
        _replace_gradients(parameters_of(optimizer), self.module.clip)


def _replace_gradients(parameters: list[Tensor], change: Callable[[list[Tensor]], list[Tensor]]) -> None:
    graded = {p: p.grad for p in parameters if p.grad is not None}
    for parameter, gradient in zip(graded, change(list(graded.values())), strict=True):
        parameter.grad = gradient


class GraphUpdate(Update):
    """The same update with each stage as one graph: losses, gradients, clipping, optimizer and target networks."""

    def __init__(self, module: Agent, steps: Sequence[UpdateStep]) -> None:
        super().__init__(module, steps)
        strategy = module.trainer.strategy
        shared_of = strategy.shared_of if isinstance(strategy, SharedModel) else {}
        stepped = [parameter for raw in module.trainer.optimizers for parameter in parameters_of(raw)]
        apart = len(set(stepped)) == len(stepped)
        self.optimizers = {raw: GraphOptimizer(raw, apart, shared_of) for raw in module.trainer.optimizers}
        state = [*module.parameters(), *module.buffers(), *shared_of.values()]
        state += [tensor for optimizer in self.optimizers.values() for tensor in optimizer.tensors()]
        self.graphs = [Graph(partial(self._stage, index), state) for index in range(len(self.stages))]
        self.descents = [sum(isinstance(step, Descend) for step, _ in stage) for _, stage in self.stages]
        self.metric_names: dict[int, list[str]] = {}
        self.count_steps = loop.step_counter(module.trainer)

    def run_stage(self, index: int, batch: Batch) -> Metrics:
        for optimizer in self.optimizers.values():
            optimizer.read_learning_rate()
        self._batch = batch
        values = self.graphs[index](*flatten(batch))
        self.count_steps(self.descents[index])
        return dict(zip(self.metric_names[index], values, strict=True))

    def _stage(self, index: int, *tensors: Tensor) -> list[Tensor]:
        metrics = super().run_stage(index, unflatten(tensors, like=self._batch))
        self.metric_names[index] = list(metrics)
        return list(metrics.values())

    def descend(self, loss: Tensor, optimizer: LightningOptimizer) -> None:
        stepper = self.optimizers[optimizer.optimizer]
        stepper.step(torch.autograd.grad(loss, stepper.parameters, allow_unused=True), self._adjust)

    def _adjust(self, gradients: list[Tensor]) -> list[Tensor]:
        return self.module.clip(ranks.average(gradients, self.buffers) if self.distributed else gradients)
