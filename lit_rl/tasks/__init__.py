"""The bundled tasks. Importing this package registers their ids."""

import gymnasium as gym

from lit_rl.tasks.tapes import RULES

gym.register(
    "lit_rl/Wordle-v0",
    entry_point="lit_rl.tasks.wordle.games:WordleEnv",
    vector_entry_point="lit_rl.tasks.wordle.games:WordleVectorEnv",
)
for _task, _rules in RULES.items():
    gym.register(
        f"lit_rl/{_task}-v0",
        entry_point="lit_rl.tasks.tapes:TapeEnv",
        vector_entry_point="lit_rl.tasks.tapes:TapeVectorEnv",
        kwargs={"task": _task},
        max_episode_steps=200,
        reward_threshold=_rules.reward_threshold,
    )
gym.register("lit_rl/Catch-v0", entry_point="lit_rl.tasks.catch:CatchEnv")
gym.register("lit_rl/Moving-v0", entry_point="lit_rl.tasks.moving:MovingEnv")
gym.register("lit_rl/Platform-v0", entry_point="lit_rl.tasks.platform:PlatformEnv", max_episode_steps=200)
