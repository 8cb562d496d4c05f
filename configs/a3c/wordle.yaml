# docs/results.md has the scores.
model:
  class_path: lit_rl.A3C
  init_args:
    env: lit_rl/Wordle-v0
    env_kwargs: {loss_penalty: 12, shaping: 0.6, retry_lost: 0.2}
    total_steps: 16_000_000
    num_envs: 128
    gamma: 0.65
    encoder: lit_rl.nn.WordleEncoder
    hidden_sizes: []
    shared_trunk: true
    n_steps: 4
    gae_lambda: 0.3
    normalize_advantage: true
    ent_coef: 0.06
    ent_coef_final: 0.01
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1e-6}}
    learning_rate: 1.5e-3
    max_grad_norm: 1.0
    eval_interval: 500_000
    eval_episodes: 2_315
    # The rest is the algorithm's classic form.
    normalize_observations: false
    normalize_rewards: false
trainer:
  strategy: hogwild
  devices: 2
