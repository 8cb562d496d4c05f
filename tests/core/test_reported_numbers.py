"""What an environment says of its episodes reaches every logger, under names of its own."""

import csv
import json
import re
import sys
from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from itertools import count, cycle
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from helpers import ROOT, Rows, fit, lit_rl, saved, small
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_rl import A2C
from lit_rl.callbacks import EnvStepProgressBar, MetricsFile
from lit_rl.callbacks.metrics_file import read_metrics
from lit_rl.core import evaluation
from lit_rl.data.episode_stats import EpisodeStats
from lit_rl.data.episode_tracker import MAX_INFO_NAMES

SEED = np.random.SeedSequence(0)
OURS = {"return": 2, "return_std": 0, "length": 2}


class Telling(gym.Env):
    """Each step pays `reward`. The last steps of its episodes have the `infos` in turn."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, infos=({},), lengths=(2,), reward=1.0):
        self.infos, self.lengths, self.reward = cycle(infos), cycle(lengths), reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = next(self.lengths)
        return 0, {"of_the_reset": 1}

    def step(self, action):
        self.left -= 1
        return 0, self.reward, not self.left, False, {} if self.left else dict(next(self.infos))


class TellingVector(VectorEnv):
    """Its episodes all end at every `period`-th step, which has `info`."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = Telling.observation_space, Telling.action_space
    info: ClassVar = {}
    period = 2

    def __init__(self, num_envs):
        self.num_envs, self.obs = num_envs, np.zeros(num_envs, np.int64)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.obs, {}

    def step(self, actions):
        self.steps += 1
        over = np.full(self.num_envs, self.steps % self.period == 0)
        info = {"final_obs": self.obs, **self.info} if over.any() else {}
        return self.obs, np.ones(self.num_envs), over, np.zeros_like(over), info


def tiny(env, **settings):
    return small(A2C, env, **{"total_steps": 16, "log_interval": 16, "eval_interval": 16} | settings)


def evaluated(model, episodes=4):
    with closing(model.eval_envs) as evaluator:
        return evaluator.play(episodes, SEED).metrics()


def told(*infos):
    """The metrics that an environment adds with those last `infos`."""
    metrics = evaluated(tiny(lambda: Telling(infos)), max(4, len(infos)))
    assert {name: metrics.pop(name) for name in OURS} == OURS
    return metrics


