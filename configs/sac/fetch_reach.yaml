# Needs gymnasium-robotics. Its version 1.4.2 works with MuJoCo 3.8, but not with 4.2.
# docs/algorithms.md has the scores.
model:
  class_path: lit_rl.SAC
  init_args:
    env: gymnasium_robotics:FetchReach-v4
    total_steps: 20_000
    her: true
    gamma: 0.95
    hidden_sizes: [64, 64]
