# docs/results.md has the scores.
model:
  class_path: lit_rl.DQN
  init_args:
    env: lit_rl/Catch-v0
    total_steps: 40_000
    num_envs: 8
    frame_stack: 4
    encoder: {class_path: lit_rl.nn.ConvEncoder, init_args: {channels: [16, 32], kernels: [8, 3], strides: [8, 2]}}
    hidden_sizes: [128]
    gamma: 0.95
    n_steps: 3
    batch_size: 32
    gradient_steps: 2
    train_freq: 1
    eval_episodes: 200
    eval_num_envs: 50
