"""Making environments, translating their spaces to and from arrays, and the bundled tasks."""

import gymnasium as gym

gym.register(
    "lit_rl/Wordle-v0",
    entry_point="lit_rl.envs.wordle.env:WordleEnv",
    vector_entry_point="lit_rl.envs.wordle.env:WordleVectorEnv",
)
