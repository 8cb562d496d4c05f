"""`lit-rl evaluate`."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from lit_rl.cli.arguments import number
from lit_rl.core.module import RLModule
from lit_rl.core.saving import checkpoint
from lit_rl.core.update.learner import useful_threads
from lit_rl.deploy.playback import film
from lit_rl.deploy.policy import Policy, load_module, merged
from lit_rl.graph.processor import limit_threads
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import Stream, seed_for
from lit_rl.utils.yaml_text import load_option


def run_parser(command: Callable[..., None], args: list[str]) -> argparse.ArgumentParser:
    """A parser with the options that choose a run and its environment, which `load_run` reads."""
    parser = argparse.ArgumentParser(prog=f"lit-rl {command.__name__}", description=command.__doc__, allow_abbrev=False)
    parser.add_argument("run", help="a run folder, for its best checkpoint, or a checkpoint file")
    return add_env_options(parser, args)


def add_env_options(parser: argparse.ArgumentParser, args: list[str]) -> argparse.ArgumentParser:
    """The options that `env_changes` reads."""
    parser.add_argument("--env", help="an environment id to play in place of the run's test environment")
    parser.add_argument("--env_kwargs.NAME", metavar="VALUE", help="set an argument of that environment")
    given = dict.fromkeys(word.partition("=")[0] for word in args if word.startswith("--env_kwargs."))
    for option in given.keys() - {"--env_kwargs.NAME"}:
        parser.add_argument(option, dest=option[2:], help=argparse.SUPPRESS)
    parser.add_argument("--eval_max_steps", type=number, help="cut episodes after so many steps (default: the run's)")
    return parser


def load_run(options: argparse.Namespace) -> tuple[Path, RLModule]:
    """The checkpoint file, and its module with the environment to play."""
    changes = env_changes(options)
    return (path := checkpoint.find_policy(options.run)), load_module(path, **changes)


def env_changes(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `load_module`."""
    overrides: dict[str, Any] = {} if options.env is None else {"env": options.env}
    if options.eval_max_steps is not None:
        overrides["eval_max_steps"] = checks.count("--eval_max_steps", options.eval_max_steps)
    env_kwargs: dict[str, Any] = {}
    for option, word in vars(options).items():
        if option.startswith("env_kwargs.") and word is not None:
            value = load_option(word, f"--{option}")
            for name in reversed(option.split(".")[1:]):
                value = {name: value}
            env_kwargs = merged(env_kwargs, value)
    return overrides | {"test_kwargs": env_kwargs}


def evaluate(args: list[str]) -> None:
    """Play a trained policy without exploration, and report its returns."""
    parser = run_parser(evaluate, args)
    parser.add_argument("--episodes", type=number, help="how many to play (default: the run's test_episodes, or 100)")
    parser.add_argument("--seed", type=number, default=0, help="picks the episodes, unseen in training (default: 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--video", metavar="FILE", help="also film episodes, to an .mp4 file")
    parser.add_argument("--video_episodes", type=number, default=1, help="how many (default: 1)")
    options = parser.parse_args(args)
    episodes = checks.optional(checks.count, "--episodes", options.episodes)
    seed = seed_for(checks.count("--seed", options.seed, minimum=0), Stream.TEST_ENVS)
    filmed = checks.count("--video_episodes", options.video_episodes)
    if options.video is not None and not options.video.lower().endswith(".mp4"):
        raise ConfigError(f"--video must end in .mp4, but is {options.video}.")

    with redirect_stdout(sys.stderr):  # Whatever the environment prints must not spoil the JSON.
        path, module = load_run(options)
        with limit_threads(useful_threads(module, module.eval_num_envs)), closing(module.test_envs) as envs:
            if options.video is not None:
                film(Policy(module), Path(options.video).expanduser(), seed, filmed)
            result = envs.play(episodes or module.test_episodes, seed).summary()
    if options.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in result.items()}))
    else:
        total, cut, length = result.pop("episodes"), result.pop("episodes_cut"), result.pop("length_mean")
        score = f"return {result.pop('return_mean'):.2f} ± {result.pop('return_std'):.2f} (mean ± standard deviation)"
        rest = f", {cut} of them cut" * bool(cut) + "".join(f", {name} {value:.4f}" for name, value in result.items())
        print(f"{path}: {score} over {total} episodes, of {length:.1f} steps on average{rest}")
