# docs/results.md has the scores.
model:
  class_path: lit_rl.A3C
  init_args:
    env: lit_rl/Catch-v0
    total_steps: 240_000
    num_envs: 16
    frame_stack: 4
    encoder: {class_path: lit_rl.nn.ConvEncoder, init_args: {channels: [16, 32], kernels: [8, 3], strides: [8, 2]}}
    hidden_sizes: [128]
    activation: relu
    shared_trunk: true
    n_steps: 9
    gae_lambda: 0.9
    ent_coef: 0.02
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1e-5}}
    learning_rate: 2e-3
    max_grad_norm: 0.5
    eval_episodes: 200
    eval_num_envs: 50
    # The rest is the algorithm's classic form.
    normalize_rewards: false
trainer:
  strategy: hogwild
  devices: 2
