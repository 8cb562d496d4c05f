"""`lit-rl export`."""

import argparse
import logging
from pathlib import Path

from lit_rl.core.saving import checkpoint
from lit_rl.deploy.export import TracedPolicy
from lit_rl.deploy.policy import load_policy
from lit_rl.utils.errors import ConfigError

SUFFIXES = (".pt2", ".onnx")


def export(args: list[str]) -> None:
    """Write a trained policy as ONNX and as a torch.export archive, which run without lit_rl."""
    parser = argparse.ArgumentParser(prog="lit-rl export", description=export.__doc__)
    parser.add_argument("run", help="a run folder, for its best checkpoint, or a checkpoint file")
    parser.add_argument("-o", "--output", help="one .onnx or .pt2 file (default: both, as policy.* in the run folder)")
    options = parser.parse_args(args)
    source, run = checkpoint.find_policy(options.run), Path(options.run).expanduser()
    stem = run / "policy.ckpt" if run.is_dir() else source
    paths = [Path(options.output).expanduser()] if options.output else [stem.with_suffix(end) for end in SUFFIXES]
    if paths[0].suffix not in SUFFIXES:
        raise ConfigError(f"--output must end in .onnx or .pt2, but is {paths[0]}.")

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the torchvision operators that it lacks.
    policy = TracedPolicy(load_policy(source).module)
    for path in paths:
        policy.write(path)
        print(f"Wrote {path}")
    for name, example in policy.examples.items():
        shape = ", ".join(["batch", *map(str, example.shape[1:])])
        print(f"  in:  {name}, [{shape}] of {str(example.dtype).removeprefix('torch.')}")
    print(f"  out: {', '.join(policy.output_names)}")
