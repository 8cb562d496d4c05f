"""Recording datasets, cloning them, learning beside them or from them alone, and improving on a clone."""

import json
import shutil
from functools import partial
from pathlib import Path

import h5py
import lightning as L
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import REPLAY, Rows, fit, in_turn, lit_rl, saved, small
from minari.data_collector import EpisodeBuffer
from probes import HYBRID, UNIT, Constant, Counter, Gated, Ladder, Recall, Target, actions_of
from resuming import assert_identical, broken_and_whole

from lit_rl import BC, DDPG, DQN, PDQN, PPO, REINFORCE, SAC, TD3, Policy, load_policy, record
from lit_rl.envs.spaces.action_kinds import ANY_ACTIONS, actions_for
from lit_rl.utils.errors import ConfigError

QUICK = {"total_steps": 150, "hidden_sizes": [16], "batch_size": 32, "learning_rate": 0.03, "compile": False}
COMPOUND = spaces.Dict(
    {"bits": spaces.MultiBinary(2), "gears": spaces.MultiDiscrete([2, 3], start=[1, 1]), "size": spaces.Box(2, 6)}
)


def randomly(env):
    (space := env().action_space).seed(0)
    return lambda _: space.sample()


def test_a_recording_holds_what_was_played_and_minari_reads_it():
    result = record(lambda _: 1, Counter, episodes=6, output="demos")
    dataset = minari.MinariDataset("demos/data")
    assert (len(dataset), dataset.spec.action_space) == (6, spaces.Discrete(2))
    assert np.mean([episode.rewards.sum() for episode in dataset]) == result["return_mean"]
    for episode in dataset:
        steps = list(range(1, len(episode) + 1))
        assert (episode.observations[:, 1].tolist(), episode.rewards.tolist()) == ([0, *steps], steps)
        assert (episode.terminations ^ episode.truncations).tolist() == [step == steps[-1] for step in steps]
    assert {bool(episode.terminations[-1]) for episode in dataset} == {True, False}


def test_a_recording_replaces_nothing_and_leaves_nothing_if_it_fails():
    record(lambda _: 0, Constant, 1, "demos")
    with pytest.raises(ConfigError, match="exists already"):
        record(lambda _: 0, Constant, 1, "demos")
    with pytest.raises(ConfigError, match="not in Discrete"):
        record(lambda _: 7, Constant, 1, "other")
    assert [path.name for path in Path().iterdir()] == ["demos"]


