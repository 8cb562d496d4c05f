"""Faults that other RL libraries have had, each as a small case whose right answer is known.

Those of hogwild's threads and of W&B's axis are in test_hogwild.py and test_wandb.py.
"""

import math
import tracemalloc
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    ALGORITHMS,
    FAMILIES,
    REPLAY,
    TASKS,
    Rows,
    action_probs,
    fit,
    in_turn,
    learned_value,
    lit_rl,
    saved,
    small,
)
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from probes import UNIT, Breaks, Constant, Gated, Match, NormedEncoder, Recall, Target, actions_of, option, takes

from lit_rl import A2C, A3C, DDPG, DQN, PPO, REINFORCE, SAC, load_policy
from lit_rl.core.epsilon_greedy import EpsilonGreedyModule
from lit_rl.utils.errors import ConfigError, NotFiniteError

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
each_replay = pytest.mark.parametrize("algorithm", REPLAY)
ADAM = {"optimizer": "torch.optim.Adam", "learning_rate": 0.01}
CAREFUL = {"learning_rate": 0.004, "ent_coef": 0.05}


def holding(algorithm, box):
    """The space with that Box which the algorithm takes, if any."""
    return next((space for space in (box, spaces.Tuple([spaces.Discrete(2), box])) if takes(algorithm, space)), None)


each_continuous = pytest.mark.parametrize("algorithm", [a for a in ALGORITHMS if holding(a, spaces.Box(0, 1, ()))])
DISCRETE = [each for each in ALGORITHMS if not isinstance(actions_of(each), spaces.Box)]


def finite(model):
    return all(parameter.isfinite().all() for parameter in model.parameters())


@each_algorithm
def test_value_looks_past_a_time_limit(algorithm):
    settings = {"lr_schedule": "linear", "learning_rate": 0.02, "total_steps": 1_200, "gamma": 0.75}
    settings |= {"tau": 0.2, "train_freq": 3} if algorithm in REPLAY else {}
    model = fit(small(algorithm, lambda: Constant(actions_of(algorithm), length=3, terminate=False), **settings))
    assert learned_value(model, [0.0]) == pytest.approx(4, abs=0.25)  # 2.3 at most if the limit were terminal


@each_algorithm
def test_resets_are_not_taken_for_experience(algorithm):
    Constant.calls = 0
    settings = {"num_envs": 4, "gamma": 0.5, "total_steps": 600, "learning_rate": 0.02, "lr_schedule": "linear"}
    model = fit(small(algorithm, lambda: Constant(actions_of(algorithm)), **settings))
    assert learned_value(model, [0.0]) == pytest.approx(1, abs=0.05)
    assert model.env_steps == Constant.calls == model.reporter.episodes.count == 600


@each_continuous
@pytest.mark.parametrize(("shape", "num_envs"), [((), 1), ((), 3), ((1,), 1)])
def test_float64_and_single_number_actions(algorithm, shape, num_envs):
    box = spaces.Box(-2, 3, shape, np.float64)

    class Strict(Match):
        def reward(self, action):
            number = action[1] if isinstance(action, tuple) else action
            assert (np.shape(number), number.dtype) == (shape, np.float64)
            return float(number.item())

    env = lambda: Strict(box, [box.low, box.high], holding(algorithm, box))  # noqa: E731
    assert finite(fit(small(algorithm, env, num_envs=num_envs, total_steps=24, eval_interval=24, eval_episodes=1)))


@each_continuous
def test_the_range_of_the_actions_makes_no_difference(algorithm):
    class Scaled(Constant):
        def reward(self, action):
            return -((float((action[1] if isinstance(action, tuple) else action)[0]) / bound - 0.5) ** 2)

    results = []
    for bound in (1.0, 0.01):
        L.seed_everything(0)
        space = holding(algorithm, spaces.Box(-bound, bound, (1,)))
        model = fit(small(algorithm, lambda space=space: Scaled(space), total_steps=40))
        action = load_policy(saved(model))([0.0])
        results.append([learned_value(model, [0.0]), (action[1] if isinstance(action, tuple) else action)[0] / bound])
    assert results[0] == pytest.approx(results[1], abs=1e-4)


@each_continuous
@pytest.mark.parametrize("low", [-np.inf, 0])
def test_infinite_bounds_are_refused_or_harmless(algorithm, low):
    box = spaces.Box(low, np.inf, (1,))
    if algorithm in REPLAY:
        space = box if takes(algorithm, UNIT) else spaces.Tuple([spaces.Discrete(2), box])
        with pytest.raises(ConfigError, match=r"finite bounds.*inf"):
            algorithm(lambda: Constant(space))
    else:
        assert finite(fit(small(algorithm, lambda: Constant(box), total_steps=40)))


