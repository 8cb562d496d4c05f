"""The workers of the hogwild strategy as peers."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback

from lit_rl.core.peers.single import Peers
from lit_rl.core.trainer.loop import callbacks_of, forget_last_save


class HogwildPeers(Peers):
    """Workers at their own pace. `env_steps` counts everyone's steps.

    The others send worker 0 their episodes and their count of updates. It sends them the metrics of each evaluation.
    """

    allows_cuda_graphs = False

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.strategy, self.rank = module.trainer.strategy, module.trainer.global_rank
        self.takes_part = self.replays = self.rank == 0

    def join(self) -> None:
        self.worker, self.shared_of = self.strategy.worker, self.strategy.shared.shared_of
        self.worker.on_message = self._receive_progress if self.rank == 0 else self._receive_evaluation
        self._steps_before, self._updates_sent = self.clock.counts
        self._reseed_exploration()

    def count_steps(self, own_steps: int, acting_ranks: int | None = None) -> None:
        before = self._all_steps()
        self.worker.counters[self.rank] += own_steps
        self.clock.advance(own_steps, before, self._all_steps())

    def end_step(self) -> None:
        if self.rank > 0:
            reporter = self.module.reporter
            self.worker.send((reporter.outbox, reporter.custom, self.clock.updates - self._updates_sent))
            reporter.outbox, reporter.custom, self._updates_sent = [], [], self.clock.updates

    def end_epoch(self, evaluate: Callable[[], None], last: bool) -> None:
        module, clock = self.module, self.clock
        if self.rank == 0 and not last:
            self._evaluate(evaluate)
            clock.env_steps = self._all_steps()  # The others have not waited, and may have ended the run.
            if not module.finished:
                clock.evaluated_at = clock.counts
                if module.reporter.just_evaluated:
                    self.worker.send({name: float(value) for name, value in module.trainer.callback_metrics.items()})
                return
        if self.rank == 0:
            self.strategy.shared.finish(stop_all=True)  # so that the last evaluation is of the final weights
        self._evaluate(evaluate)

    def _evaluate(self, evaluate: Callable[[], None]) -> None:
        if self.rank == 0 and self.clock.counts != self.clock.evaluated_at:
            forget_last_save(self.module.trainer)  # The others change the weights, but not this worker's `global_step`.
        evaluate()

    def _all_steps(self) -> int:
        return self._steps_before + sum(self.worker.counters.tolist())

    def _receive_progress(self, message: tuple[list[Any], list[dict[str, float]], int]) -> None:
        episodes, custom_metrics, updates = message
        self.clock.env_steps, self.clock.updates = self._all_steps(), self.clock.updates + updates
        self.module.record_episodes(episodes)
        self.module.reporter.custom += custom_metrics

    def _receive_evaluation(self, metrics: dict[str, float]) -> None:
        """Let a hook that acts on an evaluation, such as a curriculum, act on this worker too."""
        module, trainer = self.module, self.module.trainer
        module.reporter.publish(trainer, metrics)
        for callback in callbacks_of(trainer, Callback):
            callback.on_validation_end(trainer, module)
        module.on_validation_end()
