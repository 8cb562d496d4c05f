"""Turns options and configs into a model, with LightningCLI."""

import secrets
import sys
from typing import Any

import jsonargparse
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI

from lit_rl.cli.arguments import Options, Text
from lit_rl.cli.edits import FREE_FORM, apply_edits, as_list, as_spec, setting_name
from lit_rl.cli.options import ALGORITHMS, check_names, model_options, with_comments
from lit_rl.cli.type_checks import CLASS_SETTINGS, PARSER_KWARGS, Parser, explain
from lit_rl.cli.wandb_setup import WANDB, is_wandb
from lit_rl.core.module import RLModule
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide_secrets, map_text
from lit_rl.utils.specs import class_path, to_plain
from lit_rl.utils.yaml_text import MAX_VALUES, dump_yaml, load_option, load_yaml

TRAINER_DEFAULTS = {
    "trainer.accelerator": "cpu",  # Small networks are faster there than on a GPU.
    "trainer.devices": 1,
    "trainer.enable_model_summary": False,
    "trainer.logger": {"class_path": WANDB},
}
PRINT_FLAGS = ("comments", "skip_default", "skip_null", "skip_unset")


class TrainCLI(LightningCLI):
    """Parses the options, seeds, and builds the model. The Trainer is built later, once the run folder is known."""

    def __init__(self, options: Options) -> None:
        self.options = options
        super().__init__(
            RLModule,
            subclass_mode_model=True,
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_class=Parser,
            parser_kwargs=dict(PARSER_KWARGS),
        )

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        parser.add_instantiator(self._build, object)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults(TRAINER_DEFAULTS)
        parser.add_lightning_class_args(RLModule, "model", subclass_mode=True)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        algorithm, flags = self.options.algorithm, self.options.print_flags
        parser.partial = flags is not None
        typed, self.free_form = _merge(self.options)
        try:
            if self.options.help_args:
                parser.parse_args(self.options.help_args)
            if algorithm is None and (flags is None or typed.pop("model")["init_args"] or self.free_form):
                names = ", ".join(ALGORITHMS)
                raise ConfigError(f"No algorithm was chosen. Give --config, or --model with one of {names}.")
            self.config = parser.parse_object(typed)
        except jsonargparse.ArgumentError as error:
            typed = _merge(self.options)[0]  # jsonargparse changes what it is given.
            explain("trainer", Trainer, typed["trainer"])
            if algorithm is not None:
                explain("model", algorithm, typed["model"]["init_args"])
            raise ConfigError(" ".join(str(error).split())) from error
        if flags is not None:
            flags = [checks.one_of("--print_config", flag, PRINT_FLAGS) for flag in flags]
            skip_null = bool({"skip_null", "skip_unset"} & set(flags))
            text = dump_yaml(self.as_plain(skip_unset=skip_null, skip_default="skip_default" in flags))
            print(with_comments(text, algorithm) if "comments" in flags else text, end="")
            sys.exit(0)
        if isinstance(self.config.seed_everything, bool):  # For `true`, Lightning would pick 0 every time.
            self.config.seed_everything = secrets.randbelow(2**32)

    def resolved(self) -> dict[str, Any]:
        """The full config as plain values, without secrets."""
        config = self.as_plain(skip_unset=False)
        for spec in filter(is_wandb, as_list(config["trainer"]["logger"])):
            # Unset arguments are left out, so that the file still loads after W&B has dropped one.
            spec["init_args"] = {name: value for name, value in spec["init_args"].items() if value is not None}
        config["model"]["init_args"] |= hide_secrets(self.model.derived_settings)
        if saved := self.model.saved_env_kwargs:
            settings = config["model"]["init_args"]
            settings["env_kwargs"] = (settings["env_kwargs"] or {}) | saved
        return config

    def as_plain(self, **dump_options: bool) -> dict[str, Any]:
        config = load_yaml(text := self.parser.dump(self.config, **dump_options), "The config", MAX_VALUES + len(text))
        if isinstance(limit := self.config.trainer.max_time, dict):  # jsonargparse writes text that Timer refuses.
            config["trainer"]["max_time"] = limit
        if self.free_form:
            config["model"].setdefault("init_args", {}).update(self.free_form)
        return dict(hide_secrets(config))

    def instantiate_classes(self) -> None:
        self.model = self.instantiate("model", self.config.model)

    def instantiate(self, key: str, settings: jsonargparse.Namespace) -> Any:
        """The model, or the Trainer's arguments, from their part of a config."""
        self._failure: Exception | None = None
        try:
            return self.parser.instantiate(jsonargparse.Namespace(**{key: settings}), instantiate_groups=False)[key]
        except ValueError as error:  # jsonargparse buries a constructor's error in a list of the types that it tried.
            failure = self._failure or error
        raise failure if key == "model" else ConfigError(f"{key}: {' '.join(str(failure).split())}")

    def _build(self, cls: type, *args: Any, **kwargs: Any) -> Any:
        kwargs = map_text(lambda _, text: str(text) if isinstance(text, Text) else text, kwargs)  # for checkpoints
        try:
            return self._build_model(cls, kwargs) if issubclass(cls, RLModule) else cls(*args, **kwargs)
        except Exception as error:
            self._failure = error
            raise

    def _build_model(self, cls: type[RLModule], kwargs: dict[str, Any]) -> RLModule:
        for name in self.free_form.keys() - kwargs.keys():
            raise ConfigError(f"There is no option model.{name} for {cls.__name__}.")
        for name, (default, _) in model_options(cls).items():  # jsonargparse lets a config set anything to null.
            if isinstance(default, bool) and kwargs.get(name, default) is None:
                raise ConfigError(f"model.{name} must be true or false, but is empty.")
        return cls(**kwargs | cls.expand_own_settings(kwargs) | self.free_form)


def _merge(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config whose types jsonargparse checks, and the model's free-form settings."""
    algorithm = options.algorithm or RLModule
    check_names([setting_name(key) for key, _ in options.edits], options.algorithm)
    defaults = {f"model.{name}": default for name, (default, _) in model_options(algorithm).items()}
    defaults = {name: to_plain(default) for name, default in defaults.items() if FREE_FORM.match(name)}
    model: dict[str, Any] = {}
    typed: dict[str, Any] = {"trainer": {}, "model": {"class_path": class_path(algorithm), "init_args": model}}
    free_form: dict[str, Any] = {}
    for name, value in apply_edits(options.edits, defaults | TRAINER_DEFAULTS).items():
        section, _, key = name.rpartition(".")
        if section != "model" or key == "dict_kwargs":
            typed.get(section, typed)[key] = _class_specs(value) if name in CLASS_SETTINGS else value
        else:
            (free_form if FREE_FORM.match(name) else model)[key] = value
    if not isinstance(seed := load_option(str(typed.get("seed_everything", 0)), "seed"), int) or not 0 <= seed < 2**32:
        raise ConfigError(f"seed_everything must be from 0 to {2**32 - 1}, but is {seed}.")
    return typed, free_form


def _class_specs(value: Any) -> Any:
    """Loggers or callbacks, without an empty `init_args`, and with the `save_dir` that two loggers require."""
    if isinstance(value, list | tuple):
        return [_class_specs(each) for each in value]
    if not isinstance(value, dict) and not str(value).endswith("Logger"):
        return value
    if str((spec := as_spec(value)).get("class_path")).endswith(("CSVLogger", "TensorBoardLogger")):
        spec["init_args"].setdefault("save_dir", ".")  # It stands for the run folder.
    return spec
