# docs/results.md has the scores.
model:
  class_path: lit_rl.DDPG
  init_args:
    env: Pendulum-v1
    total_steps: 15_000
    # Smaller networks are enough here, and are quicker.
    hidden_sizes: [64, 64]
    batch_size: 64
