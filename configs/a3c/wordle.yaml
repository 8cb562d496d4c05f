model:
  class_path: lit_rl.A3C
  init_args:
    env: lit_rl/Wordle-v0
    env_kwargs: {loss_penalty: 5}
    total_steps: 50_000_000
    num_envs: 128
    gamma: 0.8
    encoder: lit_rl.nn.WordleEncoder
    hidden_sizes: []
    normalize_advantage: true
    shared_trunk: true
    n_steps: 4
    gae_lambda: 0.5
    ent_coef: 0.03
    ent_coef_final: 0.002
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1e-6}}
    learning_rate: 1e-3
    lr_schedule: linear
    max_grad_norm: 1.0
    eval_interval: 1_000_000
    eval_episodes: 2_315
trainer:
  strategy: hogwild
  devices: 2
