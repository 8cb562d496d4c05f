# The defaults solve this task. docs/defaults.md has the scores.
model:
  class_path: lit_rl.DiscreteDDPG
  init_args:
    env: CartPole-v1
    critic: expected  # or probabilities
    total_steps: 50_000
