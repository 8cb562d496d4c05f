# Measured over 100 fresh episodes: mean return -144.3 to -141.0, on 3 seeds.
model:
  class_path: lit_rl.TD3
  init_args:
    env: Pendulum-v1
    total_steps: 20_000
    gamma: 0.98
    learning_rate: 2e-3
    lr_schedule: linear
    tau: 0.02
    eval_episodes: 20
    eval_num_envs: 20
    # The rest is the algorithm's classic form.
    normalize_observations: false
    normalize_rewards: false
    hidden_sizes: [64, 64]
    batch_size: 64
    exploration_persistence: 1
    inverting_gradients: false
    noise_scale: 0.2
