"""What every algorithm must get right, on any legal environment. An algorithm joins by its line in `helpers.TASKS`."""

from itertools import product

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ALGORITHMS, FAMILIES, REPLAY, fit, in_turn, learned_value, saved, small
from probes import HYBRID, UNIT, Constant, Counter, Match, actions_of, option, takes

from lit_rl import A2C, A3C, DDPG, DQN, PDQN, PPO, REINFORCE, SAC, load_policy
from lit_rl.envs.spaces.nesting import part_at, walk
from lit_rl.utils.errors import ConfigError

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)

BOX = spaces.Box(-1.0, 1.0, (2,))


def halves(shape, axis):
    """Two images, each lit on one side."""
    ramp = np.indices(shape)[axis] < shape[axis] // 2
    return spaces.Box(0, 255, shape, np.uint8), [255 * ramp.astype(np.uint8), 255 * (~ramp).astype(np.uint8)]


OBSERVATIONS = {
    "box": (BOX, [np.float32([-1, 1]), np.float32([1, 1])]),
    "float64_scalar": (spaces.Box(-1, 1, (), np.float64), [np.array(-1.0), np.array(1.0)]),
    "tiny_image": (spaces.Box(0, 255, (3, 3, 1), np.uint8), [np.full((3, 3, 1), v, np.uint8) for v in (0, 255)]),
    "discrete": (spaces.Discrete(3, start=-1), [-1, 1]),
    "multi_discrete": (spaces.MultiDiscrete([2, 3], start=[1, -1]), [np.array([1, -1]), np.array([1, 1])]),
    "multi_binary": (spaces.MultiBinary([2, 1]), [np.int8([[0], [1]]), np.int8([[1], [0]])]),
    "nested": (
        spaces.Dict(z=BOX, a=spaces.Tuple([spaces.MultiBinary(1), spaces.Dict(cue=spaces.Discrete(2))])),
        [{"z": np.float32([0, 0]), "a": (np.int8([1]), {"cue": cue})} for cue in (0, 1)],
    ),
}
IMAGES = {
    "grey": halves((16, 18), 0),
    "channels_first": halves((3, 16, 18), 2),
    "channels_last": halves((16, 18, 3), 1),
}
SMALL_CONV = {"class_path": "lit_rl.nn.ConvEncoder", "init_args": {"channels": [4], "kernels": [4], "strides": [4]}}

LOPSIDED = spaces.Box(np.float32([0, -0.01]), np.float32([100, 0.03]))
# Each space, with the best action in it.
ACTIONS = {
    "offset": (spaces.Discrete(3, start=-5), -4),
    "one_option": (spaces.Discrete(1), 0),
    "int32": (spaces.Discrete(3, dtype=np.int32), 2),
    "lopsided": (LOPSIDED, [70, 0.0]),
    "float64_scalar": (spaces.Box(2, 4, (), np.float64), 2.5),
    "matrix": (spaces.Box(-3, 1, (2, 1)), [[0.0], [-2.0]]),
    "multi_discrete": (spaces.MultiDiscrete([[2, 4]], start=[[1, -2]], dtype=np.int16), [[2, 0]]),
    "multi_binary": (spaces.MultiBinary([3, 1]), [[1], [0], [1]]),
    "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=1)]), (1, 2)),
    "boxes": (spaces.Dict(a=UNIT, b=spaces.Box(0, 8, ())), {"a": [-0.5], "b": 6}),
    "hybrid": (spaces.Tuple([spaces.Discrete(3, start=1), LOPSIDED]), (2, [70, 0.0])),
    "hybrid_dict": (
        spaces.Dict(how=spaces.Dict(far=spaces.Box(0, 8, ()), high=UNIT), what=spaces.Discrete(2)),
        {"how": {"far": 6, "high": [-0.5]}, "what": 1},
    ),
    "hybrid_backwards": (spaces.Tuple([spaces.Tuple([UNIT]), spaces.Discrete(2)]), (([0.5],), 1)),
}


def picks(policy, pair):
    sides = []
    for obs in pair:
        policy.reset()
        action = policy(obs)
        assert policy.action_space.contains(action)
        sides.append(int(np.sum(option(action)) > 0))
    return sides


