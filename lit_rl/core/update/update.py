"""The one place that does backward, clip and step: through Lightning, or as a graph over the same losses."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core.steps import Descend, Follow, UpdateStep
from lit_rl.core.trainer import loop
from lit_rl.core.update.compilation import explain
from lit_rl.data.batches import Batch, flatten, unflatten
from lit_rl.graph.graph import UntraceableError
from lit_rl.graph.module_graph import ModuleGraph
from lit_rl.graph.optimizer import GraphOptimizer, parameters_of
from lit_rl.nn.networks import follow

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

Metrics = dict[str, Tensor]


class Update:
    """Runs an algorithm's update steps eagerly, by Lightning's manual optimization, in any precision and optimizer.

    Args:
        module: The module being fitted. It has one optimizer for each `Descend` step, in the same order.
        steps: What one update does.
    """

    traced = False

    def __init__(self, module: RLModule, steps: Sequence[UpdateStep]) -> None:
        self.module = module
        self.count_steps = loop.step_counter(module.trainer)
        optimizers = iter(loop.lightning_optimizers(module.trainer))
        steps = [step for step in steps if step.unit == "updates"]
        pairs = [(step, next(optimizers) if isinstance(step, Descend) else None) for step in steps]
        # Consecutive steps that have the same interval form a stage.
        self.stages = [(every, list(stage)) for every, stage in groupby(pairs, key=lambda pair: pair[0].every)]

    def is_current(self) -> bool:
        return True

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
        if not inputs:  # The whole network is frozen.
            return self.count_steps(1)
        self.module.peers.backward(loss, inputs)
        optimizer.step()  # Gradients are clipped inside this call, after a gradient scaler has unscaled them.


class GraphUpdate(Update):
    """The same update with each stage as one graph: losses, gradients, clipping, optimizer and target networks.

    If a stage cannot be traced, the update is eager from there on.
    """

    def __init__(self, module: RLModule, steps: Sequence[UpdateStep]) -> None:
        super().__init__(module, steps)
        self.traced, self._eager = True, Update(module, steps)
        optimizers, shared_of = module.trainer.optimizers, module.peers.shared_of
        movable = _can_move_weights(module, optimizers)
        self.optimizers = {each: GraphOptimizer(each, movable, shared_of) for each in optimizers}
        state = [*shared_of.values(), *(tensor for each in self.optimizers.values() for tensor in each.tensors())]
        self.graphs = [ModuleGraph(partial(self._trace, index), module, state) for index in range(len(self.stages))]
        self._optimizer_steps = [sum(isinstance(step, Descend) for step, _ in stage) for _, stage in self.stages]
        # Setting `grad` takes time, so it is done only if a callback runs between updates and might read it.
        self._sets_gradients = bool(loop.user_hooks(module.trainer, loop.BATCH_HOOKS))
        # Each stage's graph returns the values of these metrics, and then the gradients of these parameters.
        self._outputs: dict[int, tuple[list[str], list[Tensor]]] = {}
        module.zero_grad()

    def is_current(self) -> bool:
        return not self.traced or all(each.is_current() for each in self.optimizers.values())

    def run_stage(self, index: int, batch: Batch) -> Metrics:
        if self.traced:
            for optimizer in self.optimizers.values():
                optimizer.read_learning_rate()
            self._batch = batch
            try:
                values = self.graphs[index](*flatten(batch))
            except UntraceableError as reason:
                explain(self.module, "The update", reason)
                self.traced = False
        if not self.traced:
            return self._eager.run_stage(index, batch)
        self.count_steps(self._optimizer_steps[index])
        names, parameters = self._outputs[index]
        if parameters:
            for parameter, gradient in zip(parameters, values[len(names) :], strict=True):
                parameter.grad = gradient.clone().view_as(parameter)
        return dict(zip(names, values, strict=False))

    def _trace(self, index: int, *tensors: Tensor) -> list[Tensor]:
        """The function that a stage's graph records."""
        self._gradients: dict[Tensor, Tensor] = {}
        metrics = super().run_stage(index, unflatten(tensors, like=self._batch))
        gradients, self._gradients = self._gradients if self._sets_gradients else {}, {}
        self._outputs[index] = list(metrics), list(gradients)
        return [*metrics.values(), *gradients.values()]

    def descend(self, loss: Tensor, optimizer: LightningOptimizer) -> None:
        module, traced = self.module, self.optimizers[optimizer.optimizer]
        gradients = torch.autograd.grad(loss, traced.parameters, allow_unused=True)
        self._gradients |= traced.step(gradients, lambda each: module.clip(module.peers.average(each)))


def _can_move_weights(module: RLModule, optimizers: Sequence[Optimizer]) -> bool:
    """Whether each stepped parameter has one optimizer, and memory that no other tensor or process is known to use."""
    stepped = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
    others = {*module.parameters(), *module.buffers()}.difference(stepped)
    storages = {tensor.untyped_storage().data_ptr() for tensor in others}
    return len({parameter.data_ptr() for parameter in stepped}) == len(stepped) and not any(
        each.untyped_storage().data_ptr() in storages or (each.is_cpu and each.is_shared()) for each in stepped
    )
