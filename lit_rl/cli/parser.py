"""Options and configs to a model, by LightningCLI."""

import json
import os
import re
import secrets
from typing import Any, NoReturn

import jsonargparse
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_rl.cli.configs import EXPONENT, Quoted, dump_yaml, find_config, load_with_quotes, load_yaml, read_config
from lit_rl.cli.messages import condense
from lit_rl.cli.options import ALGORITHMS
from lit_rl.cli.wandb_setup import is_wandb
from lit_rl.core.module import RLModule
from lit_rl.errors import ConfigError
from lit_rl.redaction import hide_secrets, map_text

jsonargparse.set_loader("lit_rl", load_with_quotes, exceptions=(yaml.YAMLError,))
jsonargparse.set_dumper("lit_rl", lambda config: dump_yaml(hide_secrets(config)))
jsonargparse.typing.register_type(Quoted, serializer=Quoted)
# Another logger inherits the default one's `save_dir`, and jsonargparse would warn that its version 5 ends that.
os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")

TRAINER_DEFAULTS = {
    "accelerator": "cpu",  # Small networks are faster there than on a GPU.
    "devices": 1,
    "enable_model_summary": False,
    "logger": {"class_path": "lightning.pytorch.loggers.WandbLogger"},
}


def as_list(value: Any) -> list[Any]:
    """A Trainer's setting that may be one thing, a list of them, or a switch."""
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]


def _respell(option: str, word: str) -> str:
    """An option's value as people and W&B sweeps write it, in the spelling that jsonargparse reads."""
    option = option.replace(".init_args.", ".", 1)
    if option in ("--model.optimizer", "--model.encoder") and re.fullmatch(r"\w+(\.\w+)+", word):
        return f"{{class_path: {word}}}"  # so that later options can add arguments to it
    if option == "--trainer.logger.tags" and not word.startswith("["):
        return json.dumps(word.split(","))
    if word == "None" and option.startswith(("--model.", "--trainer.")):  # as a sweep writes null
        return "null"
    if re.fullmatch(r"\d+\.0", word) and re.fullmatch(r"--model\.\w+", option):
        return word.removesuffix(".0")  # and as it writes a count that it drew from a continuous range
    if EXPONENT.fullmatch(word) and isinstance(count := load_yaml(word), int) and ".logger." not in option:
        return str(count)
    return word


class Options:
    """A command line in the form that jsonargparse needs, and the bundled algorithm that it names, if any."""

    def __init__(self, args: list[str]) -> None:
        self.args: list[str] = []
        self.algorithm: str | None = None
        words = [word for arg in args for word in (arg.split("=", 1) if re.match(r"--[\w.+]+=", arg) else [arg])]
        for option, word in zip(["", *words], words, strict=False):
            if option in ("-c", "--config"):
                word = str(path := find_config(word))
                model = read_config(path).get("model") if path.is_file() else None  # A pipe can be read only once.
                self._note(model.get("class_path") if isinstance(model, dict) else model)
            elif option == "--model":
                self._note(word)
            else:
                word = _respell(option, word)
            if option == "--trainer.logger" and word.endswith(("CSVLogger", "TensorBoardLogger")):
                self.args += [word, "--trainer.logger.save_dir=."]  # which they require, and stands for the run folder
            elif option.startswith("--") and word[:1] == "-" and not word[1:2].isalpha() and word[:2] != "--":
                self.args[-1] += f"={word}"  # or argparse takes a negative number such as -1e-3 for an option
            else:
                self.args.append(word)

    def _note(self, class_path: Any) -> None:
        if isinstance(class_path, str):
            name = class_path.removeprefix("lit_rl.")
            self.algorithm = name if name in ALGORITHMS else None


def _build(cls: type, *args: Any, **kwargs: Any) -> Any:
    """With plain text for `Quoted`, which a checkpoint could not hold."""
    return cls(*args, **map_text(lambda _, text: str(text), kwargs))


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise jsonargparse.ArgumentError(None, message) from ex


class TrainCLI(LightningCLI):
    """Parses the options, seeds, and builds the model. The Trainer waits until the run folder is known."""

    def __init__(self, options: Options) -> None:
        self.options = options
        super().__init__(
            RLModule,
            subclass_mode_model=True,
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=_Parser,
            parser_kwargs={"prog": "lit-rl train", "parser_mode": "lit_rl", "allow_abbrev": False},
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_instantiator(_build, object)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        parser.add_lightning_class_args(RLModule, "model", subclass_mode=True)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(self.options.args)
        except jsonargparse.ArgumentError as error:
            raise ConfigError(condense(str(error), self.options.algorithm)) from error
        if isinstance(self.config.seed_everything, bool):  # For `true`, Lightning would pick 0 every time.
            self.config.seed_everything = secrets.randbelow(2**32)
        if not 0 <= self.config.seed_everything < 2**32:
            raise ConfigError(f"seed_everything must be from 0 to {2**32 - 1}, but is {self.config.seed_everything}.")

    def resolved(self) -> dict[str, Any]:
        """The full config, as plain values."""
        config = load_yaml(self.parser.dump(self.config, skip_unset=False))
        for spec in filter(is_wandb, as_list(config["trainer"]["logger"])):
            # Without the arguments that are not set, so that the file still reads once W&B has dropped one.
            spec["init_args"] = {name: value for name, value in spec["init_args"].items() if value is not None}
        if saved := self.model.saved_env_kwargs:
            settings = config["model"]["init_args"]
            settings["env_kwargs"] = (settings["env_kwargs"] or {}) | saved
        return config

    def instantiate_classes(self) -> None:
        self.model = self.instantiate("model", self.config.model)

    def instantiate(self, key: str, settings: jsonargparse.Namespace) -> Any:
        """The model, or the Trainer's arguments, from their part of a config."""
        try:
            return self.parser.instantiate(jsonargparse.Namespace(**{key: settings}), instantiate_groups=False)[key]
        except ValueError as error:
            # jsonargparse wraps whatever a constructor raises in a list of the types that it tried.
            if key == "model" and error.__cause__ is not None and not isinstance(error, ConfigError):
                raise error.__cause__ from None
            raise ConfigError(f"{key}{condense(str(error), None)}") from error
