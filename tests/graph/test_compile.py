import logging

import lightning as L
import pytest
import torch
from helpers import ALGORITHMS, fit, saved, small
from lightning.pytorch.callbacks import LambdaCallback
from probes import NormedEncoder

from lit_rl import A2C, A3C, DDPG, DQN, PDQN, PPO, REINFORCE, SAC, TD3, DiscreteDDPG, HybridDDPG

EVERYTHING = {"lr_schedule": "linear", "max_grad_norm": 0.5, "max_grad_value": 0.2, "normalize_observations": True}
SHORT_EPISODES = {"env_kwargs": {"max_episode_steps": 15}}  # one padded length, and so one graph to build
PRIORITIES = {"prioritized_replay": True, "priority_alpha": 0}  # or rounding would soon change what is drawn
VARIANTS = {
    A3C: {"shared_trunk": True},
    A2C: {"n_steps": 3, "recurrent": True, "lstm_size": 4, "gae_lambda": 0.9, "ent_coef": 0.1, "ent_coef_final": 0.0},
    DQN: {"double": True, "dueling": True, "tau": 0.1, "n_steps": 3} | PRIORITIES,
    PPO: {"clip_range_final": 0.1, "clip_range_vf": 0.1, "ent_coef": 0.1},
    TD3: PRIORITIES,
    SAC: {"ent_coef_init": 0.5},
    PDQN: {"option_parameters": [[0], [1], []]},
    HybridDDPG: {"inverting_gradients": True} | PRIORITIES,
    DiscreteDDPG: {"critic": "probabilities", "env": "Taxi-v4"},
    DDPG: {"critic_learning_rate": 3e-3, "optimizer": {"class_path": "torch.optim.AdamW"}},
    REINFORCE: {"ent_coef": 0.1, "normalize_advantage": True, "lagged_policy": True, "episodes_per_update": 2}
    | SHORT_EPISODES,
}


def run(algorithm, trainer=(), **settings):
    """The trained model, and whether its updates were still traced at the end."""
    L.seed_everything(0)
    model, modes = small(algorithm, **{"total_steps": 80, "compile": "auto"} | settings), []
    trainer = dict(trainer)
    record = LambdaCallback(on_train_end=lambda *_: modes.append(model._stage.learner.update.traced))
    fit(model, callbacks=[record, *trainer.pop("callbacks", [])], **trainer)
    return model, modes[0]


def assert_same_training(model, eager, tolerance=1e-4):
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), atol=tolerance, rtol=tolerance)
    assert model.trainer.global_step == eager.trainer.global_step > 0
    states = ([optimizer.state_dict()["state"] for optimizer in each.trainer.optimizers] for each in (model, eager))
    torch.testing.assert_close(*states, atol=10 * tolerance, rtol=10 * tolerance, check_dtype=False, check_device=False)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_traced_updates_match_eager_ones(algorithm, caplog):
    caplog.set_level(logging.DEBUG, "lit_rl")
    eager, eager_traced = run(algorithm, compile=False, **EVERYTHING, **VARIANTS[algorithm])
    model, traced = run(algorithm, **EVERYTHING, **VARIANTS[algorithm])
    assert (eager_traced, traced) == (False, True)
    assert "compiled" not in caplog.text  # Nor has acting given way to eager.
    assert_same_training(model, eager)


@pytest.mark.parametrize(
    ("algorithm", "settings", "precision"),
    [
        (DDPG, {"target_update_interval": 3}, 64),
        (REINFORCE, {"baseline": "mean", "env_kwargs": {"max_episode_steps": 20}, "total_steps": 120}, 64),
        (REINFORCE, {"env": "Pendulum-v1"} | SHORT_EPISODES, 32),
        (DQN, {"hidden_sizes": [256, 256], "total_steps": 30}, 32),  # large enough for oneDNN, where that is used
        (DQN, {"env": "Blackjack-v1"}, 64),
        (
            DDPG,
            {
                "env": "lit_rl/Catch-v0",
                "env_kwargs": {"continuous": True},
                "frame_stack": 2,
                "total_steps": 9,
                "batch_size": 2,
            },
            64,
        ),
        (
            REINFORCE,
            {
                "env": "lit_rl/Copy-v0",
                "recurrent": True,
                "encoder": "embedding",
                "observe_action": True,
                "total_steps": 30,
            },
            32,
        ),
        (A2C, {"env": "lit_rl/Moving-v0"}, 32),
        (
            PPO,
            {"env": "lit_rl/Moving-v0", "recurrent": True, "lstm_size": 4, "sequence_length": 3, "total_steps": 40},
            64,
        ),
        (
            A2C,
            {"n_steps": "episode", "optimizer": "torch.optim.Adam", "normalize_advantage": True} | SHORT_EPISODES,
            64,
        ),
        (A2C, {"env": "Pendulum-v1", "shared_trunk": True, "num_envs": 3}, 64),
        (A2C, {"env": "lit_rl/Wordle-v0", "env_kwargs": {"vocabulary_size": 20}}, 32),
    ],
)
def test_traced_updates_match_eager_ones_in_other_shapes(algorithm, settings, precision):
    eager, _ = run(algorithm, {"precision": precision}, compile=False, **settings)
    model, traced = run(algorithm, {"precision": precision}, **settings)
    assert traced
    assert_same_training(model, eager)


def test_a_graph_hands_back_the_same_priorities():
    models = (run(DDPG, {"max_steps": 6}, prioritized_replay=True, compile=value)[0] for value in ("auto", False))
    traced, eager = (model.dataset.sampler.tree.priorities for model in models)
    assert traced == pytest.approx(eager, rel=1e-3)
    assert len(set(traced)) > 10


def test_a_graph_survives_a_learning_rate_of_zero():
    model, _ = run(DQN, compile=True, **EVERYTHING, **VARIANTS[DQN], env="Blackjack-v1")  # with unseen categories
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == 0
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_users_encoder_is_compiled_only_on_request():
    eager, traced = run(DQN, encoder=NormedEncoder, total_steps=30)
    assert not traced
    model, traced = run(DQN, encoder=NormedEncoder, total_steps=30, compile=True)
    assert traced
    torch.testing.assert_close(model.q.output.weight, eager.q.output.weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("first", "second"), [(False, "auto"), ("auto", False)])
def test_a_checkpoint_of_one_mode_resumes_in_the_other(first, second):
    path = saved(fit(small(DDPG, compile=first), max_steps=20))
    model = fit(small(DDPG, compile=second), ckpt_path=path, max_steps=50)
    assert {state["step"].item() for each in model.trainer.optimizers for state in each.state.values()} == {25}


def test_hooks_on_gradients_see_every_step():
    norms = []
    watch = LambdaCallback(on_after_backward=lambda _, model: norms.append(model.q.output.bias.grad.norm()))
    model, traced = run(DQN, {"callbacks": [watch]})
    assert (traced, len(norms)) == (False, model.updates)


def test_what_a_callback_changes_takes_effect():
    changes = {
        2: lambda model: setattr(model, "tau", 0.5),
        4: lambda model: model.trainer.optimizers[0].param_groups[0].update(lr=0.05),
        6: lambda model: model.trainer.optimizers[0].param_groups[0].update(weight_decay=0.5),
        8: lambda model: model.critic.trunk.requires_grad_(False),
    }
    callback = LambdaCallback(on_train_epoch_end=lambda trainer, model: changes.get(trainer.current_epoch, id)(model))
    (model, traced), (eager, _) = (run(DDPG, {"callbacks": [callback]}, compile=value) for value in ("auto", False))
    assert traced
    assert_same_training(model, eager)