@pytest.mark.parametrize(("algorithm", "what"), in_turn(ALGORITHMS, ["reward", "observation"]))
def test_a_nan_from_the_environment_stops_the_run_and_reaches_no_checkpoint(algorithm, what, capsys, monkeypatch):
    monkeypatch.setitem(gym.registry, "B-v0", gym.envs.registration.EnvSpec("B-v0", Breaks, disable_env_checker=True))
    gym.spec("B-v0").kwargs = {"how": what, "action_space": actions_of(algorithm)}
    options = "--model.env B-v0 --model.num_envs 1 --model.total_steps 100 --model.eval_episodes 0 --run_dir run"
    options += " --model.hidden_sizes [8]" + " --model.compile false" * (algorithm is not DQN)
    assert lit_rl("train", "--model", algorithm.__name__, *options.split(), "--trainer.logger", "false") == 1
    assert f"{what} that is NaN or infinite at its step 50" in capsys.readouterr().err
    last = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert last["lit_rl"]["env_steps"] == 49
    assert all(tensor.isfinite().all() for tensor in torch.utils._pytree.tree_leaves(last) if torch.is_tensor(tensor))


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_a_loss_that_overflows_is_named_at_its_own_step_and_is_not_saved(algorithm):
    class Huge(Constant):
        def reward(self, action):
            return 1e30 if Constant.calls == 60 else 1.0

    Constant.calls = 0
    settings = {"log_interval": 400, "eval_interval": 400, "compile": "auto" if algorithm in (DQN, A2C) else False}
    model = small(algorithm, lambda: Huge(actions_of(algorithm)), **settings)
    with pytest.raises(NotFiniteError, match=r"train/\w+ is (nan|-?inf) at 6\d environment steps"):
        fit(model)
    with pytest.raises(NotFiniteError):
        saved(model)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (A2C, {"n_steps": 1}),
        (REINFORCE, {}),
        (PPO, {"n_steps": 65, "batch_size": 64, "total_steps": 130, "compile": False}),
    ],
)
def test_a_batch_of_one_has_no_spread_to_divide_by(algorithm, settings):
    assert finite(fit(small(algorithm, Constant, normalize_advantage=True, **{"total_steps": 20} | settings)))


@pytest.mark.parametrize("algorithm", [each for each in REPLAY if each is not SAC])  # It has no schedule.
def test_a_resume_keeps_replay_and_exploration(algorithm):
    if issubclass(algorithm, EpsilonGreedyModule):
        name, settings = "epsilon", {"exploration_fraction": 1.0, "exploration_final_eps": 0.1}
    else:
        name, settings = "noise_scale", {"noise_scale": 1.0, "noise_final_scale": 0.1, "noise_decay_fraction": 1.0}
    settings |= {"total_steps": 200, "train_freq": 10, "compile": False}
    first, seen = fit(small(algorithm, **settings), max_epochs=5), []
    look = LambdaCallback(
        on_train_start=lambda _, m: seen.extend([m.env_steps, getattr(m, name), len(m.dataset.buffer)])
    )
    second = fit(small(algorithm, **settings), ckpt_path=saved(first), callbacks=[look])
    assert seen == [100, pytest.approx(0.55), 100]
    assert second.updates == 18  # no second warm-up


def test_a_learned_temperature_goes_on_from_where_it_was():
    first, seen = fit(small(SAC, ent_coef_init=1.0, total_steps=40), max_epochs=5), []
    look = LambdaCallback(on_train_start=lambda _, model: seen.append(model.log_temperature.exp().item()))
    second = fit(small(SAC, ent_coef_init=1.0, total_steps=40), saved(first), callbacks=[look], max_epochs=8)
    assert second.log_temperature.exp() < seen[0] == first.log_temperature.exp() < 1


def test_a_scheduled_entropy_weight_goes_on_from_where_it_was():
    settings, seen = {"ent_coef": 0.5, "ent_coef_final": 0.1, "total_steps": 40}, []
    look = LambdaCallback(on_train_start=lambda _, model: seen.append(model.entropy_weight.item()))
    second = fit(small(A2C, **settings), saved(fit(small(A2C, **settings), max_epochs=5)), callbacks=[look])
    assert [*seen, second.entropy_weight.item()] == pytest.approx([0.3, 0.1])


