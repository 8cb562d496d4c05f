model:
  class_path: lit_rl.TD3
  init_args:
    env: Hopper-v5
    total_steps: 360_000
    gamma: 0.995 # With 0.99, a fall after a few hops costs too little, and learning stalls there.
    normalize_observations: true
    hidden_sizes: [256, 256]
    learning_rate: 5e-4
    lr_schedule: linear
    batch_size: 128
    learning_starts: 10_000
    n_steps: 3
    noise_scale: 0.3
    noise_final_scale: 0.1
    eval_interval: 15_000
    eval_episodes: 20
    eval_num_envs: 20
