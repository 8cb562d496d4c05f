"""The callback that a module brings to `validate`, `test` and `predict`, and the base of the one for `fit`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import WandbLogger

from lit_rl.core.evaluation import Evaluation, Evaluator
from lit_rl.core.peers import kind_of_peers
from lit_rl.core.trainer import loop, wandb_logger
from lit_rl.core.trainer.best_and_last import default_checkpoint, keep_best_and_last
from lit_rl.core.update.learner import useful_threads
from lit_rl.graph.processor import limit_threads

if TYPE_CHECKING:
    from lit_rl.core.module import RLModule

_NEEDLESS_WARNINGS = (
    "(You are using the|Found) `dataloader_iter`",
    "Using ModelCheckpoint with manual optimization",
    "You're resuming from a checkpoint that ended before the epoch ended",  # The module restores its own dataset.
    "The 'train_dataloader' does not have many workers",
    r"Found \d+ module\(s\) in eval mode",  # A frozen clone or backbone is meant to be.
    "Total length of `list` across ranks is zero",  # with evaluation off
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # torch's, about Lightning's own code
)


class StageCallback(Callback):
    """Runs ahead of the user's callbacks. When the stage ends, it releases what it holds and leaves the Trainer.

    Attributes:
        episode_metrics: Where `self.log` writes while `on_episode_end` runs.
    """

    episode_metrics: dict[str, float] | None = None

    def __init__(self, trainer: Any, module: RLModule) -> None:
        self.trainer, self.module, self.held = trainer, module, ExitStack()
        self._results: dict[str, float] = {}

    def install(self) -> None:
        trainer, logging = self.trainer, self.trainer._logger_connector
        self._default_checkpoint = default_checkpoint(trainer)
        ahead = sum(getattr(each, "runs_first", False) for each in trainer.callbacks)
        trainer.callbacks, self.module._stage = [*trainer.callbacks[:ahead], self, *trainer.callbacks[ahead:]], self
        self.held.enter_context(_needless_warnings_ignored())
        self.held.enter_context(loop.overridden(logging, "log_metrics", partial(self._log, logging.log_metrics)))
        for logger in trainer.loggers if trainer.is_global_zero and trainer.local_rank == 0 else ():
            if isinstance(logger, WandbLogger):
                wandb_logger.start(logger)

    def release(self) -> None:
        module = self.module
        self.trainer.callbacks = [each for each in self.trainer.callbacks if each is not self]
        module._stage = None
        module.inference.clear()  # whose graphs were planned for this stage's threads
        self.held.close()

    @property
    def env_steps(self) -> int:
        """The age of the weights, at which metrics are logged."""
        return self.module.reporter.loaded_steps or self.module.env_steps

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        trainer.precision_plugin.convert_module(module)  # now, or a float64 checkpoint is rounded as it loads
        if self._default_checkpoint is not None:  # only now, so that `configure_callbacks` could replace it
            keep_best_and_last(self._default_checkpoint)
        module.peers = kind_of_peers(trainer)(module)
        self.held.callback(lambda: setattr(module, "peers", module.peers.leave()))
        self.held.callback(module.eval_envs.close)
        self.held.callback(module.test_envs.close)
        if stage in ("validate", "test"):
            self.held.enter_context(limit_threads(useful_threads(module, module.eval_num_envs)))

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._prepare(module.eval_envs, module.eval_episodes)

    def on_test_start(self, trainer: Any, module: Any) -> None:
        self._prepare(module.test_envs, module.test_episodes)

    def _prepare(self, evaluator: Evaluator, episodes: int) -> None:
        """Open the environments ahead of the user's hooks, which may reach into them."""
        self.module.load_initial_weights()
        if self.module.peers.rank == 0 and episodes:
            evaluator.open_for(1 if self.trainer.fast_dev_run else episodes)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        trainer, module, _, batch = args[:4]
        if isinstance(batch, Evaluation) and not trainer.sanity_checking:
            prefix = "test" if trainer.testing else "eval"
            module.reporter.write_table(trainer, f"{prefix}/episodes", batch)
            held_out = module.held_out_metrics() if module.held_out and not trainer.testing else {}
            self.report_evaluation(batch.metrics(prefix) | {f"eval/{name}": value for name, value in held_out.items()})

    def report_evaluation(self, metrics: dict[str, float]) -> None:
        self._results = metrics
        self.module.reporter.publish(self.trainer, metrics)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        """Lightning logs, prints and returns these. `self.log` would round them to float32."""
        trainer._evaluation_loop._logged_outputs[0].update(self._results)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args)

    def on_test_epoch_end(self, trainer: Any, module: Any) -> None:
        self.on_validation_epoch_end(trainer, module)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        with suppress(Exception):  # A broken environment may not close, and other callbacks are still to run.
            self.release()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.release()

    def _log(self, log_metrics: Callable[..., None], metrics: dict[str, Any], step: int | None = None) -> None:
        """Put what `self.log` gathered on the `env_steps` axis."""
        if metrics:
            log_metrics({**metrics, "env_steps": self.env_steps}, None if "step" in metrics else self.env_steps)


@contextmanager
def _needless_warnings_ignored() -> Iterator[None]:
    """`catch_warnings` would also undo the filters that the user's code adds meanwhile."""
    before = list(warnings.filters)
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message, module="lightning")
    added = [each for each in warnings.filters if each not in before]
    try:
        yield
    finally:
        warnings.filters[:] = [each for each in warnings.filters if each not in added]  # type: ignore[index]
