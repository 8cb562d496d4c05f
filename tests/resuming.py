"""Comparing a run that is stopped and resumed with one that is not."""

import lightning as L
import torch
from helpers import fit, saved

NEW_EPISODES = "could not be restored exactly"


class StopAt(L.Callback):
    """Stops the fit at exactly so many environment steps, wherever the dataset then is."""

    def __init__(self, steps):
        self.steps = steps

    def on_train_start(self, trainer, model):
        model.clock.pause_at = self.steps

    def on_train_batch_end(self, trainer, model, *_):
        trainer.should_stop |= model.env_steps >= self.steps


def broken_and_whole(make, stops, exact_stops=True):
    """Each part of the broken run starts from other random state, as a new process would."""
    L.seed_everything(1)
    whole, path = fit(make()), None
    for part, steps in enumerate([*stops, 10**9]):
        L.seed_everything(1 + part)
        model = fit(make(), ckpt_path=path, callbacks=[StopAt(steps)])
        assert model.env_steps == min(steps, whole.env_steps) or not exact_stops
        path = saved(model)
    return model, whole


def assert_identical(model, whole):
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert model.updates == whole.updates > 0
    assert model.reporter.episodes.recent_returns == whole.reporter.episodes.recent_returns
