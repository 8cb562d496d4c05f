"""A command line and its configs, read once and from left to right."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lit_rl.cli.configs import SECTIONS, find_config, read_config
from lit_rl.cli.free_form import FREE_FORM, Edit
from lit_rl.cli.messages import check_names
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.yaml_text import EXPONENT, MAX_DEPTH, dump_yaml, load_option, load_yaml

MAX_TYPED_VALUES = 500  # in one setting. jsonargparse's time grows with their square.
_COUNTS = re.compile(r"model\.\w+|trainer\.(max_|min_|log_every)\w+|seed_everything")  # where 5.0 may stand for 5


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    return function(value)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _without_empty(spec: Any) -> Any:
    """A logger or callbacks, without an `init_args:` whose lines are commented out."""
    if isinstance(spec, dict):
        return {key: item for key, item in spec.items() if item is not None or key not in ("init_args", "dict_kwargs")}
    return [_without_empty(each) for each in spec] if isinstance(spec, list) else spec


def _respell(name: str, word: str) -> str:
    """An option's value as people and W&B sweeps write it, in the spelling that jsonargparse reads."""
    if name == "trainer.logger.tags" and not word.startswith("["):
        return json.dumps(word.split(","))
    if word == "None":
        return "null"
    if re.fullmatch(rf"{EXPONENT}|\d+\.0" if _COUNTS.fullmatch(name) else EXPONENT, word) and ".logger." not in name:
        return str(count) if isinstance(count := _whole(load_yaml(word)), int) else word
    return word


class Options:
    """Sorts the settings into `args`, whose types jsonargparse checks, and `edits` of the free-form ones."""

    def __init__(self, args: list[str]) -> None:
        self.args: list[str] = []
        self.edits: list[Edit] = []
        self.names: list[str] = []  # of the settings that were given, such as `model.gamma`
        self.algorithm: str | None = None
        self.comments = False
        words = args[::-1]
        while words:
            option, equals, word = words.pop().partition("=")
            if not option.startswith("--") and option != "-c":
                raise ConfigError(f"{option} does not belong to any option.")
            if option == "--print_config":
                flags = re.findall(r"[^,]+", word if equals or not words or words[-1][:1] == "-" else words.pop())
                self.comments = "comments" in flags
                self.args.append(f"{option}={','.join(flag for flag in flags if flag != 'comments')}")
            elif equals or (words and not words[-1].startswith("--")):
                self._read_option(option, word if equals else words.pop())
            elif option.endswith(".help"):
                self.args.append(option)
            else:
                self._note(option[2:])
                check_names(self.names, self.algorithm)
                raise ConfigError(f"{option} needs a value.")

    def _read_option(self, option: str, word: str) -> None:
        if option in ("-c", "--config"):
            return self._read_config(read_config(path := find_config(word)), path.parent)
        if option in ("--model", "--trainer", "--model.init_args"):
            return self._read_config({option[2:]: load_option(word, option)}, Path())
        name = self._note(option[2:], word)
        if found := FREE_FORM.fullmatch(name):
            value = load_option(word, option) if "." in found[1] else load_yaml(word, option)
            if found[1] in ("optimizer", "encoder") and isinstance(value, str) and "." in value:
                value = {"class_path": value}
            return self.edits.append((found[1], value))
        if name.count(".") == 1:  # The argument of a logger or a callback may be any text.
            load_option(word, option, MAX_TYPED_VALUES)
        self.args.append(f"{option}={_respell(name, word)}")
        if name == "trainer.logger" and word.endswith(("CSVLogger", "TensorBoardLogger")):
            self.args.append("--trainer.logger.save_dir=.")  # which they require, and stands for the run folder

    def _read_config(self, config: dict[str, Any], folder: Path) -> None:
        for section in ("model", "trainer"):  # LightningCLI lets each be a file of its own.
            if isinstance(config.get(section), str) and os.path.isfile(folder / config[section]):
                config[section] = read_config(folder / config[section])
        if isinstance(model := config.get("model"), str):
            config["model"] = {"class_path": model}
        elif isinstance(model, dict) and "class_path" in model:
            self._note("model.class_path", model["class_path"])
            for key in model.keys() - {"class_path", "init_args", "dict_kwargs"}:
                check_names(["model", f"model.{key}"], self.algorithm)
                raise ConfigError(f"model.{key} belongs under model.init_args.")
        if typed := self._sort(config, ""):
            self.args.append(f"--config={dump_yaml(typed)}")

    def _sort(self, settings: dict[Any, Any], prefix: str) -> dict[str, Any]:
        """The typed part of a config, without the sections that are empty."""
        typed: dict[str, Any] = {}
        if len(settings) > MAX_TYPED_VALUES:
            raise ConfigError(f"A config has over {MAX_TYPED_VALUES} settings in one section.")
        for key, value in settings.items():
            name = self._note(f"{prefix}{key}", value)
            is_section = name in ("model", "trainer") and key != "class_path"
            if found := FREE_FORM.fullmatch(name):
                self.edits.append((found[1], value))
            elif is_section and isinstance(value, dict):
                typed |= {key: part} if (part := self._sort(value, f"{prefix}{key}.")) else {}
            elif is_section and value is not None:
                raise ConfigError(f"{prefix}{key} must hold settings by name, but is {value}.")
            elif value is not None or name not in SECTIONS:
                load_yaml(dump_yaml(value), name, MAX_TYPED_VALUES)
                typed[str(key)] = map_leaves(_whole, value) if _COUNTS.fullmatch(name) else _without_empty(value)
        return typed

    def _note(self, key: str, value: Any = None) -> str:
        """Record a setting, and return its name without `init_args`."""
        if key.count(".") > MAX_DEPTH:
            raise ConfigError(f"{key[:60]}... nests over {MAX_DEPTH} deep.")
        if key == "model.class_path":
            path = str(value)
            self.algorithm = path.removeprefix("lit_rl.") if path.count(".") == 1 else path
            self.names.append("model")
            return "model"
        name = re.sub(r"^(model|trainer\.logger)\.(init_args|dict_kwargs)\b", r"\1", key)
        if name not in SECTIONS:
            self.names.append(".".join(name.removesuffix("+").split(".")[:2]))
        return name
