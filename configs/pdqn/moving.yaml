# Measured over 100 fresh episodes: stops on the target in 95 to 100, on 3 seeds.
model:
  class_path: lit_rl.PDQN
  init_args:
    env: lit_rl/Moving-v0
    option_parameters: [[0], [1], []]  # Accelerating reads the first, turning the second, and braking none.
    total_steps: 600_000
    num_envs: 16
    hidden_sizes: [128, 128]
    gamma: 0.98
    n_steps: 3
    learning_starts: 5_000
    batch_size: 128
    gradient_steps: 2
    learning_rate: 3e-4
    critic_learning_rate: 1e-3
    lr_schedule: linear
    tau: 0.01
    exploration_fraction: 0.1
    eval_episodes: 100
    eval_num_envs: 50
    # The rest is the algorithm's classic form.
    normalize_observations: false
    normalize_rewards: false
    exploration_persistence: 1
    noise_scale: 0.2
    exploration_final_eps: 0.05
