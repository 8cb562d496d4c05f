"""Each copy of an environment gets the arguments, seeds and calls that its author expects, and shares nothing."""

import copy
import gc
import multiprocessing
import os
import queue
import random
import sqlite3
import sys
import threading
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from helpers import Rows, fit, lit_rl, saved, small
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_rl import DQN, PPO, SAC, load_policy
from lit_rl.deploy.playback import Playback
from lit_rl.deploy.policy import Policy
from lit_rl.envs.arguments import Snapshot
from lit_rl.utils.errors import ConfigError, WorkerError


class Steps(gym.Env):
    """Pays 1 at each of `length` steps. It keeps whatever else it is given."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def __init__(self, length=4, **given):
        self.length, self.given = length, given

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.steps >= self.length, False, {}


def tiny(env, algorithm=DQN, **settings):
    return small(algorithm, env, **{"total_steps": 24, "eval_interval": 24} | settings)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
@pytest.mark.parametrize("settings", [{"num_envs": 3}, {"eval_episodes": 1}])
def test_one_object_is_refused_as_two_copies(wrap, settings):
    env = Steps()
    with pytest.raises(ConfigError, match=r"^env gave the same Steps object twice"):
        fit(tiny(lambda: wrap(env), **settings))


def test_one_object_may_be_the_only_copy():
    env, logger = Steps(), Rows()
    model = tiny(lambda: env)
    model.new_collector(1).close()
    fit(model, logger=logger)
    assert set(logger.column("episode/return")) == {4.0}


class Pops(gym.Wrapper):
    def __init__(self, env, stock):
        super().__init__(env)
        assert stock["items"].pop() == 2


@pytest.mark.parametrize("way", ["env_kwargs", "partial", "positional", "init_args"])
def test_each_copy_gets_its_own_arguments(way):
    stock = {"items": [1, 2]}
    make = lambda stock: Pops(Steps(), stock)  # noqa: E731
    settings = {
        "env_kwargs": {"env": make, "env_kwargs": {"stock": stock}},
        "partial": {"env": partial(make, stock=stock)},
        "positional": {"env": partial(make, stock)},
        "init_args": {"env": Steps, "wrappers": [{"class_path": f"{__name__}.Pops", "init_args": {"stock": stock}}]},
    }
    fit(tiny(**settings[way], num_envs=2, eval_episodes=1))
    assert stock == {"items": [1, 2]}


class Holder:
    def __init__(self, part):
        self.part = part

    def method(self):
        pass


@dataclass
class Config:
    levels: list
    lock: object


def test_live_objects_are_passed_on_and_the_data_around_them_is_copied():
    ours, theirs = multiprocessing.Pipe()
    with closing(sqlite3.connect(":memory:")) as database, open("log", "w") as file:
        live = [queue.Queue(), threading.Lock(), theirs, multiprocessing.Value("i"), database, file]
        live += [Holder([]).method, object(), multiprocessing.RawValue("i"), threading.Event(), sys.stdout]
        data, config = Holder([np.zeros(2)]), Config([1], threading.Lock())
        model = fit(tiny(Steps, env_kwargs={"live": live, "data": data, "again": data, "config": config}))
    given = model.make_env().given
    assert given["live"] is not live
    assert list(map(id, given["live"])) == list(map(id, live))
    assert given["data"] is given["again"]
    given["data"].part[0][0] = 1
    given["config"].levels.pop()
    assert (data.part[0][0], config.levels, given["config"].lock) == (0, [1], config.lock)
    theirs.send("still open")
    assert ours.recv() == "still open"
    assert load_policy(saved(model))(np.zeros(1)) in range(3)


class Feed:
    """Rows that are read in order. It keeps a bound method of its own, as callbacks do."""

    def __init__(self, handle):
        self.handle, self.row, self.read = handle, 0, self.advance

    def advance(self):
        self.row += 1
        return self.row


class ClosingFeed(Feed):
    def __del__(self):
        self.handle.close()


class Reads(Steps):
    def reset(self, **kwargs):
        self.given["feed"].row = 0
        return super().reset(**kwargs)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.given["feed"].read(), *rest


@pytest.mark.parametrize("kind", ["lock", "stream", "finalizer"])
def test_an_object_that_holds_a_handle_is_copied_around_it(kind):
    with open("log", "w") as file:
        feed = ClosingFeed(file) if kind == "finalizer" else Feed(threading.Lock() if kind == "lock" else sys.stdout)
        model = tiny(Reads, env_kwargs={"feed": feed}, num_envs=3, eval_episodes=3)
        fit(model, logger=(logger := Rows()))
        assert {*logger.column("episode/return"), *logger.column("eval/return")} == {1 + 2 + 3 + 4}
        assert model.make_env().given["feed"].handle is feed.handle
        assert feed.row == 0
        gc.collect(1)
        assert not file.closed


def test_what_can_be_neither_copied_nor_safely_shared_is_refused():
    updated = Feed(None)
    updated.handle = threading.Thread(target=updated.advance)
    for feed, cause in ((Feed(row for row in range(9)), "a generator cannot"), (updated, "only the original")):
        with pytest.raises(ConfigError, match=f"pass a function that returns it.*{cause}"):
            tiny(Reads, env_kwargs={"feed": feed})


DRAWS = {
    np.random.default_rng: lambda rng: rng.random(),
    lambda seed: np.random.default_rng(seed + 2): lambda rng: rng.spawn(1)[0].random(),
    np.random.RandomState: lambda rng: rng.rand(),
    random.Random: lambda rng: rng.random(),
    lambda seed: torch.Generator().manual_seed(seed): lambda rng: torch.rand(1, generator=rng).item(),
}


@pytest.mark.parametrize("make", DRAWS)
def test_a_generator_among_the_arguments_gives_each_copy_a_stream_of_its_own(make):
    def draws(seed):
        model = tiny(
            lambda held: Steps(rng=held.part, first=DRAWS[make](held.part)), env_kwargs={"held": Holder(make(seed))}
        )
        numbers = []
        for evaluation in (False, True):
            with closing(model.new_collector(2, evaluation=evaluation)) as collector:
                collector.reset(np.random.SeedSequence(int(evaluation)))
                for env in collector.envs.envs:
                    numbers += [env.unwrapped.given["first"], DRAWS[make](env.unwrapped.given["rng"])]
        return numbers

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 16


def test_a_large_table_is_copied_only_where_it_is_written():
    table, frozen = np.ones(1 << 22), np.ones(3)
    frozen.flags.writeable = False
    snapshot, process = Snapshot({"held": Holder(table), "frozen": frozen}), psutil.Process()
    before = process.memory_info().rss
    first, second, *_ = copies = [snapshot.copy() for _ in range(20)]
    first["held"].part[5] = 7
    assert process.memory_info().rss - before < table.nbytes
    assert (second["held"].part[5], table[5], copy.deepcopy(snapshot).copy()["held"].part[5]) == (1, 1, 1)
    assert copies[-1]["held"].part.sum() == len(table)
    assert first["frozen"] is frozen


class Options(dict):
    """As in many projects. Its attribute look-up breaks unpickling."""

    __getattr__ = dict.__getitem__

    def __init__(self):
        self.loaded = True


def test_tensors_modules_and_odd_containers_are_copied():
    given = [torch.ones(2), torch.ones(1 << 20), torch.nn.Linear(1, 1).requires_grad_(False), Options()]
    snapshot = Snapshot(given)
    short, long, network, options = snapshot.copy()
    short[0] = long[0] = network.weight[0] = options["level"] = 7
    for other in (given, snapshot.copy()):
        assert 7 not in (other[0][0], other[1][0], other[2].weight[0])
    assert (options.level, options.loaded, given[3]) == (7, True, {})


def test_spaces_are_each_copys_own_and_get_signed_32_bit_seeds():
    seeds = []

    class Seeded(spaces.Discrete):
        def seed(self, seed=None):
            seeds.append(seed)
            return super().seed(seed)

    class Env(Steps):
        action_space = Seeded(3)

    wrapper = lambda env: gym.wrappers.TransformAction(env, int, Seeded(2))  # noqa: E731
    with closing(tiny(Env, wrappers=[wrapper]).new_collector(10)) as collector:
        collector.reset(np.random.SeedSequence(0))
        assert len({id(env.unwrapped.action_space) for env in collector.envs.envs}) == 10
    given = {seed for seed in seeds if type(seed) is int}
    assert len(given) == 20
    assert max(given) < 2**31


class Wanders(Steps):
    def __init__(self, when="init"):
        super().__init__()
        self.when = when
        if when == "init":
            os.chdir("assets")

    def reset(self, **kwargs):
        if self.when == "reset":
            os.chdir("assets")
            self.when = None
        return super().reset(**kwargs)

    def set_evaluation(self, copy, copies):
        assert Path("assets/map" if self.when == "reset" else "map").exists()

    def step(self, action):
        assert Path("map").exists()
        return super().step(action)


@pytest.mark.parametrize("when", ["init", "reset", "import"])
def test_an_environment_that_changes_folder_stays_there_alone(when, tmp_path, monkeypatch):
    Path("assets").mkdir()
    Path("assets/map").touch()
    Path("moves.py").write_text(f"import os\nfrom {__name__} import Wanders\nos.chdir('assets')")
    monkeypatch.setattr(sys, "path", [*sys.path])
    env = f"{'moves' if when == 'import' else __name__}:Wanders"
    options = "--model DQN --model.total_steps 8 --model.num_envs 2 --model.compile false --trainer.logger false"
    code = lit_rl("train", *options.split(), "--model.env", env, "--model.env_kwargs.when", when, "--run_dir", "runs/a")
    sys.modules.pop("moves", None)
    assert (code, Path.cwd(), os.listdir("assets")) == (0, tmp_path, ["map"])
    assert Path("runs/a/checkpoints/last.ckpt").exists()


def test_only_the_outermost_wrapper_is_reset():
    class NeedsLevel(Steps):
        def reset(self, level):
            return super().reset()[0]

    class GivesLevel(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(level=1), {}

    assert fit(tiny(NeedsLevel, wrappers=[GivesLevel])).env_steps == 24
    with pytest.raises(ConfigError, match="does not take seed"):
        tiny(NeedsLevel, wrappers=[gym.Wrapper])


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("wrapper", [gym.wrappers.FlattenObservation, gym.wrappers.PassiveEnvChecker])
def test_a_reset_without_info_is_named_under_wrappers(wrapper):
    class Old(Steps):
        def reset(self, **kwargs):
            return super().reset()[0]

    with pytest.raises(ConfigError, match="does not return an observation and an info"):
        tiny(Old, wrappers=[wrapper])


class Strict(Steps):
    def legal(self):
        assert self.steps < self.length
        return [action == self.steps % 3 for action in range(3)]

    def step(self, action):
        assert self.legal()[action]
        return super().step(action)


class OwnMasks(Strict):
    action_masks = Strict.legal


class Masker(gym.Wrapper):
    def action_masks(self):
        return np.array(self.unwrapped.legal())


@pytest.mark.parametrize(
    ("algorithm", "env", "wrappers"), [(DQN, OwnMasks, [gym.Wrapper]), (PPO, Strict, [Masker, gym.Wrapper])]
)
def test_an_action_masks_method_is_honoured(algorithm, env, wrappers):
    model = fit(tiny(env, algorithm, wrappers=wrappers, eval_episodes=1))
    assert [action for action, _ in Playback(Policy(model), model.make_env()).play(0)] == [None, 0, 1, 2, 0]


class InfoMasks(Strict):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"action_mask": self.legal()}


class Reverses(gym.ActionWrapper):
    def action(self, action):
        return 2 - action


class ReversesMasksToo(Reverses):
    def action_masks(self):
        return self.env.action_masks()[::-1]


@pytest.mark.parametrize(("env", "fix"), [(OwnMasks, "an action_masks method"), (InfoMasks, "a reset and a step")])
def test_a_mask_from_inside_a_wrapper_that_changes_the_actions_is_refused(env, fix):
    with pytest.raises(ConfigError, match=f"Reverses changes the actions.*Give that wrapper {fix}"):
        tiny(env, wrappers=[Reverses, gym.Wrapper])
    assert tiny(env, wrappers=[lambda env: gym.wrappers.TransformAction(env, int, None)]).layout.mask_size == 3


def test_a_wrapper_may_change_the_continuous_part_of_masked_actions():
    class Hybrid(OwnMasks):
        action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (1,))])

    halves = lambda env: gym.wrappers.TransformAction(env, lambda action: (action[0], action[1] / 2), None)  # noqa: E731
    assert tiny(Hybrid, PPO, wrappers=[halves]).layout.mask_size == 3


def test_a_wrapper_that_changes_the_actions_may_give_the_masks():
    model = fit(tiny(OwnMasks, wrappers=[ReversesMasksToo]))
    assert model.dataset.buffer.action[:4].tolist() == [2, 1, 0, 2]


def test_an_action_must_be_legal_by_the_method_and_by_info():
    class Both(Steps):
        def reset(self, **kwargs):
            return super().reset()[0], {"action_mask": np.int8([1, 1, 0])}

        def action_masks(self):
            return [False, True, True]

    assert tiny(Both).make_env().reset()[1]["action_mask"].tolist() == [False, True, False]


def test_an_environment_may_overwrite_its_action():
    class Overwrites(Steps):
        action_space = spaces.Box(-1, 1, (2,))

        def step(self, action):
            action[:] = 9
            return super().step(action)

    with closing(tiny(Overwrites, SAC).new_collector(2)) as collector:
        collector.reset(np.random.SeedSequence(0))
        assert not collector.step(np.zeros((2, 2), np.float32)).action.any()


class Plain(Steps):
    def __init__(self):
        super().__init__(99)


@pytest.mark.parametrize("env", [Plain, f"{__name__}:Plain", partial(Steps, 99), lambda **kwargs: Plain(**kwargs)])
def test_classes_and_functions_take_a_time_limit_and_a_render_mode(env):
    model = tiny(env, env_kwargs={"max_episode_steps": 2})
    made = model.make_env("ansi")
    made.reset()
    assert [made.step(0)[3] for _ in range(2)] == [False, True]
    assert (model.make_env.time_limited, made.render_mode) == (True, "ansi")


def test_a_constructor_that_names_those_arguments_gets_them():
    make = lambda max_episode_steps, render_mode=None: Steps(limit=max_episode_steps, mode=render_mode)  # noqa: E731
    assert tiny(make, env_kwargs={"max_episode_steps": 2}).make_env("ansi").given == {"limit": 2, "mode": "ansi"}


class Raises(Steps):
    def step(self, action):
        if "in_step" in self.given:
            raise self.given["in_step"]
        return super().step(action)

    def reset(self, *, seed=None, options=None):
        if seed is None and "in_reset" in self.given:
            raise self.given["in_reset"]
        return super().reset(seed=seed)

    def close(self):
        sys.exit(0)


@pytest.mark.parametrize("subprocesses", [False, True])
@pytest.mark.parametrize("method", ["step", "reset"])
def test_an_exit_in_the_environment_is_an_error(method, subprocesses):
    with pytest.raises(WorkerError, match=rf"sys.exit\(0\) in {method} \(.*test_env_copies.py"):
        fit(tiny(lambda: Raises(**{f"in_{method}": SystemExit(0)}), subprocesses=subprocesses))


def test_an_exit_in_a_registered_vector_class_is_an_error(monkeypatch):
    class Vector(gym.vector.VectorEnv):
        metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

        def __init__(self, num_envs):
            self.num_envs, self.single_observation_space = num_envs, gym.spaces.Discrete(1)
            self.single_action_space = gym.spaces.Discrete(2)

        def reset(self, **kwargs):
            sys.exit(0)

    spec = gym.envs.registration.EnvSpec("Exits-v0", Steps, vector_entry_point=Vector, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(WorkerError, match=r"sys.exit\(0\) in reset"):
        fit(tiny(spec.id, vectorize=True))


def test_an_exit_in_a_constructor_is_an_error():
    with pytest.raises(WorkerError, match=r"sys.exit\(None\)"):
        tiny(lambda: sys.exit())


@pytest.mark.parametrize("stop", [SIGTERMException(), KeyboardInterrupt()])
def test_a_signal_passes_through_a_step(stop):
    with closing(tiny(lambda: Raises(in_step=stop)).new_collector(1)) as collector:
        collector.reset(np.random.SeedSequence(0))
        with pytest.raises(type(stop)) as caught:
            collector.step(np.zeros(1, np.int64))
    assert caught.value is stop


@pytest.mark.parametrize("when", ["init", "reset"])
def test_a_copy_too_many_is_refused_with_the_fixes_and_the_others_are_closed(when):
    holders = []

    class Exclusive(Steps):
        def __init__(self):
            super().__init__()
            if when == "init":
                self.connect()

        def connect(self):
            if holders and holders != [self]:
                raise OSError("port in use")
            holders[:] = [self]

        def reset(self, **kwargs):
            self.connect()
            return super().reset(**kwargs)

        def close(self):
            if self in holders:
                holders.clear()

    with pytest.raises(ConfigError, match=r"port in use.*subprocesses to true.*num_envs to 1 and eval_episodes to 0"):
        fit(tiny(Exclusive, num_envs=2))
    assert fit(tiny(Exclusive)).env_steps == 24


def test_copies_with_other_spaces_are_refused():
    sizes = iter(range(2, 9))
    env = lambda: gym.wrappers.TransformAction(Steps(), int, spaces.Discrete(next(sizes)))  # noqa: E731
    with pytest.raises(ConfigError, match=r"one action_space, but have Discrete\(2\) and Discrete\(3\)"):
        fit(tiny(env))


def test_more_environments_than_steps_are_refused():
    with pytest.raises(ConfigError, match=r"num_envs is 25.*total_steps, which is 24"):
        tiny(Steps, num_envs=25)


@pytest.mark.parametrize("name", ["observation", "action"])
@pytest.mark.parametrize("space", [spaces.Discrete(10**12), spaces.MultiDiscrete([2**62] * 4)])
def test_more_categories_than_memory_holds_are_refused(name, space):
    class Vast(Steps):
        def reset(self, **kwargs):
            return self.observation_space.sample(), {}

    setattr(Vast, f"{name}_space", space)
    with pytest.raises(ConfigError, match=rf"The {name} has [\d,]+ categories.* GB"):
        tiny(Vast, PPO)
