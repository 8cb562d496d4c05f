# Needs the `envs` extra. docs/results.md has the scores.
model:
  class_path: lit_rl.DDPG
  init_args:
    env: HalfCheetah-v5
    total_steps: 1_000_000
    hidden_sizes: [256, 256]
    learning_rate: 1e-3
    batch_size: 256
    learning_starts: 25_000
    policy_delay: 2
    target_update_interval: 1
    noise_scale: 0.1
    noise_final_scale: 0.1
    eval_interval: 25_000
    eval_episodes: 10
    eval_num_envs: 10
    # The rest is the algorithm's classic form.
    normalize_observations: false
    normalize_rewards: false
    exploration_persistence: 1
    tau: 0.005
    inverting_gradients: false
