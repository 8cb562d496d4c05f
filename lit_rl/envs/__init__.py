"""Making environments, translating their spaces to and from arrays, and the bundled tasks."""

import gymnasium as gym

from lit_rl.envs.tapes import RULES

gym.register(
    "lit_rl/Wordle-v0",
    entry_point="lit_rl.envs.wordle.env:WordleEnv",
    vector_entry_point="lit_rl.envs.wordle.env:WordleVectorEnv",
)
for _task, _rules in RULES.items():
    gym.register(
        f"lit_rl/{_task}-v0",
        entry_point="lit_rl.envs.tapes:TapeEnv",
        vector_entry_point="lit_rl.envs.tapes:TapeVectorEnv",
        kwargs={"task": _task},
        max_episode_steps=200,
        reward_threshold=_rules.reward_threshold,
    )
gym.register("lit_rl/Catch-v0", entry_point="lit_rl.envs.catch:CatchEnv")
gym.register("lit_rl/Moving-v0", entry_point="lit_rl.envs.moving:MovingEnv")
gym.register("lit_rl/Platform-v0", entry_point="lit_rl.envs.platform:PlatformEnv", max_episode_steps=200)
