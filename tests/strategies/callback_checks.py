"""What callbacks and the Trainer's other stages must do under any strategy. Each check takes the Trainer's options."""

import time
from pathlib import Path

import lightning as L
import torch
from helpers import Rows, quiet_trainer, small
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from probes import Constant

from lit_rl import A2C


class Paying(Constant):
    """Pays its `level`."""

    level = 1.0

    def reward(self, action):
        return self.level


def model_of(**settings):
    return small(A2C, Paying, **{"compile": False, "eval_episodes": 1, "test_episodes": 2} | settings)


def evaluations_drive_callbacks_and_the_other_stages_follow_a_fit(**options):
    class Scores(L.Callback):
        def on_validation_start(self, trainer, module):
            if trainer.state.fn == "fit":
                module.eval_envs.set_attr("level", next(self.scores))

    scores = Scores()
    scores.scores, scores.worker_zero_only = iter([2.0, 5.0, 3.0, 4.0, 4.0]), True
    best = ModelCheckpoint("best", monitor="eval/return", mode="max")
    callbacks = [scores, best, EarlyStopping("eval/return", mode="max", patience=2)]
    trainer = quiet_trainer(callbacks=callbacks, enable_checkpointing=True, **options)
    trainer.fit(model := model_of(total_steps=10**9, eval_interval=20))
    assert trainer.current_epoch == 4
    assert (best.best_model_score, torch.load(best.best_model_path)["lit_rl"]["eval_return"]) == (5, 5)
    assert trainer.validate(model, verbose=False)[0]["eval/return"] == 4
    assert trainer.test(model, ckpt_path="best", verbose=False)[0]["test/return"] == 1


class Curriculum(L.Callback):
    """Level 2 follows a process's third episode, and level 3 a good evaluation. Each leaves a file once it is paid."""

    def __init__(self):
        self.returns = []

    def on_episode_end(self, trainer, module, episode):
        self.returns.append(episode["return"])
        module.log("rank", trainer.global_rank)
        if len(self.returns) == 3:
            module.envs.set_attr("level", 2.0)
        if episode["return"] == 3 and not Path(f"{trainer.global_rank}.returns").exists():
            torch.save(self.returns, f"{trainer.global_rank}.returns")

    def on_validation_end(self, trainer, module):
        if trainer.callback_metrics["eval/return"] == 1 and 2 in self.returns:
            module.envs.set_attr("level", 3.0)
        done = all(Path(f"{rank}.returns").exists() for rank in range(trainer.world_size))
        trainer.should_stop = all(module.peers.gather(done))
        time.sleep(0.01)  # so that hogwild's other worker gets its turn on a busy machine


def a_curriculum_reaches_the_environments_of_every_process(**options):
    trainer = quiet_trainer(callbacks=[Curriculum()], logger=(logger := Rows()), **options)
    trainer.fit(model_of(total_steps=10**9, eval_interval=20))
    for rank in range(2):
        returns = torch.load(f"{rank}.returns")
        assert returns == sorted(returns)
        assert (returns[:3], set(returns)) == ([1, 1, 1], {1, 2, 3})
    assert not trainer.is_global_zero or max(logger.column("rank")) > 0  # What the other logs counts too.


CHECKS = [
    evaluations_drive_callbacks_and_the_other_stages_follow_a_fit,
    a_curriculum_reaches_the_environments_of_every_process,
]
