# docs/results.md has the scores.
model:
  class_path: lit_rl.DDPG
  init_args:
    env: MountainCarContinuous-v0
    total_steps: 30_000
    learning_rate: 1e-3
    learning_starts: 100
    n_steps: 5
    # Only noise that keeps its direction for about one swing, 30 steps, finds the goal.
    noise: ou
    ou_theta: 0.3
    ou_dt: 0.1
    noise_scale: 0.7
    noise_final_scale: 0.1
    noise_decay_fraction: 0.8
    hidden_sizes: [64, 64]
    batch_size: 64
    eval_episodes: 10
    eval_num_envs: 10