@pytest.fixture
def vector(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Telling-v0", Telling, vector_entry_point=TellingVector)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return tiny(spec.id, num_envs=2)


@pytest.mark.parametrize("other", [None, np.nan, np.float32("nan"), torch.tensor(np.nan), -np.inf, 10**400, "n/a", [1]])
def test_a_mean_is_over_the_episodes_that_have_a_number(other):
    assert told({"episode_summary": {"x": other}}, {"episode_summary": {"x": 3}}) == {"x": 3}


@dataclass
class Record:
    x: int


@pytest.mark.parametrize(
    ("summary", "metrics"),
    [
        ({"a": np.array(3), "b": torch.tensor(3.0, requires_grad=True), "c": np.array([3])}, dict.fromkeys("abc", 3)),
        ({"a": np.True_, "b": Decimal(3), "c": sys.float_info.max}, {"a": 1, "b": 3, "c": sys.float_info.max}),
        ({1: 3, "1": 4}, {"1": 3, "info/1": 4}),
        ({"a": {"b": 3, "c": None}, "a/b": 4}, {"a/b": 3, "info/a/b": 4}),
        ({"speed": 1, "speed_mean": 2, "_speed": 3}, {"speed": 1, "speed_mean": 2, "_speed": 3}),
        ({"return": 7, "info/return": 8}, {"info/return": 7, "info/info/return": 8}),
        ({"a\nb": 1, "=1+1": 2, "speed (m/s)": 3}, {"info/a%0Ab": 1, "info/%3D1%2B1": 2, "speed (m/s)": 3}),
        (Record(3), {"x": 3}),
        (namedtuple("Pair", "x y")(3, "text"), {"x": 3}),
        (3, {"episode_summary": 3}),
        (None, {}),
    ],
)
def test_kinds_of_summary(summary, metrics):
    assert told({"episode_summary": summary}) == metrics


def test_other_numbers_in_the_last_info():
    rest = {"x": 5, "parts": {"speed": 2}, "TimeLimit.truncated": False, "text": "a", "image": np.ones(9), "_own": 1}
    metrics = told({"is_success": True, "episode_summary": {"x": 1}} | rest, {"is_success": np.False_})
    assert metrics == {"success_rate": 0.5, "x": 1, "info/x": 5, "parts/speed": 2}


def test_other_numbers_cannot_add_columns_without_end():
    metrics = told(*[{f"order_{index}": 1} for index in range(100)], {"is_success": 1, "episode_summary": {"x": 1}})
    assert len(metrics) == MAX_INFO_NAMES + 2
    assert metrics["success_rate"] == metrics["x"] == 1


@pytest.mark.parametrize("subprocesses", [False, True])
def test_no_name_replaces_another_in_a_run(subprocesses):
    names = ["return", "length", "episodes", "return_mean", "return_std", "return_mean_100", "was_cut", "a\nb", "_a"]
    infos = [{"episode_summary": dict(zip(names, count(10)))}]
    model = tiny(lambda: Telling(infos), num_envs=2, subprocesses=subprocesses, eval_episodes=2)
    fit(model, logger=MetricsFile("."))
    (row,) = read_metrics(Path("metrics.csv"))
    assert len(Path("metrics.csv").read_text().splitlines()) == 2
    for group, own in (("episode/", ("return", "length", "return_mean_100")), ("eval/", ("return", "length"))):
        assert [float(row[group + name]) for name in own] == [2] * len(own)
        values = [float(value) for name, value in row.items() if name.startswith(group)]
        assert sorted(value for value in values if value > 2) == list(range(10, 10 + len(names)))


YES_NO = np.array([True, False])


@pytest.mark.parametrize(
    ("info", "metrics"),
    [
        ({"episode_summary": {"x": np.array([3.0, 0]), "_x": YES_NO, "_y": np.array([1.0, 2])}}, {"x": 3, "_y": 1.5}),
        ({"episode_summary": {"x": np.array([3.0, 0])}, "_episode_summary": YES_NO}, {"x": 3}),
        ({"episode_summary": {1: torch.tensor([3, np.nan]), "return": [None, 4]}}, {"1": 3, "info/return": 4}),
        ({"episode_summary": {"return": np.array([3.0, 5.0]), "_return": np.ones(2, bool)}}, {"info/return": 4}),
        ({"episode_summary": {"x": np.array([3.0, np.nan])}}, {"x": 3}),
        ({"episode_summary": np.array([{"x": 3}, None])}, {"x": 3}),
        ({"is_success": YES_NO, "level": 3, "image": np.ones((2, 9))}, {"success_rate": 0.5, "level": 3}),
        (np.array([{"x": 3}, None]), {"x": 3}),
        ({"episode": {"r": np.array([5, 9]), "l": np.array([8, 8])}}, {"return": 7, "return_std": 2, "length": 8}),
    ],
)
def test_a_vector_environment_of_its_own_making(info, metrics, vector, monkeypatch):
    monkeypatch.setattr(TellingVector, "info", {"final_info": info, "of_the_reset": np.ones(2)})
    assert evaluated(vector) == OURS | metrics


def test_a_vector_environment_that_never_ends_is_cut(vector, monkeypatch):
    monkeypatch.setattr(TellingVector, "period", 10**9)
    monkeypatch.setattr(evaluation, "EVAL_MAX_STEPS", 7)
    with closing(vector.eval_envs) as evaluator:
        result = evaluator.play(3, SEED).summary()
    assert result == {"episodes": 3, "episodes_cut": 3, "return_mean": 7, "return_std": 0, "length_mean": 7}


def test_a_table_has_the_text_of_every_episode():
    class Tables(Rows):
        def log_table(self, *table):
            self.table = table

    infos = [{"episode_summary": summary} for summary in ({"x": 1}, {"x": "none", "y": "b"})]
    fit(tiny(lambda: Telling(infos), eval_episodes=2), logger=(logger := Tables()))
    assert logger.table == ("eval/episodes", ["x", "y"], [["1.0", None], ["none", "b"]])


def test_lengths_spreads_speeds_and_the_progress_bar(capsys):
    model = tiny(lambda: Telling(lengths=(1, 3), reward=6_000.0), log_interval=8, eval_episodes=2)
    fit(model, logger=(logger := Rows()), callbacks=[EnvStepProgressBar()], enable_progress_bar=True)
    first, last = logger.rows
    assert (last["episode/length"], last["episode/return"], last["episode/return_mean_100"]) == (2, 12_000, 12_000)
    assert (last["eval/length"], last["eval/return"], last["eval/return_std"]) == (2, 12_000, 6_000)
    assert last["time/env_steps_per_second"] == 8 / (last["time/seconds"] - first["time/seconds"])
    assert "return 12000, eval 12000" in capsys.readouterr().err


def test_json_is_valid_whatever_the_returns(capsys):
    infos = [{"episode": {"r": score, "l": 2}} for score in (1e300, -1e300)]  # Their squares overflow.
    path = saved(fit(tiny(f"{__name__}:Telling", env_kwargs={"infos": infos})))
    with np.errstate(all="ignore"):
        assert lit_rl("evaluate", path, "--json", "--episodes", 2) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (result["return_mean"], result["return_std"]) == (0, None)


def test_loggers_are_written_as_the_run_goes():
    table, board = CSVLogger("csv"), TensorBoardLogger("board")

    class Look(Callback):
        def on_train_end(self, *_):  # before the loggers are finalized
            with Path(table.log_dir, "metrics.csv").open() as file:
                self.rows = [row["step"] for row in csv.DictReader(file)]
            self.events = [event.step for event in EventAccumulator(board.log_dir).Reload().Scalars("episode/return")]

    fit(tiny(Telling, log_interval=8), logger=[table, board], callbacks=[look := Look()])
    assert (look.rows, look.events) == (["8", "16"], [8, 16])


def test_the_metrics_file_keeps_what_others_log():
    file = MetricsFile(".")
    file.log_metrics({"a\nb": 1, "=1+1": 2, "eval/return": 0})
    file.log_metrics({"env_steps": 1, "eval/return": 3})
    file.log_metrics({"late": 4})
    file.finalize("success")
    assert read_metrics(file.path) == [{"env_steps": "1", "a\nb": "1", "'=1+1": "2", "eval/return": "3", "late": "4"}]


def test_the_guides_reward_threshold_waits_through_a_plateau():
    (call,) = re.findall(r"`(EarlyStopping\(.*?\))`", (ROOT / "docs/guides.md").read_text("utf-8"))
    scores = [{"episode": {"r": score, "l": 2}} for score in [1] * 6 + [476]]
    model = tiny(lambda: Telling(scores), total_steps=20, eval_interval=2, eval_episodes=1)
    assert fit(model, callbacks=[eval(call, {"EarlyStopping": EarlyStopping})]).env_steps == 14


def test_the_longest_episode_is_saved():
    stats, resumed = EpisodeStats(), EpisodeStats()
    stats.add([{"return": 0.0, "length": 9}, {"return": 0.0, "length": 20, "agent_steps": 5}])
    resumed.set_state(stats.get_state())
    assert resumed.longest == 9


def test_a_new_gamma_leaves_earlier_steps_alone():
    with closing(tiny(lambda: Telling(lengths=(9,)), gamma=0.5).new_collector(1)) as collector:
        collector.reset(SEED)
        before = collector.step(np.zeros(1, int))
        collector.set_gamma(0.25)
        assert (before.discount[0], collector.step(np.zeros(1, int)).discount[0]) == (0.5, 0.25)
