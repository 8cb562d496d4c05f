# docs/results.md has the scores.
model:
  class_path: lit_rl.DiscreteDDPG
  init_args:
    env: CartPole-v1
    critic: expected  # or probabilities
    total_steps: 50_000
    num_envs: 2
    gradient_steps: 1
    n_steps: 5
    critic_learning_rate: 3e-3
    tau: 0.03
    hidden_sizes: [64, 64]
    batch_size: 64
    eval_interval: 2_500
    eval_episodes: 20
    eval_num_envs: 20