@pytest.mark.parametrize("space", [spaces.Discrete(3, start=-1), spaces.Box(0, 10, (2, 2)), COMPOUND, HYBRID])
def test_actions_come_back_from_the_environments_form(space):
    for kinds in (ANY_ACTIONS, *([PDQN.action_kinds] if space is HYBRID else [])):
        actions = actions_for(space, "test", kinds)
        action = actions.random(np.random.default_rng(0), 9)
        np.testing.assert_allclose(
            actions.played(actions.from_env(actions.to_env(action))), actions.played(action), atol=1e-6
        )


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Discrete(3, start=-1), -1),
        (spaces.Box(0, 10, (1,)), np.float32([7])),
        (COMPOUND, {"bits": np.int8([1, 0]), "gears": np.array([2, 3]), "size": np.float32([5])}),
    ],
)
def test_bc_imitates_any_action_with_no_environment(space, action):
    record(lambda _: action, lambda: Constant(space, 3), 10, "demos")
    model = fit(BC(demonstrations="demos", **QUICK))
    assert model.updates == 150
    latest, path = model.reporter.latest, saved(model)
    expected = {"eval/accuracy": 1} if model.actions.choices else {}
    expected |= {"eval/squared_error": 0} if model.actions.continuous else {}
    assert {name: latest[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    shutil.rmtree("demos")
    np.testing.assert_allclose(*(spaces.flatten(space, each) for each in (load_policy(path)([0.0]), action)), atol=0.1)


def test_bc_learns_memory_and_keeps_to_masks():
    class Remembers:
        def reset(self):
            self.cue = None

        def __call__(self, obs):
            self.cue = int(obs[0] > 0) if self.cue is None else self.cue
            return self.cue

    record(Remembers(), partial(Recall, masked=True), 20, "demos")
    model = fit(BC(partial(Recall, masked=True), demonstrations="demos", recurrent=True, eval_episodes=20, **QUICK))
    assert model.reporter.latest["eval/return"] == 1
    assert BC(demonstrations="demos").layout.mask_size == 3


def test_bc_is_scored_on_episodes_that_it_did_not_learn_from():
    choices = iter([0] * 9 + [1])
    record(lambda _: next(choices), Constant, 10, "demos")
    assert fit(BC(demonstrations="demos", **QUICK)).reporter.latest["eval/accuracy"] == 0


@pytest.mark.parametrize(("algorithm", "prioritized"), in_turn(REPLAY, [False, True]))
def test_demonstrations_fill_their_share_of_each_batch_and_are_never_overwritten(algorithm, prioritized):
    class Rich(Constant):
        def reward(self, action):
            return 5.0

    space = actions_of(algorithm)
    record(randomly(env := partial(Constant, space)), partial(Rich, space), 3, "demos")
    settings = {"buffer_size": 8, "batch_size": 8, "total_steps": 40, "demonstration_share": 0.25, "frame_stack": 2}
    seen = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda *args: rewards.append(args[3] and args[3].reward)
    )
    rewards = []
    fit(small(algorithm, env, demonstrations="demos", prioritized_replay=prioritized, **settings), callbacks=[seen])
    assert rewards[-1].tolist() == [1] * 6 + [5] * 2


def test_recorded_steps_are_read_as_the_same_steps_from_replay_are():
    settings = {"frame_stack": 3, "observe_action": True, "n_steps": 2, "gamma": 0.5, "demonstration_share": 1}
    record(lambda _: 1, Counter, 20, "demos")
    model = small(DQN, Counter, demonstrations="demos", **settings)
    batch = model.dataset.sampler.sample(200, np.random.default_rng(0))
    t, after = batch.obs[0][..., 1], batch.next_obs[0][:, -1, 1]
    assert t.tolist() == (t[:, -1:] + torch.tensor([-2, -1, 0])).clamp(min=0).tolist()
    assert batch.obs[1][..., 0].tolist() == (2 * (t > 0)).tolist()
    assert batch.reward.tolist() == (t[:, -1] + 1 + (after - t[:, -1] == 2) * after / 2).tolist()
    assert set(batch.discount.tolist()) == {0, 0.25, 0.5}


def test_a_reward_that_only_the_demonstrations_have_met_is_learned():
    class Sparse(Constant):
        def reward(self, action):
            return 1e-6 * (abs(action[0] - 0.7) < 1e-6)

    record(lambda _: np.float32([0.7]), env := partial(Sparse, UNIT), 5, "demos")
    model = fit(TD3(env, demonstrations="demos", total_steps=400, hidden_sizes=[32], batch_size=32, learning_rate=0.01))
    assert Policy(model)([0.0]) == pytest.approx([0.7], abs=0.25)


def test_demonstrations_get_hindsight_goals_too():
    record(lambda _: 0, Ladder, 5, "demos")
    model = small(DQN, Ladder, her=True, demonstrations="demos", demonstration_share=1, learning_starts=2)
    assert set(next(iter(model.dataset)).reward.tolist()) == {-0.25, 0.75}
    model.envs.close()


@pytest.mark.parametrize("alpha", [0, 2.5])
def test_offline_td3_prefers_the_better_of_the_recorded_actions(alpha):
    env, actions = partial(Target, UNIT, [0.5]), iter(np.linspace(-1, 0.6, 40, dtype=np.float32)[:, None])
    record(lambda _: next(actions), env, 40, "demos")
    Constant.calls = 0
    model = fit(TD3(demonstrations="demos", alpha=alpha, **QUICK | {"total_steps": 300, "compile": "auto"}))
    assert Policy(model)([0.0]) == pytest.approx([0.5 if alpha else -0.2], abs=0.2)
    assert (model.updates, Constant.calls) == (300, 0)


@pytest.mark.parametrize(("algorithm", "settings"), [(BC, {}), (TD3, {"offline": True}), (SAC, {})])
def test_a_resume_is_exact_and_refuses_another_dataset(algorithm, settings):
    record(randomly(env := partial(Counter, action_space=UNIT)), env, 5, "demos")
    make = partial(algorithm, env, demonstrations="demos", **QUICK | settings | {"total_steps": 40, "eval_episodes": 1})
    assert_identical(*broken_and_whole(make, [17]))
    shutil.rmtree("demos")
    record(randomly(env), env, 6, "demos")
    with pytest.raises(ConfigError, match="has changed"):
        fit(make(), "model.ckpt")


def write(**changes):
    episode = {"observations": np.zeros((3, 1), np.float32), "actions": [0, 1], "rewards": [1.0, 1.0]}
    episode |= {"terminations": [False, True], "truncations": [False, False]}
    buffers = [EpisodeBuffer(**episode), EpisodeBuffer(**episode | changes)]
    minari.create_dataset_from_buffers(
        "logs/plant-v0", buffers, observation_space=UNIT, action_space=spaces.Discrete(2)
    )


@pytest.fixture
def _own_datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))


