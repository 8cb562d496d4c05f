"""Vector environments in each autoreset mode: what is learned, counted and reported, and how they resume."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from helpers import ALGORITHMS, REPLAY, fit, in_turn, learned_value, lit_rl, saved, small
from probes import Constant, Counter, Gated, actions_of
from resuming import NEW_EPISODES, assert_identical, broken_and_whole
from simulators import MODES, Chain, Relay, Walkers, batched

from lit_rl import A2C, DQN, PPO, REINFORCE, Policy, evaluate
from lit_rl.envs.vector.batched import BatchedEnvs
from lit_rl.utils.errors import ConfigError

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
SEED = np.random.SeedSequence(0)


@pytest.mark.parametrize(
    ("algorithm", "mode", "terminate"),
    [
        *((algorithm, NEXT_STEP, terminate) for algorithm, terminate in in_turn(ALGORITHMS, [False, True])),
        *((algorithm, mode, False) for algorithm in (DQN, A2C) for mode in (SAME_STEP, DISABLED)),
    ],
)
def test_the_true_values_are_learned(algorithm, mode, terminate):
    settings = {"gamma": 0.5, "total_steps": 1_200, "learning_rate": 0.02, "lr_schedule": "linear", "num_envs": 3}
    settings |= {"tau": 0.1, "gradient_steps": 1} if algorithm in REPLAY else {}
    model = small(algorithm, batched(Chain, mode, actions_of(algorithm), terminate), **settings)
    Chain.steps = 0
    # With termination 1 + 4 / 2. Without, v = 3 + v / 4.
    assert learned_value(fit(model), [0.0]) == pytest.approx(3 if terminate else 4, abs=0.2)
    assert model.env_steps == Chain.steps
    assert set(model.reporter.episodes.recent_returns) == {4, 5}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("prioritized", [False, True])
def test_replay_holds_only_real_transitions(mode, prioritized):
    settings = {"frame_stack": 2, "n_steps": 2, "gamma": 0.5, "buffer_size": 40, "batch_size": 32, "num_envs": 3}
    env = batched(lambda: gym.wrappers.TransformObservation(Counter(), np.copy, None), mode)
    model = small(DQN, env, prioritized_replay=prioritized, learning_starts=99, **settings)
    for _, batch in zip(range(30), model.dataset, strict=False):
        (episode, t), (next_episode, next_t) = (each[0][:, -1].T for each in (batch.obs, batch.next_obs))
        assert (batch.obs[0][:, 0, 0] == episode).all()
        assert (next_episode == episode).all()
        assert batch.reward.tolist() == torch.where(next_t == t + 1, t + 1, t + 1 + (t + 2) / 2).tolist()
    assert model.env_steps >= 99 + 30 - 3  # An update is due for each real step, and for no other.


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(A2C, {"n_steps": 1}), (PPO, {"n_steps": 1}), (PPO, {"recurrent": True, "sequence_length": 3}), (REINFORCE, {})],
)
def test_rollouts_give_no_weight_to_a_step_that_only_resets(algorithm, settings):
    class Marked(Constant):
        def observe(self):
            return np.float32([self.t == self.length])

    def check(_, model, outputs, batch, index):
        if batch is None:
            return
        counted = batch.weight > 0
        assert not batch.obs[0][: len(counted)][counted].any()
        weights.append(float(batch.weight.sum()))

    weights, env = [], batched(Marked, NEXT_STEP, length=2)
    model = small(algorithm, env, total_steps=24, normalize_observations=False, log_interval=1, **settings)
    fit(model, callbacks=[L.pytorch.callbacks.LambdaCallback(on_train_batch_end=check)])
    assert max(weights) >= 1 - 1e-6


@pytest.mark.parametrize("normalize", [True, "auto"])
def test_the_normalisers_see_the_same_steps_in_each_mode(normalize):
    def moments(mode):
        env = batched(Chain, mode, actions_of(DQN), True)
        L.seed_everything(0)
        model = small(DQN, env, normalize_observations=True, normalize_rewards=normalize, learning_starts=12)
        while model.env_steps < 8:  # few enough that each step is merged at once
            model.dataset.act()
        return np.hstack([*model.preprocess.converters[0].normalizer.moments, *model.reward_normalizer.moments])

    np.testing.assert_allclose(moments(NEXT_STEP), moments(SAME_STEP))


@pytest.mark.parametrize("mode", MODES)
def test_masks_are_honoured_in_acting_and_in_targets(mode):
    settings = {"gamma": 0.5, "learning_rate": 0.02, "lr_schedule": "linear", "total_steps": 900, "gradient_steps": 1}
    model = fit(small(DQN, batched(Gated, mode), num_envs=3, eval_episodes=4, **settings))
    assert learned_value(model, [0.0], [1, 1]) == pytest.approx(0.5, abs=0.1)  # and not 5


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_reports_whole_episodes_through_vector_wrappers(mode):
    halved = partial(wrappers.TransformReward, func=lambda reward: reward / 2 + 1)
    env, settings = batched(Counter, mode), {"num_envs": 3, "eval_episodes": 20}
    for used, total in ([halved], lambda n: n * (n + 5) / 4), ([wrappers.RecordEpisodeStatistics, halved], None):
        with closing(small(A2C, env, wrappers=used, **settings).eval_envs) as envs:
            played = envs.play(20, SEED)
        lengths = np.array([each["length"] for each in played])
        assert [each["return"] for each in played] == (total or (lambda n: n * (n + 1) / 2))(lengths).tolist()
        assert len(played) == 20
        assert len(set(lengths)) > 1


resumed_and_whole = partial(broken_and_whole, exact_stops=False)


class Levelled(Walkers):
    def state_dict(self):
        return {"stride": self.stride}

    def load_state_dict(self, state):
        self.stride = state["stride"]


class LateGenerators(Walkers):
    def reset(self, *, seed=None, options=None):
        self.rngs = [np.random.default_rng(seed)]
        return super().reset(seed=seed)


RESUMABLE = {
    **{mode.value: {"env": Walkers, "env_kwargs": {"mode": mode.value}} for mode in MODES},
    "CartPole": {"env": "CartPole-v1", "num_envs": 8, "wrappers": [wrappers.RecordEpisodeStatistics]},
    "hidden state": {"env": batched(Counter, NEXT_STEP)},
    "partial state_dict": {"env": Levelled},
    "generators made in reset": {"env": LateGenerators},
    "agents": {"env": Relay},
}


@pytest.mark.parametrize(("name", "algorithm"), in_turn(RESUMABLE, [PPO, DQN, REINFORCE]))
def test_a_resume_is_exact(name, algorithm, caplog):
    settings = {"num_envs": 3, "total_steps": 300, "compile": False, "normalize_rewards": "auto"} | RESUMABLE[name]
    assert_identical(*resumed_and_whole(lambda: small(algorithm, **settings), [50, 211]))
    assert NEW_EPISODES not in caplog.text


def test_atari_trains_in_its_vector_form_and_resumes_exactly(caplog):
    settings = {"env_kwargs": {"img_height": 20, "img_width": 20, "num_threads": 1}, "num_envs": 2, "total_steps": 24}
    model, whole = resumed_and_whole(lambda: small(A2C, "ale_py:ALE/Pong-v5", vectorize=True, **settings), [12])
    assert_identical(model, whole)
    assert model.observation_space.shape == (4, 20, 20)
    assert NEW_EPISODES not in caplog.text
    assert not small(A2C, "ale_py:ALE/Pong-v5").make_env.is_batched(8)  # That form has other observations.


def test_a_simulators_arguments_are_neither_saved_nor_restored(caplog):
    def model(**env_kwargs):
        return small(A2C, partial(Walkers, **env_kwargs), total_steps=20)

    path = saved(fit(model(api_key="hunter2-hunter2"), max_steps=3))
    assert "hunter2" not in str(torch.load(path)["lit_rl"]["training"]["parts"])
    fit(model(api_key="hunter2-hunter2", stride=0.5), path)
    assert NEW_EPISODES in caplog.text


def test_a_simulator_in_torch_trains_from_the_command_line(capsys):
    options = "--model PPO --model.env simulators:Walkers --model.env_kwargs.mode NextStep --model.num_envs 32"
    assert (
        lit_rl("train", *options.split(), "--model.total_steps", 3_000, "--run_dir", "run", "--trainer.logger=false")
        == 0
    )
    assert lit_rl("evaluate", "run", "--episodes", 40) == lit_rl("play", "run", "--text", "--episodes", 2) == 0
    said = capsys.readouterr().out
    assert "return 1.00 ± 0.00" in said
    assert "success_rate 1.0000" in said
    assert said.count("return 1\n") == 2


@pytest.mark.parametrize(
    ("settings", "is_batched"),
    [
        ({"num_envs": 8}, True),
        ({"num_envs": 8, "env_kwargs": {"max_episode_steps": 5}}, True),
        ({"num_envs": 2, "vectorize": True}, True),
        ({"num_envs": 2}, False),
        ({"num_envs": 8, "vectorize": False}, False),
        ({"num_envs": 8, "env_kwargs": {"max_episode_steps": -1}}, False),
        ({"num_envs": 8, "env_kwargs": {"disable_env_checker": True}}, False),
        ({"num_envs": 8, "wrappers": [gym.wrappers.RecordEpisodeStatistics]}, False),
    ],
)
def test_when_an_ids_vector_form_is_used(settings, is_batched):
    model = small(A2C, "CartPole-v1", **settings)
    with closing(model.new_collector(model.num_envs)) as collector:
        assert isinstance(collector.envs, BatchedEnvs) == is_batched


def test_an_id_needs_no_single_form(monkeypatch):
    monkeypatch.setitem(gym.registry, "Walkers-v0", EnvSpec("Walkers-v0", vector_entry_point=Walkers))
    assert evaluate(lambda _: 1, "Walkers-v0", 7, num_envs=3)["return_mean"] == 1


def test_a_vector_form_that_swallows_the_time_limit_is_not_used(monkeypatch):
    spec = EnvSpec(
        "Both-v0",
        Constant,
        max_episode_steps=3,
        vector_entry_point=lambda num_envs, **_: batched(Constant, SAME_STEP)(num_envs),
    )
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert not small(A2C, spec.id).make_env.is_batched(2)
    spec.max_episode_steps = None
    assert small(A2C, spec.id).make_env.is_batched(2)


def test_single_copies_keep_their_mask_method_under_a_vector_wrapper(monkeypatch):
    class Asked(Constant):
        def action_masks(self):
            return [False, True]

        def reward(self, action):
            return float(action)

    monkeypatch.setitem(gym.registry, "Asked-v0", EnvSpec("Asked-v0", Asked))
    model = fit(small(A2C, "Asked-v0", wrappers=[wrappers.RecordEpisodeStatistics], num_envs=2, total_steps=40))
    assert set(model.reporter.episodes.recent_returns) == {1}


def test_an_ignored_reset_mask_is_named(caplog):
    class Restless(Walkers):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    fit(small(A2C, Restless, env_kwargs={"mode": "Disabled"}, num_envs=4, total_steps=80))
    assert caplog.text.count("Was it ignored?") == 1


def test_a_run_goes_on_in_the_form_that_it_began_with(caplog):
    path = saved(fit(small(A2C, num_envs=8, vectorize=False, total_steps=64), max_steps=2))
    assert not fit(small(A2C, num_envs=8, total_steps=64), path).make_env.is_batched(8)
    assert NEW_EPISODES not in caplog.text
    path = saved(fit(small(A2C, num_envs=8, total_steps=64), max_steps=2))
    assert fit(small(A2C, num_envs=8, total_steps=64, vectorize=False), path).finished


class Undeclared(Walkers):
    def __init__(self, num_envs):
        super().__init__(num_envs, stride=2)

    def reset(self, **kwargs):
        self.metadata = {"autoreset_mode": SAME_STEP}
        return super().reset(**kwargs)


def undeclared(num_envs):
    (envs := Undeclared(num_envs)).metadata = {}
    return envs


class Forgetful(Walkers):
    def step(self, actions):
        return *super().step(actions * 0)[:-1], {}


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (lambda: Walkers(2), {}, "needs an argument num_envs"),
        (lambda num_envs: Walkers(2), {}, "as many copies as num_envs"),
        (lambda num_envs: Constant(), {}, "must give a VectorEnv"),
        (lambda num_envs: wrappers.DictInfoToList(SyncVectorEnv([Constant] * num_envs)), {}, "one dict of batches"),
        (Walkers, {"env_kwargs": {"num_envs": 2}}, "Set num_envs on the model"),
        (Walkers, {"env_kwargs": {"max_episode_steps": 2}}, "truncate its own episodes"),
        (Walkers, {"subprocesses": True}, "leave subprocesses false"),
        (Walkers, {"vectorize": False}, "only a vector form"),
        (Constant, {"vectorize": True}, "no vector form"),
        (Walkers, {"wrappers": [gym.wrappers.ClipAction]}, "gymnasium.wrappers.vector"),
        ("CartPole-v1", {"wrappers": [wrappers.NormalizeObservation]}, "normalize_observations"),
        (undeclared, {}, "autoreset_mode"),
        (Forgetful, {}, "final_obs"),
    ],
)
def test_what_cannot_work_is_refused(env, settings, message):
    with pytest.raises(ConfigError, match=message):
        fit(small(A2C, env, total_steps=60, **settings))


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_agents_share_a_policy_and_one_that_has_finished_is_not_counted(algorithm):
    settings = {"gamma": 0.5, "learning_rate": 0.02, "lr_schedule": "linear", "total_steps": 600, "eval_episodes": 6}
    model = fit(small(algorithm, Relay, num_envs=4, **settings))
    assert (model.num_envs, model.env_steps, model.reporter.episodes.count) == (6, 600, 300)
    assert [np.max(Policy(model).values([left], [1, 0])) for left in (1, 3)] == pytest.approx([1, 1.75], abs=0.1)
    assert [model.reporter.latest[f"eval/{name}"] for name in ("return", "lap")] == [2, 1]


def test_evaluation_counts_every_agent_alike_and_waits_for_none_that_never_joins():
    class Absent(Relay):
        def reset(self, seed=None, options=None):
            self.agents, self.t = [0, 2], 0
            return self._seen()

    for env, episodes in ((Relay, 3), (Absent, 2)):
        result = evaluate(lambda _, mask: mask.argmax(), env, episodes=1)
        assert (result["episodes"], result["return_mean"]) == (episodes, 2)
