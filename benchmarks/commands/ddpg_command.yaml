# A tuned classic form, which the peers can run too. speed.py times the whole command.
model:
  class_path: lit_rl.DDPG
  init_args:
    env: Pendulum-v1
    total_steps: 15_000
    gamma: 0.98
    hidden_sizes: [64, 64]
    learning_rate: 2e-3
    lr_schedule: linear
    batch_size: 64
    tau: 0.01
    noise_scale: 0.2
    noise_final_scale: 0.1
    eval_episodes: 20
    eval_num_envs: 20
    normalize_observations: false
    normalize_rewards: false
    exploration_persistence: 1
    inverting_gradients: false
    learning_starts: 1_000