@pytest.mark.usefixtures("_own_datasets")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1.0, np.nan]}, "reward is NaN or infinite at step 1"),
        ({"observations": np.float32([[0], [0], [np.inf]])}, "observation is NaN or infinite at step 2"),
        ({"observations": np.zeros((2, 1))}, "needs 3 of observation"),
        ({"actions": [0, 2]}, "action is 2 at step 1"),
        ({"terminations": [True, True]}, "goes on after"),
    ],
)
def test_a_bad_episode_is_named(changes, message):
    write(**changes)
    with pytest.raises(ConfigError, match=f"Episode 1 .*{message}"):
        fit(BC(demonstrations="logs/plant-v0"))


@pytest.mark.usefixtures("_own_datasets")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dataset_that_does_not_fit_is_refused():
    write()
    source = "root/logs/plant-v0"
    assert small(DQN, Constant, demonstrations=source).dataset.sampler.recorded.buffer.size == 4
    for build, message in [
        (partial(DQN, "CartPole-v1", demonstrations=source), "dataset's observation is Box"),
        (partial(DQN, Gated, demonstrations=source), "action_mask for each observation"),
        (partial(BC, demonstrations="nowhere"), "neither the folder"),
        (partial(BC, demonstrations=source, held_out=1), "held out"),
        (partial(BC, demonstrations=source, gamma=0.9), "gamma has no effect"),
        (partial(DQN, Constant, n_sampled_goal=2), "no effect without her"),
        (partial(DQN, Constant, demonstration_share=0.1), "no effect without demonstrations"),
        (partial(BC, Constant), "needs demonstrations"),
        (TD3, "env to learn from"),
    ]:
        with pytest.raises(ConfigError, match=message):
            fit(build())
    with h5py.File(f"{source}/data/main_data.hdf5", "a") as file:
        del file["episode_1/actions"]
    with pytest.raises(ConfigError, match=r"Episode 1 .*damaged"):
        fit(BC(demonstrations=source))
    metadata = Path(source, "data/metadata.json")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"total_episodes": 0}))
    with pytest.raises(ConfigError, match="no episodes"):
        BC(demonstrations=source)


@pytest.mark.parametrize("algorithm", [DQN, DDPG, TD3, SAC, PPO])
def test_training_starts_as_the_clone_and_ends_better(algorithm):
    discrete = algorithm is DQN
    space, shown, best = (spaces.Discrete(5), 1, 2) if discrete else (UNIT, np.float32([0.8]), [0.4])
    record(lambda _: shown, env := partial(Target, space, best), 5, "demos")
    clone = saved(fit(BC(env, demonstrations="demos", activation="silu", **QUICK)), "clone.ckpt")
    settings = {"n_steps": 20} if algorithm is PPO else {"batch_size": 32}
    model = algorithm(env, init_from=clone, total_steps=1_000, eval_episodes=1, learning_rate=0.01, **settings)
    assert (model.hidden_sizes, model.activation) == ([16], "silu")
    assert Policy(model)([0.0]) == pytest.approx(shown, abs=0.05)
    fit(model, logger=(rows := Rows()))
    start = -1 if discrete else -0.04
    assert min(rows.column("eval/return")) >= 1.5 * start
    assert rows.column("eval/return")[-1] > 0.25 * start
    Path(clone).unlink()
    assert load_policy(saved(model))([0.0]) == Policy(model)([0.0])


