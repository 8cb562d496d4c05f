"""`lit-rl record`."""

from functools import partial

from lit_rl.cli.arguments import number
from lit_rl.cli.evaluate import load_run, run_parser
from lit_rl.deploy.evaluation import evaluator_for
from lit_rl.deploy.policy import Policy
from lit_rl.deploy.recording import write_episodes
from lit_rl.graph.processor import limit_threads
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError


def record(args: list[str]) -> None:
    """Write a trained policy's episodes as a Minari dataset, to learn from."""
    parser = run_parser(record, args)
    parser.add_argument("--episodes", type=number, default=50, help="how many (default: 50)")
    parser.add_argument("--output", required=True, help="a new folder")
    parser.add_argument("--seed", type=number, default=0, help="picks the episodes (default: 0)")
    parser.add_argument("--sample", action="store_true", help="draw actions from the policy, in place of greedy ones")
    options = parser.parse_args(args)

    _, module = load_run(options)
    if not module.can_play:
        raise ConfigError("This run has no environment. Give one with --env.")
    policy, own = Policy(module), module.private_settings
    policy.reset(checks.count("--seed", options.seed, minimum=0))
    act = partial(policy, deterministic=False) if options.sample else policy
    envs = evaluator_for(act, own["env"], 1, own["env_kwargs"], own["wrappers"], module.eval_max_steps)
    with limit_threads(1):
        result = write_episodes(envs, options.episodes, options.output, options.seed)
    count, steps = result["episodes"], round(result["episodes"] * result["length_mean"])
    print(f"Wrote {options.output}: {count:,} episodes, {steps:,} steps, mean return {result['return_mean']:.2f}")