def misses(space, action, best):
    """How far each element of an action is from the best: in widths of a Box, or 1 for a wrong choice."""
    parts = [(leaf, np.asarray(part_at(action, path)) - part_at(best, path)) for path, leaf in walk(space)]
    return np.concatenate(
        [np.ravel(gap / (leaf.high - leaf.low) if isinstance(leaf, spaces.Box) else gap != 0) for leaf, gap in parts]
    )


class Aim(Constant):
    def __init__(self, action_space, best):
        super().__init__(action_space)
        self.best = best

    def reward(self, action):
        gaps = np.abs(misses(self.action_space, action, self.best).astype(float))
        return -float(np.where(gaps == 1, 0.2, gaps**2).sum())


EXTRAS = {"num_envs": 3, "frame_stack": 2, "normalize_observations": True, "observe_action": True}


@pytest.mark.parametrize(("algorithm", "extras"), in_turn(ALGORITHMS, [True, False]))
def test_every_network_reads_every_kind_of_observation(algorithm, extras):
    space = spaces.Dict({kind: space for kind, (space, _) in OBSERVATIONS.items()})
    pair = [{kind: pair[side] for kind, (_, pair) in OBSERVATIONS.items()} for side in (0, 1)]
    env = lambda: Match(space, pair, actions_of(algorithm))  # noqa: E731
    model = fit(small(algorithm, env, total_steps=24, **EXTRAS if extras else {}))
    assert model.updates > 0
    policy = load_policy(saved(model))
    assert policy.observation_space == space
    assert policy.action_space.contains(policy(pair[0]))


@pytest.mark.parametrize(
    ("algorithm", "kind", "extras"),
    [(each, *case) for each, case in in_turn(ALGORITHMS, list(product(OBSERVATIONS, [False, True])))],
)
def test_learns_from_every_kind_of_observation(algorithm, kind, extras):
    space, pair = OBSERVATIONS[kind]
    settings = {"learning_rate": 0.005, "total_steps": 600} | (EXTRAS if extras else {})
    policy = load_policy(saved(fit(small(algorithm, lambda: Match(space, pair, actions_of(algorithm)), **settings))))
    assert picks(policy, pair) == [0, 1]
    assert policy.observation_space == space


@pytest.mark.parametrize(("algorithm", "kind"), in_turn([*FAMILIES, SAC, PDQN], list(IMAGES)))
def test_learns_from_images_through_convolutions(algorithm, kind):
    space, pair = IMAGES[kind]
    if kind == "channels_last":  # beside another leaf, and stacked
        space, pair = spaces.Dict(image=space, speed=UNIT), [{"image": image, "speed": [0.0]} for image in pair]
    settings = {"encoder": SMALL_CONV, "frame_stack": 2 if kind == "channels_last" else 1, "total_steps": 600}
    settings |= {"num_envs": 2, "gradient_steps": 1, "batch_size": 16} if algorithm in REPLAY else {}
    settings |= {"critic_learning_rate": 0.01} if algorithm in REPLAY and algorithm is not DQN else {}
    model = fit(small(algorithm, lambda: Match(space, pair, actions_of(algorithm)), **settings))
    assert picks(load_policy(saved(model)), pair) == [0, 1]


@pytest.mark.parametrize(("encoder", "convolves"), [(None, True), ("flat", False)])
def test_images_get_convolutions_by_default(encoder, convolves):
    model = DQN(lambda: Match(*IMAGES["grey"]), encoder=encoder)
    assert any(isinstance(part, torch.nn.Conv2d) for part in model.modules()) == convolves


TAKEN = [(algorithm, kind) for algorithm in ALGORITHMS for kind in ACTIONS if takes(algorithm, ACTIONS[kind][0])]


def shared_out():
    """The algorithms that take the same kinds of action, and so have the same outputs, divide those kinds up."""
    groups = {}
    for algorithm in ALGORITHMS:
        groups.setdefault(tuple(kind for each, kind in TAKEN if each is algorithm), []).append(algorithm)
    return [pair for kinds, algorithms in groups.items() for pair in in_turn(algorithms, kinds)]


