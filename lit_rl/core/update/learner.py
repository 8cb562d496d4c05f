"""Running the updates of one fit, and choosing how many threads they use."""

from typing import TYPE_CHECKING, Any

import torch

from lit_rl.core.update.compilation import RETRACES, traces_updates
from lit_rl.core.update.optimizers import unfuse_if_strided
from lit_rl.core.update.update import GraphUpdate, Metrics, Update
from lit_rl.data.batches import Batch
from lit_rl.graph.optimizer import step_hooks
from lit_rl.graph.snapshot import Snapshot
from lit_rl.graph.traceable import has_gradient_hook, is_ours
from lit_rl.nn.encoders import CustomEncoder
from lit_rl.utils.errors import log

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

# A thread needs about this many multiplications in a matrix product to gain more than it costs.
WORK_PER_THREAD = 2**22


class Learner:
    """Runs a module's updates, and rebuilds them when the model, the optimizers or the callbacks change."""

    def __init__(self, module: RLModule) -> None:
        self.module, self.updates = module, module.updates  # Under hogwild, this counts only the worker's own.
        self.on_cpu = module.device.type == "cpu"
        self._retraces = RETRACES  # how many are left
        self._is_user_class = not is_ours(type(module))  # A user's methods may change it between any two updates.
        self._build(traces_updates(module, module.compile_setting))
        # Freeing a block this large raises glibc's mmap threshold. Otherwise it would return each large activation's
        # memory to the kernel, and fault it in again at the next update.
        torch.empty(2**24, dtype=torch.uint8)

    @property
    def runs_no_user_code(self) -> bool:
        """If true, nothing can change the module between `refresh` and the end of the Lightning step."""
        return self.update.traced and not self._is_user_class

    def _build(self, traced: bool) -> None:
        optimizers = self.module.trainer.optimizers
        for optimizer in optimizers:
            unfuse_if_strided(optimizer)
        self.update = (GraphUpdate if traced else Update)(self.module, self.module.update_steps())
        self._parameters = list(self.module.parameters())
        self._snapshot, self._built_for = Snapshot(self.module), self._conditions()
        for optimizer in optimizers if traced else ():
            self._snapshot.add(vars(optimizer))
            for group in optimizer.param_groups:
                self._snapshot.add(group, group.keys() - {"lr"})
            for state in optimizer.state.values():
                self._snapshot.add(state)

    def _conditions(self) -> list[Any]:
        """What decides how an update runs, besides the snapshot."""
        trainer: Any = self.module.trainer
        return [
            [(parameter.requires_grad, has_gradient_hook(parameter)) for parameter in self._parameters],
            [(optimizer, step_hooks(optimizer)) for optimizer in trainer.optimizers],
            [*trainer.callbacks, torch.is_anomaly_enabled()],
        ]

    def refresh(self) -> bool:
        """Rebuild the update if a callback has changed anything. Returns whether to drop the graphs for acting too.

        While updates are eager, those graphs check for changes themselves.
        """
        was_traced = self.update.traced
        if self._snapshot.is_current() and self._conditions() == self._built_for and self.update.is_current():
            return False
        if isinstance(self.update, GraphUpdate):  # An update whose tracing has failed is not traced again.
            self._retraces = self._retraces - 1 if was_traced else -1
        if was_traced and self._retraces < 0:
            log.warning("The model or its optimizer keeps changing during the fit, so updates are no longer compiled.")
        self._build(self._retraces >= 0 and traces_updates(self.module, self.module.compile_setting))
        return was_traced or self.update.traced

    def learn(self, batch: Batch) -> Metrics:
        if self._is_user_class and self.update.traced:
            self.refresh()
        self.updates += 1
        return self.update(batch, self.updates)


def useful_threads(module: RLModule, batch_size: int) -> int | None:
    """How many threads the largest matrix product can use. With convolutions or a user's encoder, no limit."""
    if any(isinstance(part, CustomEncoder | torch.nn.Conv2d) for part in module.modules()):
        return None
    return max(1, batch_size * max(parameter.numel() for parameter in module.parameters()) // WORK_PER_THREAD)