@each_replay
def test_settings_survive_being_saved_and_loaded(algorithm):
    model = small(algorithm, num_envs=4, target_update_interval=1_000, total_steps=8)
    settings = dict(model.hparams)
    for _ in range(3):
        model = algorithm.load_from_checkpoint(saved(fit(model)))
    assert (model.target_update_interval, dict(model.hparams)) == (1_000, settings)


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_observation_statistics_are_saved_with_the_policy(algorithm):
    space, pair = spaces.Box(0, 2000, (1,)), [np.float32([999]), np.float32([1001])]
    settings = {"normalize_observations": True, "total_steps": 800}
    model = small(algorithm, lambda: Match(space, pair, actions_of(algorithm)), **settings)
    policy = load_policy(saved(fit(model)))
    assert [int(np.sum(option(policy(obs))) > 0) for obs in pair * 50] == [0, 1] * 50
    torch.testing.assert_close(policy.module.preprocess.state_dict(), model.preprocess.state_dict(), rtol=0, atol=0)


@each_algorithm
def test_the_seed_fixes_the_run_and_evaluation_leaves_it_alone(algorithm):
    def run(seed, **settings):
        L.seed_everything(seed)
        model = small(algorithm, total_steps=32, env_kwargs={"max_episode_steps": 7}, **settings)
        return torch.cat([p.flatten() for p in fit(model).parameters()])

    first = run(7)
    assert torch.equal(first, run(7, eval_episodes=1, eval_interval=11, eval_max_steps=10))
    assert not torch.equal(first, run(8))


@pytest.mark.parametrize("workers", [1, 4])
def test_workers_hand_their_gradients_over_to_the_end(workers):
    class Swaps(Constant):
        def reward(self, action):
            return float(action == (model.env_steps > 4_000))

    model = small(A3C, Swaps, total_steps=8_000, n_steps=8, ent_coef=0.3, **ADAM)
    checkpoints = ModelCheckpoint("saved", save_top_k=-1)
    fit(model, strategy="hogwild", devices=workers, callbacks=[checkpoints], enable_checkpointing=True)
    biases = [torch.load(path)["state_dict"]["net.policy.output.bias"][0].item() for path in Path("saved").iterdir()]
    assert len(set(biases)) == len(biases) > 1
    features, *_ = model.net((torch.zeros(1, 1),), torch.zeros(1, 0))
    assert model.net.policy(features).probs[0, 1] > 0.8


@pytest.mark.parametrize(
    ("algorithm", "settings", "masked"),
    [
        (A2C, {"n_steps": 6, "shared_trunk": True}, True),
        (A2C, {"n_steps": 6}, False),
        (A2C, {"n_steps": "episode", "shared_trunk": True}, False),
        (PPO, CAREFUL | {"n_steps": 12, "sequence_length": 6, "batch_size": 48}, False),
        (PPO, CAREFUL | {"n_steps": "episode", "sequence_length": 4, "batch_size": 32}, True),
        (REINFORCE, {}, False),
        (REINFORCE, {"bptt_steps": 4, "observe_action": True}, True),
    ],
)
def test_an_lstm_remembers_within_an_episode_and_not_beyond(algorithm, settings, masked):
    settings = ADAM | settings | {"num_envs": 8, "total_steps": 6_000, "recurrent": True, "lstm_size": 16}
    model = fit(small(algorithm, lambda: Recall(masked), eval_episodes=20, **settings))
    assert model.reporter.latest["eval/return"] == 1
    policy = load_policy(saved(model))

    def play(cue):
        policy.reset()
        return [policy([obs], [1, 1, 0] if masked else None) for obs in (cue, 0, 0, 0)]

    alone = play(1)
    assert (play(-1)[-1], alone[-1], play(1)) == (0, 1, alone)


@pytest.mark.parametrize(("algorithm", "frame_stack"), [*((each, 1) for each in DISCRETE), (DQN, 2), (PPO, 2)])
def test_masks_hold_in_acting_targets_and_the_saved_policy(algorithm, frame_stack):
    settings = {"gamma": 0.9, "total_steps": 1_200, "lr_schedule": "linear", "frame_stack": frame_stack, **ADAM}
    settings |= {"tau": 0.1, "num_envs": 2, "exploration_final_eps": 0.5} if algorithm in REPLAY else {}
    model = fit(small(algorithm, lambda: Gated(actions_of(algorithm)), eval_episodes=5, **settings))  # Gated insists
    if frame_stack == 1 and algorithm in REPLAY:  # A state's value cannot know the mask, but a target must.
        assert learned_value(model, [0.0], mask=[1, 1]) == pytest.approx(0.9, abs=0.1)  # 9 without it
    policy = load_policy(saved(model))
    assert [option(policy([1.0], mask)) for mask in ([1, 1], [1, 0])] == [1, 0]
    with pytest.raises(ConfigError, match="action_mask"):
        policy([1.0])


