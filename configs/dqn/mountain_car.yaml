# docs/results.md has the scores.
model:
  class_path: lit_rl.DQN
  init_args:
    env: MountainCar-v0
    total_steps: 120_000
