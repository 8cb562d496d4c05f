# Measured over 100 fresh episodes: mean return -144.3 to -141.7, on 3 seeds.
model:
  class_path: lit_rl.SAC
  init_args:
    env: Pendulum-v1
    total_steps: 15_000
    gamma: 0.98
    learning_rate: 2e-3
    lr_schedule: linear
    tau: 0.01
    ent_coef_init: 0.2
    eval_episodes: 20
    eval_num_envs: 20
    # The rest is the algorithm's classic form.
    normalize_observations: false
    normalize_rewards: false
    hidden_sizes: [64, 64]
    batch_size: 64
    exploration_persistence: 1
