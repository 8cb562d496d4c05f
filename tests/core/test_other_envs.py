"""Environments that others wrote. Each trains and resumes, or is refused before training with the fix."""

import lightning as L
import pytest
import torch
from helpers import fit, saved, small
from resuming import NEW_EPISODES, StopAt

from lit_rl import A2C, DDPG, DQN, REINFORCE, DiscreteDDPG, load_policy
from lit_rl.utils.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore")

ATARI = {"obs_type": "ram"}
WITHOUT_TEXT = {
    "class_path": "gymnasium.wrappers.FilterObservation",
    "init_args": {"filter_keys": ["image", "direction"]},
}
FEW_CARS = {"config": {"vehicles_count": 3}}

CASES = [
    (DQN, "Acrobot-v1", {}),
    (DiscreteDDPG, "MountainCar-v0", {}),
    (DDPG, "MountainCarContinuous-v0", {}),
    (REINFORCE, "Blackjack-v1", {}),
    (REINFORCE, "FrozenLake-v1", {}),
    (A2C, "CliffWalking-v1", {}),
    (DQN, "Taxi-v4", {}),
    (DQN, "LunarLander-v3", {}),
    (DDPG, "BipedalWalker-v3", {}),
    (A2C, "CarRacing-v3", {}),
    (DDPG, "Hopper-v5", {}),
    (A2C, "Ant-v5", {}),
    (REINFORCE, "InvertedPendulum-v5", {}),
    (DQN, "ale_py:ALE/Breakout-v5", {"env_kwargs": ATARI}),
    (A2C, "minigrid:MiniGrid-DoorKey-5x5-v0", {"wrappers": [WITHOUT_TEXT], "recurrent": True}),
    (DQN, "highway_env:highway-fast-v0", {"env_kwargs": FEW_CARS}),
    (DDPG, "highway_env:parking-v0", {}),
]


@pytest.mark.parametrize(("algorithm", "env", "settings"), CASES, ids=[case[1] for case in CASES])
def test_trains_and_resumes_exactly(algorithm, env, settings, caplog):
    if env not in ("BipedalWalker-v3", "CarRacing-v3"):  # Their Box2D worlds are not the same in later episodes.
        settings = settings | {"env_kwargs": settings.get("env_kwargs", {}) | {"max_episode_steps": 17}}

    def run(**kwargs):
        L.seed_everything(0)
        return fit(small(algorithm, env, total_steps=60, eval_interval=30, **settings), **kwargs)

    whole, resumed = run(), run(ckpt_path=saved(run(callbacks=[StopAt(37)])))
    assert NEW_EPISODES not in caplog.text
    assert whole.updates > 0
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    policy, one = load_policy(saved(resumed)), whole.make_env()
    obs, info = one.reset(seed=0)
    assert one.action_space.contains(policy(obs, info.get("action_mask")))


def test_the_text_in_minigrid_is_refused_with_the_fix():
    with pytest.raises(ConfigError, match=r"\['mission'\] is a MissionSpace.*FilterObservation"):
        DQN("minigrid:MiniGrid-Empty-5x5-v0")