def test_an_illegal_action_takes_no_part_in_a_policy_loss():
    class OnlyTwo(Target):
        legal = (1, 0, 1)

    model = small(REINFORCE, lambda: OnlyTwo(spaces.Discrete(3), 2), ent_coef=0.1)
    before = model.net.policy.output.weight[1].clone()
    assert torch.equal(fit(model).net.policy.output.weight[1], before)
    assert action_probs(model, [0.0]).argmax() == 2


@pytest.mark.parametrize("algorithm", [DQN, DDPG])
def test_image_replay_takes_one_byte_for_each_pixel_and_levels_off(algorithm):
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    env = lambda: gym.wrappers.TransformObservation(Constant(actions_of(algorithm), 200), lambda _: space.low, space)  # noqa: E731
    model = small(algorithm, env, buffer_size=1_000, total_steps=10**6, learning_starts=10**5, encoder="flat")
    tracemalloc.start()
    used = []
    for model.clock.stop_at in (1_500, 3_000):
        assert list(model.dataset) == []
        used.append(tracemalloc.get_traced_memory()[0] / space.low.nbytes)
    tracemalloc.stop()
    assert used == pytest.approx([1_000, 1_000], rel=0.1)


@each_replay
def test_a_hard_copy_includes_batch_norm_statistics(algorithm):
    timing = {"train_freq": 3, "target_update_interval": 40} if algorithm is DQN else {}
    model = fit(small(algorithm, encoder=NormedEncoder, tau=1.0, **timing), max_epochs=1)
    state = model.state_dict()
    pairs = [(value, state[name.replace("_target", "")]) for name, value in state.items() if "_target" in name]
    assert all(torch.equal(*pair) for pair in pairs)
    counts = {value.item() for name, value in state.items() if name.endswith("num_batches_tracked")}
    assert min(counts) == model.updates  # acting and targets did not count


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_evaluation_does_not_favour_short_episodes(algorithm):
    lengths = iter([1, 1, 1, 99])  # for the spaces, for training, and two for evaluation
    settings = {"eval_episodes": 10, "eval_num_envs": 2, "total_steps": 20, "eval_interval": 20}
    model = fit(small(algorithm, lambda: Constant(actions_of(algorithm), next(lengths)), **settings))
    assert model.reporter.latest["eval/return"] == 50


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_no_return_is_logged_before_an_episode_ends(algorithm):
    logger = Rows()
    fit(
        small(algorithm, lambda: Constant(actions_of(algorithm), length=30), total_steps=40, log_interval=2),
        logger=logger,
    )
    assert [(row["env_steps"], row["episode/return"]) for row in logger.rows if "episode/return" in row] == [(30, 30)]
    assert logger.column("env_steps") == list(range(2, 41, 2))
    assert all(math.isfinite(value) for row in logger.rows for value in row.values())


@each_algorithm
def test_budgets_and_checkpoints_count_environment_steps_whatever_the_optimizers(algorithm):
    Constant.calls = 0
    model = small(algorithm, lambda: Constant(actions_of(algorithm), length=5), total_steps=48, eval_interval=12)
    fit(model, callbacks=[ModelCheckpoint("saved", save_top_k=-1)], enable_checkpointing=True)
    assert Constant.calls == 48
    assert sorted(torch.load(path)["lit_rl"]["env_steps"] for path in Path("saved").iterdir()) == [12, 24, 36, 48]


def test_one_config_runs_twice_from_one_folder():
    text = f"model: {{class_path: DQN, init_args: {{env: {TASKS[DQN]}, total_steps: 20, eval_episodes: 0}}}}\n"
    Path("config.yaml").write_text(text)
    assert [lit_rl("train", "--config", "config.yaml", "--seed_everything", seed) for seed in (1, 2)] == [0, 0]
    seeds = sorted(path.read_text().splitlines()[0] for path in Path("runs").glob("*/config.yaml"))
    assert (seeds, Path("config.yaml").read_text()) == (["seed_everything: 1", "seed_everything: 2"], text)