@pytest.mark.parametrize(("algorithm", "kind"), [pair for pair in TAKEN if pair not in shared_out()])
def test_acts_and_updates_in_every_kind_of_space(algorithm, kind):
    space, best = ACTIONS[kind]
    model = fit(small(algorithm, lambda: Aim(space, best), total_steps=24, num_envs=3, eval_interval=24))
    assert model.updates > 0
    assert space.contains(load_policy(saved(model))([0.0]))  # Aim has checked each action of the training.


@pytest.mark.parametrize(("algorithm", "kind"), shared_out())
def test_finds_the_best_action_in_every_kind_of_space(algorithm, kind):
    space, best = ACTIONS[kind]
    continuous = any(isinstance(leaf, spaces.Box) for _, leaf in walk(space))
    settings = {"total_steps": 3_000 if continuous else 900, "num_envs": 3, "learning_rate": 0.005}
    settings |= {"optimizer": "torch.optim.Adam"}  # RMSprop's first steps may throw a mean far past its bounds.
    settings |= {"ent_coef": 0.0} if algorithm is A3C else {}  # Its bonus would outweigh these small rewards.
    settings |= (
        {"gradient_steps": 1, "critic_learning_rate": 0.01} if algorithm in REPLAY and algorithm is not DQN else {}
    )
    model = fit(small(algorithm, lambda: Aim(space, best), hidden_sizes=[32, 32], lr_schedule="linear", **settings))
    action = load_policy(saved(model))([0.0])
    assert space.contains(action)
    assert (np.abs(misses(space, action, best)) < 0.12).all()


class Handed(gym.Wrapper):
    """Hands the same data over in another way."""

    def __init__(self, env, convert, convert_number):
        super().__init__(env)
        self.convert, self.number = convert, convert_number

    def reset(self, **kwargs):
        obs, _ = self.env.reset(**kwargs)
        return self.convert(obs), {"anything": None}

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        for path, leaf in walk(self.action_space):  # The action is the environment's to spoil.
            if isinstance(leaf, spaces.Box):
                part_at(action, path)[...] = 0.25
        return self.convert(obs), *map(self.number, (reward, terminated, truncated)), {"anything": [reward]}


HABITS = [
    (np.copy, lambda number: number),
    (lambda obs: obs, lambda number: np.array(number)[()]),  # one reused array, and numpy scalars
    (lambda obs: obs.tolist(), int),
    (lambda obs: obs.astype(np.float64)[::-1].copy()[None, ::-1], lambda number: np.array([number])),
    (torch.tensor, torch.tensor),
]


@pytest.mark.parametrize("algorithm", FAMILIES)
def test_how_data_is_handed_over_makes_no_difference(algorithm):
    states = []
    for habit in HABITS:
        L.seed_everything(0)
        settings = {"total_steps": 24, "eval_interval": 24, "normalize_observations": True}
        env = lambda habit=habit: Handed(Counter(action_space=actions_of(algorithm)), *habit)  # noqa: E731
        states.append(fit(small(algorithm, env, **settings)).state_dict())
        torch.testing.assert_close(states[-1], states[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "length", "terminate"),
    [*((each, 1, False) for each in ALGORITHMS), *((each, 2_000, True) for each in (DQN, PPO, REINFORCE))],
)
def test_episodes_of_one_step_and_of_very_many(algorithm, length, terminate):
    """Single steps that terminate are in test_pitfalls.py."""
    whole = algorithm is REINFORCE and length > 1
    settings = {"gamma": 0.5, "learning_rate": 0.03, "lr_schedule": "linear"}
    settings |= {"total_steps": 24 * length, "num_envs": 8, "episodes_per_update": 1, "compile": False} if whole else {}
    settings |= {"tau": 0.2} if algorithm in REPLAY else {}
    model = fit(small(algorithm, lambda: Constant(actions_of(algorithm), length, terminate), **settings))
    assert learned_value(model, [0.0]) == pytest.approx(2, abs=0.35 if whole else 0.15)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(DQN, {"n_steps": 4}), *((each, {"n_steps": 2, "prioritized_replay": True}) for each in REPLAY)],
)
def test_n_step_returns_and_priorities_keep_the_true_value(algorithm, settings):
    settings = settings | {"gamma": 0.5, "learning_rate": 0.01, "tau": 0.2, "num_envs": 2, "lr_schedule": "linear"}
    model = fit(small(algorithm, lambda: Constant(actions_of(algorithm), length=3, terminate=False), **settings))
    assert learned_value(model, [0.0]) == pytest.approx(2, abs=0.1)


