# docs/results.md has the scores.
model:
  class_path: lit_rl.A3C
  init_args:
    env: CartPole-v1
    wrappers:
      - class_path: lit_rl.envs.wrappers.KeepElements  # the cart's position and the pole's angle
        init_args: {indices: [0, 2]}
    total_steps: 400_000
    num_envs: 8
    normalize_observations: true
    normalize_rewards: true
    hidden_sizes: [32]
    recurrent: true
    lstm_size: 32
    n_steps: 16
    gae_lambda: 0.9
    max_grad_norm: 0.5
    ent_coef: 0.003
    learning_rate: 3e-3
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1e-5}}
    eval_episodes: 20
    eval_num_envs: 20
trainer:
  strategy: hogwild
  devices: 2
