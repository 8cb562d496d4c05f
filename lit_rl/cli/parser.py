"""Options and configs to a model, by LightningCLI."""

import os
import secrets
from contextlib import suppress
from typing import Any, NoReturn

import jsonargparse
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_rl.cli.arguments import MAX_TYPED_VALUES, map_leaves
from lit_rl.cli.arguments import Options as Options
from lit_rl.cli.free_form import apply_edits
from lit_rl.cli.messages import check_names, condense
from lit_rl.cli.options import model_options, with_comments
from lit_rl.cli.wandb_setup import is_wandb
from lit_rl.core.module import RLModule
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide_secrets
from lit_rl.utils.yaml_text import MAX_VALUES, dump_yaml, load_option, load_yaml


class _Text(str):
    """Text such as '0189'. jsonargparse would read a plain `str` as YAML once more, where any type is allowed."""


def _keep_text(leaf: Any) -> Any:
    with suppress(ConfigError):
        if isinstance(leaf, str) and not isinstance(load_yaml(leaf), str):
            return _Text(leaf)
    return leaf


def _load(text: str) -> Any:
    load = load_option if text.startswith("{") else load_yaml  # `{epoch}` is a file name's template.
    return map_leaves(_keep_text, load(text, "A config", 10 * MAX_TYPED_VALUES))


jsonargparse.set_loader("lit_rl", _load, exceptions=(ConfigError,))
jsonargparse.set_dumper("lit_rl", lambda config: dump_yaml(hide_secrets(config)))
jsonargparse.typing.register_type(_Text, serializer=_Text)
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


def _build(cls: type, *args: Any, **kwargs: Any) -> Any:
    """With plain text for `_Text`, which a checkpoint could not hold."""
    return cls(*args, **map_leaves(lambda leaf: str(leaf) if isinstance(leaf, _Text) else leaf, kwargs))


class _Parser(LightningArgumentParser):
    options: Options | None = None  # The parsers that jsonargparse makes for each class have none.

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise jsonargparse.ArgumentError(None, message) from ex

    def dump(self, *args: Any, **kwargs: Any) -> str:
        text = super().dump(*args, **kwargs)
        if self.options is None:
            return text
        config = load_yaml(text, "The config")
        if isinstance(limit := args[0].trainer.max_time, dict):  # which jsonargparse writes as text that Timer refuses
            config["trainer"]["max_time"] = limit
        if config.get("model") and self.options.edits:
            settings = config["model"].setdefault("init_args", {})
            settings |= hide_secrets(apply_edits(self.options.edits, settings))
        text = dump_yaml(config)
        return with_comments(text, self.options.algorithm) if self.options.comments else text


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

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        parser.options = self.options
        parser.add_instantiator(self._build_model, RLModule)
        parser.add_instantiator(_build, object)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
        parser.add_lightning_class_args(RLModule, "model", subclass_mode=True)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(self.options.args)
        except jsonargparse.ArgumentError as error:
            check_names(self.options.names, self.options.algorithm)
            raise ConfigError(condense(str(error))) from error
        self.free_form = apply_edits(self.options.edits, vars(self.config.model.init_args))
        if isinstance(self.config.seed_everything, bool):  # For `true`, Lightning would pick 0 every time.
            self.config.seed_everything = secrets.randbelow(2**32)
        if not 0 <= self.config.seed_everything < 2**32:
            raise ConfigError(f"seed_everything must be from 0 to {2**32 - 1}, but is {self.config.seed_everything}.")

    def resolved(self) -> dict[str, Any]:
        """The full config, as plain values."""
        text = self.parser.dump(self.config, skip_unset=False)
        config = load_yaml(text, "The config", MAX_VALUES + len(text))
        for spec in filter(is_wandb, as_list(config["trainer"]["logger"])):
            # Without the arguments that are not set, so that the file still reads once W&B has dropped one.
            spec["init_args"] = {name: value for name, value in spec["init_args"].items() if value is not None}
        if saved := self.model.saved_env_kwargs:
            settings = config["model"]["init_args"]
            settings["env_kwargs"] = (settings["env_kwargs"] or {}) | saved
        return config

    def _build_model(self, cls: type[RLModule], **kwargs: Any) -> Any:
        for name in self.free_form.keys() - kwargs.keys():
            raise ConfigError(f"There is no option model.{name} for {cls.__name__}.")
        for name, (default, _) in model_options(cls).items():  # jsonargparse lets a config set anything to null.
            if isinstance(default, bool) and kwargs.get(name, default) is None:
                raise ConfigError(f"model.{name} must be true or false, but is empty.")
        return _build(cls, **kwargs | self.free_form)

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
            raise ConfigError(f"{key}{condense(str(error))}") from error
