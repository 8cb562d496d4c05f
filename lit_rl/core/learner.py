"""The learning side of one fit: updates and threads."""

import logging
from collections.abc import Callable, Sequence

import torch

from lit_rl.core.agent import Agent
from lit_rl.core.compilation import baked_in
from lit_rl.core.steps import UpdateStep
from lit_rl.core.update import GraphUpdate, Metrics, Update
from lit_rl.data.batches import Batch
from lit_rl.nn.encoders import CustomEncoder

log = logging.getLogger("lit_rl")

# A thread needs about this many multiplications in a matrix product to gain more than it costs.
WORK_PER_THREAD = 2**22


class Learner:
    """Runs a module's updates. Traced ones turn eager if their graph goes out of date."""

    def __init__(self, module: Agent, steps: Callable[[], Sequence[UpdateStep]], traced: bool, updates: int) -> None:
        self.module, self.steps, self.updates = module, steps, updates
        self.on_cpu = module.device.type == "cpu"
        self._use(traced)
        # Once it has freed a block this large, glibc stops handing each freed activation back to the kernel, only to
        # fault it in again at the next update.
        torch.empty(2**24, dtype=torch.uint8)

    def _use(self, traced: bool) -> None:
        self.update = (GraphUpdate if traced else Update)(self.module, self.steps())
        self.traced, self._baked_in = traced, baked_in(self.module)

    def refresh(self) -> bool:
        """Take up any setting that a callback has changed. Returns whether there was one."""
        if changed := baked_in(self.module) != self._baked_in:
            if self.traced:
                log.warning("A setting of the model changed during the fit, so updates are no longer compiled.")
            self._use(traced=False)
        return changed

    def learn(self, batch: Batch) -> Metrics:
        self.updates += 1
        return self.update(batch, self.updates)


def useful_threads(module: Agent, batch_size: int) -> int | None:
    """How many threads the update's largest matrix product keeps busy. Other layers may keep any number busy."""
    if any(isinstance(part, CustomEncoder | torch.nn.Conv2d) for part in module.modules()):
        return None
    return max(1, batch_size * max(parameter.numel() for parameter in module.parameters()) // WORK_PER_THREAD)
