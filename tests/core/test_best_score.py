"""A lucky evaluation does not win over a later policy that is as good."""

import pytest
import torch
from helpers import fit, small
from probes import Constant

from lit_rl import A2C
from lit_rl.callbacks import RunCheckpoints
from lit_rl.core.trainer.best_score import NO_SCORE, standard_error


@pytest.mark.parametrize(
    ("evaluations", "kept"),
    [
        ([(10, 0), (10, 0), (9, 0)], 1),
        ([(10, 1), (8.1, 1)], 1),
        ([(10, 1), (7.9, 1)], 0),
        ([(500, 0), (451, 49)], 0),  # nine returns of 500, and one of 10
        ([(10, 1), (8.5, 1), (7, 1)], 1),  # Small steps down do not add up.
    ],
)
def test_the_latest_evaluation_that_is_not_clearly_worse_is_kept(evaluations, kept):
    best = NO_SCORE
    for index, (score, error) in enumerate(evaluations):
        best = best.after(score, error, index)
    assert (best.score, best.env_steps) == (evaluations[kept][0], kept)


def test_the_standard_error():
    assert [standard_error(4.0, 5), standard_error(0.0, 1)] == [2, 0]


@pytest.mark.parametrize(("lr_schedule", "kept"), [("linear", (9, 20)), ("constant", (10, 10))])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_run_allows_for_luck_if_its_learning_rate_falls(lr_schedule, kept, resumed):
    returns = [11, 9, 10, 8, 5, 3]  # three evaluations, each with a standard error of 1
    returns += [kept[0] + 1, kept[0] - 1]  # A resume scores the best checkpoint again.

    class Scripted(Constant):
        def reward(self, action):
            return returns.pop(0)

    def train(path=None, **trainer):
        settings = {"total_steps": 30, "eval_interval": 10, "eval_episodes": 2, "eval_env": Scripted}
        model = small(A2C, Constant, lr_schedule=lr_schedule, **settings)
        return fit(model, path, callbacks=[RunCheckpoints("run")], enable_checkpointing=True, **trainer)

    if resumed:
        train(max_epochs=2)
    model = train("run/checkpoints/last.ckpt" if resumed else None)
    assert model.reporter.best[:2] == kept
    assert torch.load("run/checkpoints/best.ckpt")["lit_rl"]["env_steps"] == kept[1]
