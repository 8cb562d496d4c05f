# docs/results.md has the scores.
model:
  class_path: lit_rl.A3C
  init_args:
    env: CartPole-v1
    total_steps: 200_000
    num_envs: 8
    n_steps: 1
    gamma: 0.98
    ent_coef: 0.001
    learning_rate: 2e-3
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1e-5}}
    eval_episodes: 20
    eval_num_envs: 20
trainer:
  strategy: hogwild
  devices: 2
