# docs/results.md has the scores.
model:
  class_path: lit_rl.DDPG
  init_args:
    env: lit_rl/Catch-v0
    env_kwargs: {continuous: true}
    total_steps: 32_000
    num_envs: 8
    frame_stack: 4
    encoder: {class_path: lit_rl.nn.ConvEncoder, init_args: {channels: [16, 32], kernels: [8, 3], strides: [8, 2]}}
    hidden_sizes: [64, 64]
    gamma: 0.95
    learning_starts: 4_000
    batch_size: 32
    gradient_steps: 2
    learning_rate: 3e-4
    critic_learning_rate: 1e-3
    tau: 0.05
    noise: ou
    ou_theta: 0.3
    ou_dt: 1.0
    noise_scale: 0.6
    noise_final_scale: 0.2
    eval_episodes: 200
    eval_num_envs: 50
