"""Running Lightning's validation loop within a fit."""

from typing import Any

from lightning.pytorch.callbacks import WeightAveraging

from lit_rl.core.trainer import loop


class Validation:
    """Runs at the end of an epoch, however that ends. Lightning alone would miss the epoch that `max_steps` cuts short.

    Attributes:
        weights_swapped: Whether WeightAveraging has put its weights into the module.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.epoch_loop = trainer, trainer.fit_loop.epoch_loop
        self.weights_swapped = False

    def take_over(self) -> Any:
        return loop.overridden(self.epoch_loop, "_should_check_val_fx", lambda *_: False)

    def is_due(self, last: bool) -> bool:
        return self.trainer.enable_validation and (last or self.epoch_loop._should_check_val_epoch())

    def run(self) -> None:
        trainer, val_loop, module = self.trainer, self.epoch_loop.val_loop, self.trainer.lightning_module
        trainer.validating, val_loop.restarting = True, False
        try:
            val_loop.run()
        except BaseException:  # The run is about to be saved, and must be as it was in training.
            val_loop._module_mode.restore(module)
            for averager in loop.callbacks_of(trainer, WeightAveraging) if self.weights_swapped else ():
                averager.on_validation_epoch_end(trainer, module)
            raise
        finally:
            # ModelCheckpoint would otherwise refuse a metric that is still to come, such as the first episode's.
            trainer.training, val_loop._has_run = True, False
