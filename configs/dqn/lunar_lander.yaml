# Needs the `envs` extra. docs/defaults.md has the scores.
model:
  class_path: lit_rl.DQN
  init_args:
    env: LunarLander-v3
    total_steps: 150_000
