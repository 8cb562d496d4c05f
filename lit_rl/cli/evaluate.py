"""`lit-rl evaluate`."""

import argparse
import json
import math
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from lit_rl.core.saving import checkpoint
from lit_rl.core.update.learner import useful_threads
from lit_rl.deploy.playback import film
from lit_rl.deploy.policy import Policy, load_module
from lit_rl.graph.processor import limit_threads
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.seeds import Stream, seed_for


def number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def add_limit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--eval_max_steps", type=number, help="cut episodes after so many steps (default: the run's)")


def limit_override(options: argparse.Namespace) -> dict[str, Any]:
    limit = options.eval_max_steps
    return {} if limit is None else {"eval_max_steps": checks.count("--eval_max_steps", limit)}


def evaluate(args: list[str]) -> None:
    """Play a trained policy without exploration, and report its returns."""
    parser = argparse.ArgumentParser(prog="lit-rl evaluate", description=evaluate.__doc__)
    parser.add_argument("run", help="a run folder, for its best checkpoint, or a checkpoint file")
    parser.add_argument("--episodes", type=number, default=100, help="how many to play (default: 100)")
    parser.add_argument("--seed", type=number, default=0, help="picks the episodes, apart from training's (default: 0)")
    parser.add_argument("--env", help="an environment id to play in place of the run's own")
    add_limit_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--video", metavar="FILE", help="also film episodes, to an .mp4 file")
    parser.add_argument("--video_episodes", type=number, default=1, help="how many (default: 1)")
    options = parser.parse_args(args)
    episodes = checks.count("--episodes", options.episodes)
    seed = seed_for(checks.count("--seed", options.seed, minimum=0), Stream.TEST_ENVS)
    filmed = checks.count("--video_episodes", options.video_episodes)
    if options.video is not None and not options.video.lower().endswith(".mp4"):
        raise ConfigError(f"--video must end in .mp4, but is {options.video}.")

    path = checkpoint.find_policy(options.run)
    overrides = limit_override(options) | ({} if options.env is None else {"env": options.env})
    with redirect_stdout(sys.stderr):  # Whatever the environment prints must not spoil the JSON.
        module = load_module(path, **overrides)
        with limit_threads(useful_threads(module, module.eval_num_envs)), closing(module.eval_envs) as envs:
            if options.video is not None:
                film(Policy(module), Path(options.video).expanduser(), seed, filmed)
            result = envs.play(episodes, seed).summary()
    if options.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in result.items()}))
    else:
        total, cut, mean, std, length = (
            result.pop(name) for name in ("episodes", "episodes_cut", "return_mean", "return_std", "length_mean")
        )
        rest = f", {cut} of them cut" * bool(cut) + "".join(f", {name} {value:.4f}" for name, value in result.items())
        print(f"{path}: return {mean:.2f} ± {std:.2f} over {total} episodes, of {length:.1f} steps on average{rest}")
