"""Which options `lit-rl train` has, and its help."""

import inspect
import re
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import docstring_parser
import jsonargparse
from lightning.pytorch import Trainer

import lit_rl
from lit_rl.cli.configs import SECTIONS, bundled_names
from lit_rl.core.module import RLModule
from lit_rl.utils.errors import ConfigError, did_you_mean
from lit_rl.utils.specs import import_class

ALGORITHMS: dict[str, type[RLModule]] = {
    name: value for name, value in vars(lit_rl).items() if isinstance(value, type) and issubclass(value, RLModule)
}

OWN_OPTIONS = {
    "config FILE": "A YAML file, or the name of a bundled config. Repeat it to stack configs: later options win.",
    "model NAME": "The algorithm: {algorithms}, or the class path of your own.",
    "run_dir DIR": "Where the run goes. A new folder under runs/ by default.",
    "resume DIR": "Continue the run in this folder. Other options override its config.",
    "seed_everything N": "The seed. By default a random one, which config.yaml records.",
    "seeds N [N ...]": "Train each seed in a folder of its own, inside --run_dir. Run again, it finishes what is left.",
    "workers N": "How many of those seeds train at a time. One for each core by default.",
    "print_config": "Print the full config, and stop. `--print_config=comments` describes the algorithm's settings.",
    "trainer.* VALUE": "Any argument of Lightning's Trainer, such as accelerator, precision, max_time or callbacks.",
    "trainer.strategy hogwild": "Train one shared model in `--trainer.devices` worker processes.",
    "trainer.strategy ddp": "Train in lockstep on `--trainer.devices` devices of `--trainer.num_nodes` machines.",
    "trainer.callbacks+=EvaluationVideos": "Save a video of each evaluation, in the run folder and in W&B.",
    "trainer.logger NAME": "CSVLogger or TensorBoardLogger, instead of W&B. `false` turns it off.",
    "trainer.logger.project NAME": "The W&B project, and likewise name, group, tags and log_model.",
}

USAGE = """\
Train an agent, and leave a run folder and a W&B run.

examples:
  lit-rl train --config dqn/cartpole
  lit-rl train --config ddpg/pendulum --model.gamma 0.98 --trainer.precision bf16-mixed
  lit-rl train --model DQN --model.env my_module:MyEnv-v0 --model.total_steps 1e5
  lit-rl train --config ppo/cartpole --seeds 1 2 3 --run_dir runs/ppo
  lit-rl train --resume runs/my-run --model.total_steps 2e5
  lit-rl train --model DQN --help
"""


@cache
def model_options(algorithm: type[RLModule]) -> dict[str, tuple[Any, str]]:
    """The default and the description of each setting, those that all algorithms share first."""
    options: dict[str, tuple[Any, str]] = {}
    for cls in reversed([cls for cls in algorithm.__mro__ if issubclass(cls, RLModule)]):
        docs = {param.arg_name: param.description for param in docstring_parser.parse(cls.__doc__ or "").params}
        for name, parameter in inspect.signature(cls).parameters.items():
            if parameter.kind is not parameter.VAR_KEYWORD:
                options[name] = parameter.default, docs.get(name) or options.get(name, (None, ""))[1]
    return options


def find_algorithm(path: str) -> type[RLModule]:
    name = path.removeprefix("lit_rl.")
    if "." not in path and name not in ALGORITHMS:
        hint = did_you_mean(name.upper(), ALGORITHMS) or " Give its full path, such as module.Class."
        raise ConfigError(f"model: no class is called {name}.{hint}")
    return ALGORITHMS.get(name) or import_class("model", path, RLModule)


def check_names(names: Iterable[str], algorithm: type[RLModule] | None) -> None:
    """Refuse an option that does not exist, and suggest the one that was probably meant."""
    options = [option.split()[0] for option in OWN_OPTIONS if "." not in option]
    options += [f"model.{name}" for name in (*model_options(algorithm or RLModule), "dict_kwargs")]
    options += [f"trainer.{name}" for name in inspect.signature(Trainer).parameters]
    for option in (name for name in names if name not in options):
        group, dot, name = option.rpartition(".")
        if group == "model" and (algorithm is None or name in _accepted_arguments(algorithm)):
            continue
        if name in SECTIONS:
            raise ConfigError(f"There is no option {option}. In a config, `{name}:` starts at the left margin.")
        meant = "seed_everything" if name == "seed" else name
        if elsewhere := [known for known in options if known.rpartition(".")[2] == meant]:
            raise ConfigError(f"There is no option {option}. Did you mean {'--' * (name == 'seed')}{elsewhere[0]}?")
        owner = f" for {algorithm.__name__}" if algorithm and group == "model" else ""
        hint = did_you_mean(name, [each.removeprefix(group + dot) for each in options if each.startswith(group + dot)])
        raise ConfigError(f"There is no option {option}{owner}.{hint or ' --help lists them.'}")


@cache
def _accepted_arguments(cls: type) -> list[str]:
    """jsonargparse also finds the arguments that a class takes out of its `**kwargs`."""
    return jsonargparse.ArgumentParser().add_class_arguments(cls, fail_untyped=False)


def help_text(algorithm: type[RLModule] | None) -> str:
    own = {option: text.format(algorithms=", ".join(ALGORITHMS)) for option, text in OWN_OPTIONS.items()}
    model = {
        f"model.{name}{_show_default(default)}": text
        for name, (default, text) in model_options(algorithm or RLModule).items()
    }
    whose = algorithm.__name__ if algorithm else "every algorithm (name one before --help for its own)"
    bundled = _wrap(", ".join(bundled_names()), "  ", "  ")
    sections = [USAGE, "options:", *_table(own), f"\noptions of {whose}, with defaults:", *_table(model)]
    return "\n".join([*sections, "\nbundled configs:", bundled])


def with_comments(config: str, algorithm: type[RLModule] | None) -> str:
    """A config's YAML, with each of the model's settings under its description."""
    head, model, tail = re.split(r"(?m)(^model:.*\n(?: .*\n|\n)*|\Z)", config, maxsplit=1)
    for name, (_, text) in model_options(algorithm or RLModule).items():
        comment = _wrap(" ".join(text.split()), "    # ", "    # ")
        model = model.replace(f"\n    {name}:", f"\n{comment}\n    {name}:", 1)
    return head + model + tail


def _show_default(default: Any) -> str:
    if default in (None, (), inspect.Parameter.empty):
        return ""
    if isinstance(default, tuple):
        return f" [{','.join(map(str, default))}]"
    return f" {str(default).lower() if isinstance(default, bool) else default}"


def _table(rows: dict[str, str]) -> Iterator[str]:
    width = max(map(len, rows)) + 6
    for option, text in rows.items():
        yield _wrap(" ".join(text.split()), f"  --{option}".ljust(width), " " * width)


def _wrap(text: str, first: str, rest: str) -> str:
    columns = max(shutil.get_terminal_size((120, 24)).columns, 80)
    return textwrap.fill(text, columns, initial_indent=first, subsequent_indent=rest)