class Dial(Constant):
    """Shows a random number, and a second one that is constant unless it `turns`."""

    def __init__(self, turns=False):
        super().__init__(UNIT)
        self.observation_space, self.turns = spaces.Box(-9, 9, (2,)), turns

    def observe(self):
        return np.float32(self.np_random.uniform(-1, 1, 2) * [1, self.turns])


def test_a_run_from_a_clone_sees_what_was_constant_in_the_recordings():
    def controller(obs):
        obs += 5  # This must not reach the recording.
        return np.float32([0])

    record(controller, Dial, 20, "demos")
    clone = fit(BC(Dial, demonstrations="demos", **QUICK | {"total_steps": 1}))
    make = partial(SAC, partial(Dial, True), init_from=saved(clone, "clone.ckpt"), total_steps=60, compile=False)
    broken, whole = broken_and_whole(partial(make, batch_size=4), [31])
    assert_identical(broken, whole)
    before, after = (each.preprocess.converters[0].normalizer for each in (clone, whole))
    assert (abs(before.shift[0]) < 0.5, before.scale[1], after.scale[0]) == (True, 0, before.scale[0])
    assert after.scale[1] == pytest.approx(3**0.5, rel=0.3)
    fit(SAC(Dial, init_from=saved(whole), hidden_sizes=[16], total_steps=2, batch_size=2, compile=False))


def test_offline_td3_imitates_the_mean_of_noisy_actions():
    """Through inverted gradients it would settle at 0.3."""
    actions = iter(np.float32([[1], [1], [1], [1], [-1]] * 8))
    record(lambda _: next(actions), partial(Constant, UNIT), 40, "demos")
    assert Policy(fit(TD3(demonstrations="demos", alpha=0, **QUICK)))([0.0]) == pytest.approx([0.6], abs=0.1)
    with pytest.raises(ConfigError, match="noise_scale has no effect"):
        TD3(demonstrations="demos", noise_scale=0.1)


@pytest.mark.usefixtures("_own_datasets")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_minari_can_list_and_store_and_what_is_in_other_units():
    record(lambda _: np.float32([0]), partial(Constant, UNIT), 1, "root/mine/demo-v1")
    assert list(minari.list_local_datasets()) == ["mine/demo-v1"]
    with h5py.File("root/mine/demo-v1/data/main_data.hdf5", "a") as file:
        file["episode_0/actions"][0] = 50
    with pytest.raises(ConfigError, match=r"action is \[50.\] at step 0"):
        fit(BC(demonstrations="mine/demo-v1", held_out=0))
    with pytest.raises(ConfigError, match="key 'arm/left'"):
        record(randomly(env := partial(Constant, spaces.Dict({"arm/left": UNIT}))), env, 1, "demos")


def test_what_cannot_start_from_a_clone_is_refused():
    record(lambda _: 0, Constant, 2, "demos")
    clone = saved(fit(BC(Constant, demonstrations="demos", **QUICK | {"total_steps": 2})))
    for build, message in [
        (partial(REINFORCE, Constant, init_from=clone), "cannot start from a clone"),
        (partial(DQN, Constant, init_from=clone, activation="tanh"), "has activation relu"),
        (partial(DQN, "CartPole-v1", init_from=clone), "observation space"),
        (partial(DQN, Constant, clone_coef=1.0), "needs a run of BC"),
    ]:
        with pytest.raises(ConfigError, match=message):
            fit(build())


def test_the_commands_record_clone_export_and_improve(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    short = "--model.total_steps 60 --model.compile false --model.eval_episodes 1"
    for command in [
        f"train --model PPO --model.env CartPole-v1 {short} --run_dir first",
        "record first --episodes 3 --output demos --sample",
        f"train --model BC --model.demonstrations demos {short} --run_dir cloned",
        "evaluate cloned --env CartPole-v1 --episodes 1",
        "export cloned --output cloned.pt2",
        f"train --model DQN --model.env CartPole-v1 --model.demonstrations demos {short} --run_dir more"
        " --model.init_from cloned",
        "export more --output more.pt2",
    ]:
        assert lit_rl(*command.split()) == 0, command
    assert "Held out: log_likelihood" in capsys.readouterr().err
    assert lit_rl("evaluate", "cloned") == 2
    shutil.rmtree("cloned")
    monkeypatch.chdir("first")
    assert lit_rl("train", "--resume", "../more", "--model.total_steps", 80) == 0
