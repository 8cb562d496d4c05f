# Needs the `envs` extra. docs/results.md has the scores.
model:
  class_path: lit_rl.TD3
  init_args:
    env: Hopper-v5
    total_steps: 800_000
    gamma: 0.993
    normalize_observations: true
    activation: elu # With ReLU, many units die.
    learning_rate: 1e-3
    learning_starts: 10_000
    n_steps: 2
    noise_scale: 0.2
    noise_final_scale: 0.1
    eval_interval: 10_000
    eval_episodes: 10
    eval_num_envs: 10
    # The rest is the algorithm's classic form.
    normalize_rewards: false
    exploration_persistence: 1
    tau: 0.005
    inverting_gradients: false
