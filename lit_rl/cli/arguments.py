"""Reads a command line and its configs, from left to right."""

import argparse
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_rl.cli.configs import SEARCH_SPACE, find_config, read_config
from lit_rl.cli.edits import FREE_FORM, Edit, setting_name
from lit_rl.cli.options import check_names, find_algorithm, model_options
from lit_rl.core.module import RLModule
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import map_text
from lit_rl.utils.yaml_text import EXPONENT, dump_yaml, load_option, load_yaml

MAX_TYPED_VALUES = 500  # The limit for one setting. jsonargparse's time grows with the square of this number.
_COUNTS = re.compile(r"model\.\w+|trainer\.(max_|min_|log_every)\w+|seed_everything")  # Here 5.0 may stand for 5.


def number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)


def expanded(text: str) -> Path:
    return Path(text).expanduser()


def parse_own(parser: argparse.ArgumentParser, args: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """A command's own options, and the rest, which are for `Options`."""
    try:
        return parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise ConfigError(f"{error}.") from error


class Text(str):
    """Quoted text such as '0189'. jsonargparse would parse a plain `str` again, as it does an option's value."""


def keep_text(value: Any) -> Any:
    """Mark each string in a YAML value that would be read as something else without its quotes."""

    def mark(_: Any, text: str) -> str:
        with suppress(ConfigError):
            return text if isinstance(load_yaml(text), str) else Text(text)
        return text

    return map_text(mark, value)


def _whole(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_whole(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


class Options:
    """What a command line asks for.

    Attributes:
        algorithm: The class that `--model` or a config names.
        edits: Each other setting that was given, in order.
        search_space: Changes to the settings that `lit-rl tune` searches.
        print_flags: The flags of `--print_config`, if that was given.
        help_args: An option such as `--trainer.logger.help`, which jsonargparse answers.
    """

    def __init__(self, args: list[str]) -> None:
        self.algorithm: type[RLModule] | None = None
        self.edits: list[Edit] = []
        self.search_space: dict[str, Any] = {}
        self._searched_by_option: set[str] = set()
        self.print_flags: list[str] | None = None
        self.help_args: list[str] = []
        words = args[::-1]
        while words:
            option, equals, attached = words.pop().partition("=")
            if not option.startswith("--") and option != "-c":
                raise ConfigError(f"{option} does not belong to any option.")
            has_next = words and not words[-1].startswith("-" if option == "--print_config" else "--")
            word = attached if equals else words.pop() if has_next else None
            if option == "--print_config":
                self.print_flags = re.findall(r"[^,]+", word or "")
            elif option.endswith(".help"):
                self.help_args = [option, *filter(None, [word])]
            elif word is None:
                check_names([setting_name(option[2:].replace(".init_args", ""))], self.algorithm)
                raise ConfigError(f"{option} needs a value.")
            elif option in ("-c", "--config"):
                for key, value in read_config(path := find_config(word)).items():
                    self._add(str(key), value, path.parent)
            else:
                self._add_option(option, word)

    def _add_option(self, option: str, word: str) -> None:
        key = re.sub(r"^model\.init_args\.", "model.", option[2:])
        section, _, name = key.partition(".")
        if section == SEARCH_SPACE:
            space = {name: load_yaml(word, option)} if name else load_yaml(word, option)
            self._add(SEARCH_SPACE, space)
            return self._searched_by_option.update(space or ())
        if section == "model" and name in self.search_space.keys() - self._searched_by_option:
            del self.search_space[name]  # An option fixes a setting that a config would search.
        nested, free = key.count(".") > 1, FREE_FORM.match(key)
        if key in ("model", "trainer", "model.init_args", "model.class_path") or (free and nested):
            return self._add(key, load_option(word, option))
        if free:
            return self._add(key, load_yaml(word, option))
        if re.fullmatch(r"trainer\.logger\.(\w+\.)?tags", key) and not word.startswith("["):
            return self._add(key, word.split(","))
        if word in ("None", "null", "~") or (key == "trainer.logger" and isinstance(load_option(word, option), bool)):
            return self._add(key, load_yaml(word))
        if not nested and isinstance(value := load_option(word, option, MAX_TYPED_VALUES), list | tuple | dict):
            return self._add(key, value)
        # Any other word is left for jsonargparse to read by the setting's type, but that takes no 1e5 for an integer.
        is_number = re.fullmatch(rf"{EXPONENT}|\d+\.0" if _COUNTS.fullmatch(key) else EXPONENT, word)
        if is_number and ".logger." not in key and isinstance(count := _whole(load_yaml(word)), int):
            word = str(count)
        self.edits.append((key, word))

    def _add(self, key: str, value: Any, folder: Path = Path()) -> None:
        """Record a setting that has been read as YAML, or each setting in a section."""
        key = re.sub(r"^model\.init_args\.", "model.", key)
        if key in ("model", "trainer") and isinstance(value, str) and os.path.isfile(folder / value):
            value = read_config(folder / value)  # LightningCLI lets each section be a file of its own.
        if key == SEARCH_SPACE:
            if not isinstance(value, dict | None):
                raise ConfigError(f"{key} must hold settings by name, but is {value}.")
            self.search_space |= {str(name).removeprefix("model."): each for name, each in (value or {}).items()}
        elif key == "model.class_path" or (key == "model" and isinstance(value, str)):
            self._choose(find_algorithm(str(value)))
        elif key in ("model", "trainer", "model.init_args"):
            self._add_section(key, {} if value is None else value)
        elif FREE_FORM.match(key):
            self.edits.append((key, value))
        elif value is not None or key != "seed_everything":
            load_yaml(dump_yaml(value), key, MAX_TYPED_VALUES)
            self.edits.append((key, keep_text(_whole(value) if _COUNTS.fullmatch(key) else value)))

    def _add_section(self, name: str, section: Any) -> None:
        if not isinstance(section, dict):
            raise ConfigError(f"{name} must hold settings by name, but is {section}.")
        if len(section) > MAX_TYPED_VALUES:
            raise ConfigError(f"A config has over {MAX_TYPED_VALUES} settings in one section.")
        if name == "model" and "class_path" in section:
            self._add("model.class_path", section["class_path"])
            for key in section.keys() - {"class_path", "init_args", "dict_kwargs"}:
                check_names([f"model.{key}"], self.algorithm)
                raise ConfigError(f"model.{key} belongs under model.init_args.")
        for key, value in section.items():
            self._add(f"{name.partition('.')[0]}.{key}", value)

    def _choose(self, algorithm: type[RLModule]) -> None:
        """As in LightningCLI, another algorithm keeps those of the earlier one's settings that it also has."""
        lost = model_options(self.algorithm or algorithm).keys() - model_options(algorithm).keys()
        self.edits = [edit for edit in self.edits if setting_name(edit[0]).removeprefix("model.") not in lost]
        self.algorithm = algorithm
