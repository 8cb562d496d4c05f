"""Which settings a study searches, and over what values."""

import json
from dataclasses import dataclass
from typing import Any

from lit_rl.cli.arguments import Options
from lit_rl.cli.edits import setting_name
from lit_rl.cli.options import check_names
from lit_rl.cli.parser import TrainCLI
from lit_rl.utils import checks
from lit_rl.utils.errors import ConfigError
from lit_rl.utils.redaction import hide
from lit_rl.utils.specs import to_plain

MOST_CHOICES = 100
# Scores would not compare if these were to vary.
UNSEARCHABLE = {"env", "eval_env", "eval_env_kwargs", "test_env_kwargs"}
UNSEARCHABLE |= {"total_steps", "eval_interval", "eval_episodes", "eval_max_steps"}


@dataclass(frozen=True)
class Choices:
    """Optuna stores only plain values, so it is given each choice's JSON."""

    values: list[Any]

    @property
    def to_check(self) -> list[Any]:
        return self.values

    def distribution(self, optuna: Any) -> Any:
        return optuna.distributions.CategoricalDistribution([json.dumps(value) for value in self.values])

    def encode(self, value: Any) -> Any:
        """The value as Optuna has it, or None if it is outside this part of the space."""
        return json.dumps(self.values[self.values.index(value)]) if value in self.values else None

    def decode(self, stored: Any) -> Any:
        return json.loads(stored)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool
    whole: bool

    @property
    def to_check(self) -> list[Any]:
        return [self.low, self.high]

    def distribution(self, optuna: Any) -> Any:
        kind = optuna.distributions.IntDistribution if self.whole else optuna.distributions.FloatDistribution
        return kind(self.low, self.high, log=self.log)

    def encode(self, value: Any) -> Any:
        return value if isinstance(value, int | float) and self.low <= value <= self.high else None

    def decode(self, stored: Any) -> Any:
        """More digits would only clutter a config."""
        return stored if self.whole else min(max(float(f"{stored:.4g}"), self.low), self.high)


Space = dict[str, Choices | Range]


def as_options(settings: dict[str, Any]) -> list[str]:
    words = {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}
    return [f"--model.{name}={word}" for name, word in words.items()]


def resolve(cli: TrainCLI, args: list[str]) -> tuple[Space, dict[str, Any]]:
    """The space for a model, and the value that each of its settings has to begin with."""
    options, model = cli.options, cli.model
    declared = {
        name: each for cls in reversed(type(model).__mro__) for name, each in vars(cls).get("search_space", {}).items()
    }
    given = {setting_name(key).removeprefix("model.") for key, _ in options.edits} | model.derived_settings.keys()
    check_names([setting_name(f"model.{name}") for name in options.search_space], options.algorithm)
    space, start = Space(), {}
    for name, entry in (
        {name: declared[name] for name in declared if name not in given} | options.search_space
    ).items():
        if entry is True and (entry := declared.get(name)) is None:
            raise ConfigError(f"search_space.{name} needs values, since {type(model).__name__} declares none for it.")
        if entry is None or entry is False:
            continue
        value = _value_of(model, name)
        part, asked_for = _parse(name, to_plain(entry), value), name in options.search_space
        # Building a model is slow, and one new value shows whether a declared setting applies.
        to_check = part.to_check if asked_for else [each for each in part.to_check if each != value][-1:]
        try:
            for each in to_check:
                TrainCLI(Options([*args, *as_options({name: each})]))
        except ConfigError as error:
            if asked_for:
                raise ConfigError(f"search_space.{name}: {error}") from error
            continue  # The user's other settings rule this one out, as `her` does `n_steps`.
        if isinstance(part, Choices) and not asked_for and value not in part.values:
            part = Choices([*part.values, value])
        space[name], start[name] = part, hide({name: value})[name]
    if not space:
        names = ", ".join(declared)
        raise ConfigError(f"There is nothing to search: {names} are all given. Free one with --search_space.NAME true.")
    return space, start


def _value_of(model: Any, name: str) -> Any:
    """A setting whose default is None is worked out by the model, which keeps it in the attribute of that name."""
    value = model.hparams
    for key in name.split("."):
        value = value.get(key, (value.get("init_args") or {}).get(key)) if isinstance(value, dict) else None
    worked_out = getattr(model, name, None)
    return to_plain(worked_out if value is None and isinstance(worked_out, int | float) else value)


def _parse(name: str, entry: Any, value: Any) -> Choices | Range:
    label = f"search_space.{name}"
    if name.partition(".")[0] in UNSEARCHABLE:
        raise ConfigError(f"{name} cannot be searched, because the trials' scores would not compare.")
    if isinstance(entry, list) and entry:
        checks.count(f"The number of choices of {label}", len(entry), maximum=MOST_CHOICES)
        if any(hide({name: each}) != {name: each} for each in entry):  # They would be stored, printed and drawn.
            raise ConfigError(f"{label} may hold private values. Put each in a variable, as in ${{LIT_RL_FIRST}}.")
        return Choices(entry)
    if not isinstance(entry, dict) or not {"low", "high"} <= entry.keys() <= {"low", "high", "log"}:
        raise ConfigError(f"{label} must be a list of choices, or {{low: 0.1, high: 1, log: true}}, but is {entry}.")
    log = checks.switch(f"{label}.log", entry.get("log", False))
    low, high = [(checks.positive if log else checks.finite)(f"{label}.{end}", entry[end]) for end in ("low", "high")]
    if low >= high:
        raise ConfigError(f"{label} needs a low that is below its high.")
    # `gae_lambda: {low: 0, high: 1}` means fractions, and `buffer_size: {low: 1e4, high: 1e6}` whole numbers.
    like = [value] if isinstance(value, int | float) else [entry["low"], entry["high"]]
    whole = low.is_integer() and high.is_integer() and all(isinstance(each, int) for each in like)
    return Range(int(low), int(high), log, True) if whole else Range(low, high, log, False)