def test_the_weights_of_prioritized_replay_undo_its_bias():
    class Lottery(Constant):
        def reward(self, action):
            return 10.0 * (self.np_random.random() < 0.1)

    settings = {"prioritized_replay": True, "priority_alpha": 1.0, "priority_beta": 1.0, "lr_schedule": "linear"}
    model = fit(small(DQN, lambda: Lottery(spaces.Discrete(1)), total_steps=2_000, learning_rate=0.01, **settings))
    buffer = model.dataset.buffer
    assert learned_value(model, [0.0]) == pytest.approx(buffer.reward[:2_000].mean(), abs=0.15)  # 2.5 if unweighted
    assert model.dataset.sampler.sample(1_000, model.rng).reward.mean() > 4


@pytest.mark.parametrize("algorithm", [*FAMILIES, PDQN])
def test_learns_in_subprocesses_exactly_as_in_process(algorithm):
    space, pair = OBSERVATIONS["nested"]
    states = []
    for subprocesses in (False, True):
        L.seed_everything(1)
        settings = {"num_envs": 2, "subprocesses": subprocesses, "total_steps": 32, "eval_interval": 16}
        states.append(fit(small(algorithm, lambda: Match(space, pair, actions_of(algorithm)), **settings)).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert not torch.multiprocessing.active_children()


@pytest.mark.parametrize("subprocesses", [False, True])
@pytest.mark.parametrize("source", ["own", "numpy", "space"])
def test_environments_never_share_a_random_stream_and_follow_the_seed(source, subprocesses):
    class Noise(Constant):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Box(0, 1, (1,))

        def observe(self):
            draw = {"own": self.np_random.random, "numpy": np.random.rand, "space": self.observation_space.sample}
            return np.ravel(draw[source]())

    seen = []
    for _ in range(2):
        L.seed_everything(0)
        model = fit(small(DQN, Noise, num_envs=3, subprocesses=subprocesses, total_steps=12, eval_episodes=1))
        seen.append(model.dataset.buffer.frames[0][:12].ravel().tolist())
    assert seen[0] == seen[1]
    assert len(set(seen[0])) == 12


@each_algorithm
def test_reward_normalisation_removes_the_scale_but_not_from_reports(algorithm):
    models = []
    for scale in (1, 1024):
        L.seed_everything(0)
        wrapper = lambda env, scale=scale: gym.wrappers.TransformReward(env, lambda reward: scale * reward)  # noqa: E731
        env = lambda: Counter(action_space=actions_of(algorithm))  # noqa: E731
        settings = {"normalize_rewards": True, "normalize_observations": True, "total_steps": 40}
        models.append(fit(small(algorithm, env, wrappers=[wrapper], **settings)))
    torch.testing.assert_close(*(dict(model.named_parameters()) for model in models), rtol=0, atol=1e-4)
    assert models[1].reporter.episodes.return_mean == pytest.approx(1024 * models[0].reporter.episodes.return_mean)


def test_each_reward_is_clipped_before_an_n_step_sum_and_reports_stay_raw():
    model = fit(small(DQN, Counter, clip_rewards=0.5, n_steps=2, gamma=1.0, total_steps=100))
    assert set(model.dataset.sampler.sample(200, model.rng).reward.tolist()) == {0.5, 1.0}
    assert model.reporter.episodes.return_mean > 4


@pytest.mark.parametrize(
    ("algorithm", "space", "advice"),
    [
        (DQN, BOX, "Use SAC, TD3, DDPG"),
        (DQN, HYBRID, "Use PDQN"),
        (DQN, spaces.MultiBinary(2), "Use PPO"),
        (DDPG, spaces.Discrete(2), "Use DQN"),
        (DDPG, spaces.Box(0, 5, (1,), np.int64), "wrapper"),
        (PDQN, spaces.Tuple([spaces.Discrete(2), spaces.Box(0, np.inf, (1,))]), "Use PPO"),
        (REINFORCE, spaces.Text(3), "wrapper"),
    ],
)
def test_a_wrong_action_space_is_refused_with_advice(algorithm, space, advice):
    with pytest.raises(ConfigError, match=f"{algorithm.__name__} needs .*{advice}"):
        algorithm(lambda: Constant(space))


@pytest.mark.parametrize(
    ("space", "given", "message"),
    [
        (spaces.Dict(image=BOX, mission=spaces.Text(5)), None, r"observation\['mission'\] is a Text space"),
        (BOX, np.zeros(3), r"must fit Box.* of shape \(3,\)"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"of shape \(3, 2\)"),
        (BOX, None, "but is None"),
        (spaces.Box(0, 255, (2,), np.uint8), np.array([0.5, 1.0]), "dtype float64"),
        (spaces.Discrete(3), 3, r"must fit Discrete\(3\), but is 3"),
        (spaces.MultiDiscrete([2, 2]), [0, -1], "must fit MultiDiscrete"),
        (spaces.Dict(a=BOX), {"b": [0, 0]}, r"observation\['a'\] .* is missing"),
    ],
)
def test_an_observation_that_does_not_fit_its_space_is_refused_at_once(space, given, message):
    with pytest.raises(ConfigError, match=message):
        DQN(lambda: Match(space, [given, given]))


class NoSeed(Constant):
    def reset(self):
        return super().reset()[0]


class NoInfo(Constant):
    def reset(self, **kwargs):
        return super().reset()[0]


class FourValues(Constant):
    def step(self, action):
        return self.observe(), 0.0, False, {}


OldClass = type("OldClass", (type("Env", (), {"__module__": "gym.core"}),), {})
for old in (NoSeed, NoInfo, FourValues):
    gym.register(f"{old.__name__}-v0", old, max_episode_steps=5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "env", [NoSeed, NoInfo, FourValues, "NoSeed-v0", "NoInfo-v0", "FourValues-v0", OldClass, f"{__name__}:OldClass"]
)
def test_an_old_gym_environment_is_told_what_to_change(env):
    with pytest.raises(ConfigError, match=r"old gym interface.*terminated, truncated, info"):
        fit(small(DQN, env))


class Masked(Constant):
    """Gives `masks` in turn, and keeps the last."""

    def __init__(self, action_space, *masks):
        super().__init__(action_space, length=9)
        self.masks, self.played = masks, set()

    def info(self):
        return {"action_mask": self.masks[min(self.t, len(self.masks) - 1)]}


@pytest.mark.parametrize("algorithm", [A2C, PPO, REINFORCE])
@pytest.mark.parametrize(
    ("space", "mask", "legal"),
    [
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), {(1, 0), (1, 2)}),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)), {"b": [1, 0], "a": [False, True]}, {(1, 0)}),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)]), ([0, 1], None), {(1, 0), (1, 1)}),
        (spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=UNIT)]), ([0, 1], {"a": None}), {(1,)}),
        (spaces.Tuple([spaces.Discrete(3), spaces.Tuple([UNIT, UNIT])]), ([0, 0, 1], (None, None)), {(2,)}),
    ],
)
def test_masks_for_actions_of_several_parts(algorithm, space, mask, legal):
    model = small(algorithm, lambda: Masked(space, mask), total_steps=90)
    chosen = torch.cat([batch.action[batch.weight > 0] for batch in model.train_dataloader()])
    assert set(map(tuple, chosen[:, : len(model.actions.choices)].tolist())) == legal


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([[1, 1, 1]], "needs 2 values"),
        ([[0, -np.inf]], "1 for each legal option"),
        ([[1, 1], [0, 0]], "allows no action at its step 1"),
        ([None, [1, 0]], "in the info of every reset"),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused(masks, message):
    with pytest.raises(ConfigError, match=message):
        fit(small(DQN, lambda: Masked(spaces.Discrete(2), *masks)))
