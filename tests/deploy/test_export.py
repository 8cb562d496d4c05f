"""An exported policy gives the actions that `load_policy` does."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import ALGORITHMS, ROOT, fit, lit_rl, saved, small
from probes import UNIT, Constant

from lit_rl import DQN, PDQN, PPO, REINFORCE, SAC, DiscreteDDPG, load_policy
from lit_rl.deploy.export import PortablePolicy, TracedPolicy
from lit_rl.envs.spaces.nesting import part_at, walk

WIDE = spaces.Box(np.float32([0, -7]), np.float32([100, -3]))
NESTED = spaces.Dict(a=WIDE, b=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 9, (), np.float64)]))
EVERYTHING = {"normalize_observations": True, "frame_stack": 3, "observe_action": True}
MEMORY = {"recurrent": True, "lstm_size": 5}
SMALL_CONV = {"class_path": "lit_rl.nn.ConvEncoder", "init_args": {"channels": [4], "kernels": [4], "strides": [4]}}


class Random(Constant):
    def __init__(self, observation_space, action_space, masked):
        super().__init__(action_space, length=5)
        self.observation_space, self.masked = observation_space, masked

    def observe(self):
        return self.observation_space.sample()

    def info(self):
        return {"action_mask": self.np_random.permutation([1, 1, 0])} if self.masked else {}


def sensitive(model):
    """A briefly trained model, with weights so large that its actions depend on all that it sees."""
    fit(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=(4 / parameter[0].numel()) ** 0.5 if parameter.ndim > 1 else 0.1)
    return saved(model)


def assert_same_actions(run, policy, env):
    """`run` takes and gives lists of arrays. It gets a batch of three, whose middle row is played."""
    examples, actions = PortablePolicy(policy.module).examples(), []
    for seed in range(4):
        (obs, info), over = env.reset(seed=seed), False
        policy.reset()
        state = [np.zeros((3, examples["state"].shape[1]), np.float32)] if "state" in examples else []
        for _ in range(6):
            mask = [np.array(info["action_mask"], bool)] if policy.takes_mask else []
            leaves = [np.asarray(part_at(obs, path), leaf.dtype) for path, leaf in walk(env.observation_space)]
            outputs = run([np.stack([each] * 3) for each in leaves + mask] + state)
            state, action = outputs[len(outputs) - len(state) :], policy(obs, *mask)
            for (path, leaf), output in zip(walk(env.action_space), outputs, strict=False):
                assert (output.dtype, output.shape) == (leaf.dtype, (3, *leaf.shape))
                np.testing.assert_allclose(output[1], part_at(action, path), rtol=1e-4, atol=1e-3)
            actions.append(str(action))
            obs, _, over, _, info = env.step(action)
            if over:
                break
    return set(actions)


def by_torch(module):
    def run(arrays):
        outputs = module(*map(torch.from_numpy, arrays))
        return [each.numpy(force=True) for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run


def by_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_as_one_module(algorithm):
    policy = load_policy(sensitive(small(algorithm, total_steps=24, eval_interval=24, **EVERYTHING)))
    assert assert_same_actions(by_torch(PortablePolicy(policy.module)), policy, policy_env(algorithm))


def policy_env(algorithm):
    return small(algorithm).make_env()


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "settings"),
    [
        (PPO, NESTED, spaces.Dict(how=WIDE, what=spaces.Discrete(3, start=2)), EVERYTHING | MEMORY | {"masked": True}),
        (PDQN, WIDE, spaces.Tuple([spaces.Discrete(3), UNIT]), {"masked": True, "option_parameters": [[0], [0], []]}),
        (SAC, spaces.MultiDiscrete([3, 4]), spaces.Box(2, 4, (), np.float64), {}),
        (DiscreteDDPG, WIDE, spaces.Discrete(5, start=-2), {"normalize_observations": True}),
        (DQN, spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(9), {"frame_stack": 2, "encoder": SMALL_CONV}),
        (REINFORCE, spaces.MultiBinary(9), spaces.MultiBinary([4, 4]), MEMORY),
    ],
)
def test_the_files_give_the_same_actions(algorithm, observations, actions, settings):
    settings = dict(settings)
    masked = settings.pop("masked", False)
    observations.seed(0)
    env = lambda: Random(observations, actions, masked)  # noqa: E731
    path = sensitive(small(algorithm, env, total_steps=24, **settings))
    assert lit_rl("export", path) == 0
    for file in ("model.onnx", "model.pt2"):
        assert str(ROOT).encode() not in Path(file).read_bytes()
    program = torch.export.load("model.pt2")
    weights = program.state_dict
    assert all(value.numel() == 1 for name, value in weights.items() if "_target" in name and name.endswith("weight"))
    for run in (by_onnxruntime("model.onnx"), by_torch(program.module())):
        assert len(assert_same_actions(run, load_policy(path), env())) > 1


def test_a_float64_wordle_policy():
    model = small(
        PPO, "lit_rl/Wordle-v0", env_kwargs={"vocabulary_size": 20}, encoder="lit_rl.nn.WordleEncoder", compile=False
    )
    path = saved(fit(model, precision=64, max_steps=1))
    TracedPolicy(load_policy(path).module).write(Path("policy.onnx"))
    assert assert_same_actions(by_onnxruntime("policy.onnx"), load_policy(path), model.make_env())


def test_an_unknown_format_is_refused(capsys):
    assert lit_rl("export", saved(fit(small(DQN, total_steps=10))), "-o", "policy.tflite") == 2
    assert "must end in .onnx or .pt2" in capsys.readouterr().err
