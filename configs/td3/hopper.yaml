model:
  class_path: lit_rl.TD3
  init_args:
    env: Hopper-v5
    total_steps: 800_000
    hidden_sizes: [256, 256]
    learning_rate: 7e-4
    lr_schedule: linear
    batch_size: 128
    learning_starts: 10_000
    noise_scale: 0.3
    noise_final_scale: 0.1
    eval_interval: 20_000
    eval_episodes: 20
    eval_num_envs: 20
