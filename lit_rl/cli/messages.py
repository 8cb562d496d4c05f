"""Why a command line was refused, in one sentence."""

import re

from lit_rl.cli.configs import SECTIONS
from lit_rl.cli.options import ALGORITHMS, known_options
from lit_rl.core.module import RLModule
from lit_rl.utils.errors import ConfigError, did_you_mean
from lit_rl.utils.specs import import_class

_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "list": "a list in brackets, as in [a,b]",
    "Sequence": "a list in brackets, as in [a,b]",
    "dict": "a mapping",
    "timedelta": "a duration",
}


def check_names(names: list[str], algorithm: str | None) -> None:
    """Refuse an algorithm or an option that does not exist, with the one that was probably meant."""
    choose = f"Give --config, or --model with one of {', '.join(ALGORITHMS)}, before any --model.* option."
    if algorithm and "." not in algorithm and algorithm not in ALGORITHMS:
        hint = did_you_mean(algorithm.upper(), ALGORITHMS) or " Give its full path, such as module.Class."
        raise ConfigError(f"model: no class is called {algorithm}.{hint}")
    cls = ALGORITHMS.get(algorithm) or import_class("model", algorithm, RLModule) if algorithm else RLModule
    options = known_options(cls)
    for option in names:
        if option not in options and (algorithm or not option.startswith("model.")):
            raise ConfigError(_unknown(option, options, f" for {algorithm}" * option.startswith("model.")))
    if not algorithm or next(name for name in names if name.startswith("model")) != "model":
        raise ConfigError(f"No algorithm was chosen. {choose}")


def _unknown(option: str, options: list[str], owner: str) -> str:
    name = option.rpartition(".")[2]
    if name in SECTIONS:
        return f"There is no option {option}. In a config, `{name}:` starts at the left margin, with no indent."
    meant = "seed_everything" if name == "seed" else name
    if elsewhere := [known for known in options if known.rpartition(".")[2] == meant]:
        return f"There is no option {option}. Did you mean {'--' * (name == 'seed')}{elsewhere[0]}?"
    group = option.removesuffix(name)
    hint = did_you_mean(name, [known.removeprefix(group) for known in options if known.startswith(group)])
    return f"There is no option {option}{owner}.{hint or ' --help lists them.'}"


def condense(message: str) -> str:
    """jsonargparse's errors have only text, which lists every type that it tried."""
    key = ".".join(re.findall(r'Parser key "([^"]+)"', message))
    if found := re.search(r"arguments are required: (.+)", message):
        return f"{key}.{found[1]} must be set.".lstrip(".")
    if found := re.search(r"(?:Option|option|[Kk]ey) '([^']+)' is not (?:accepted|expected)", message):
        return f"There is no option {f'{key}.{found[1]}'.lstrip('.')}."
    if found := re.search(r"Expected a dot import path string: (.+)", message):
        return f"{key}: no class is called {found[1]}. Give its full path, such as module.Class."

    wanted = [_describe(kind) for kind in re.findall(r"Expected a (<class '[\w.]+'>|typing.Literal\[.*?\])", message)]
    given = re.search(r"(?:Got|Given) value: (.{0,200})", message)
    reasons = [line for line in re.findall(r"^ *- (.+)", message, re.MULTILINE) if not _is_noise(line)]
    if key and given and any(wanted) and not reasons:
        if _TYPE_NAMES["list"] in wanted and re.fullmatch(r"\[.*\]", given[1]):
            return f"{key} must be a list, but quotes make {given[1]} text. Drop them."
        return f"{key} must be {' or '.join(dict.fromkeys(filter(None, wanted)))}, but is {given[1]}."
    if reasons:
        return f"{key}: {reasons[0]}"
    return re.sub(r"\s*\n\s*", " ", message)


def _describe(kind: str) -> str:
    if kind.startswith("typing.Literal"):
        return kind.removeprefix("typing.Literal[").removesuffix("]").replace("'", "")
    name = re.split(r"[.']", kind)[-2]
    return "" if name == "NoneType" else _TYPE_NAMES.get(name, name)


def _is_noise(line: str) -> bool:
    return line.startswith(("Expected a", "Parser key", "Does not validate", "Problem with", "Type ", "Not of type"))
