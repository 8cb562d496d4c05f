# docs/results.md has the scores.
model:
  class_path: lit_rl.DQN
  init_args:
    env: Acrobot-v1
    total_steps: 100_000
    hidden_sizes: [256, 256]
    loss: huber
    learning_rate: 1e-3
    gradient_steps: 3
    target_update_interval: 50
    exploration_fraction: 0.05
    exploration_final_eps: 0.02
    # Single episodes vary by 15 steps and more, so it takes many to tell checkpoints apart.
    eval_interval: 5_000
    eval_episodes: 150
    eval_num_envs: 50
