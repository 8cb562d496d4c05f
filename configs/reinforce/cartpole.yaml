# docs/defaults.md has the scores.
model:
  class_path: lit_rl.REINFORCE
  init_args:
    env: CartPole-v1
    total_steps: 300_000
