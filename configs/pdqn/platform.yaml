# docs/results.md has the scores.
model:
  class_path: lit_rl.PDQN
  init_args:
    env: lit_rl/Platform-v0
    total_steps: 80_000
    num_envs: 8
    hidden_sizes: [128]
    gamma: 0.9
    buffer_size: 20_000
    gradient_steps: 4
    learning_rate: 3e-4
    critic_learning_rate: 2e-3
    exploration_final_eps: 0.02
    noise_scale: 0.2
    noise_final_scale: 0.03
    eval_episodes: 100
    eval_num_envs: 50
