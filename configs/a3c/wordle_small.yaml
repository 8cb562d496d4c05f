# docs/results.md has the scores.
model:
  class_path: lit_rl.A3C
  init_args:
    env: lit_rl/Wordle-v0
    env_kwargs: {vocabulary_size: 100}
    total_steps: 500_000
    num_envs: 64
    gamma: 0.8
    encoder: {class_path: lit_rl.nn.WordleEncoder, init_args: {hidden_sizes: [128]}}
    hidden_sizes: []
    normalize_advantage: true
    shared_trunk: true
    n_steps: 4
    gae_lambda: 0.5
    ent_coef: 0.1
    ent_coef_final: 0.02
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1e-6}}
    learning_rate: 2e-3
    max_grad_norm: 1.0
    eval_episodes: 100
    # The rest is the algorithm's classic form.
    normalize_observations: false
    normalize_rewards: false
trainer:
  strategy: hogwild
  devices: 2
