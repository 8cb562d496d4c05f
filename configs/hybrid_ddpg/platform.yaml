# docs/results.md has the scores.
model:
  class_path: lit_rl.HybridDDPG
  init_args:
    env: lit_rl/Platform-v0
    wrappers:
      - class_path: gymnasium.wrappers.FilterObservation  # drops the count of ticks, which as 200 categories is slow
        init_args: {filter_keys: [0]}
    total_steps: 60_000
    num_envs: 8
    hidden_sizes: [128]
    gamma: 0.95
    buffer_size: 20_000
    gradient_steps: 4
    learning_rate: 5e-4
    critic_learning_rate: 2e-3
    barrier_coef: 0.02
    noise_final_scale: 0.05
    eval_episodes: 100
    eval_num_envs: 50
