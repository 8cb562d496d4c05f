"""jsonargparse's errors, which list every type that it tried, as one sentence."""

import re

from lit_rl.cli.options import ALGORITHMS, known_options
from lit_rl.errors import did_you_mean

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


def condense(message: str, algorithm: str | None) -> str:
    """`algorithm` is the one that the options have named, if any."""
    key = ".".join(re.findall(r'Parser key "([^"]+)"', message))
    choose = f"Give --config, or --model with one of {', '.join(ALGORITHMS)}, before any --model.* option."

    if "arguments are required: model" in message or "RLModule is abstract" in message:
        return f"No algorithm was chosen. {choose}"
    if found := re.search(r"arguments are required: (.+)", message):
        return f"{key}.{found[1]} must be set.".lstrip(".")
    if found := re.search(r"(?:Option|option|[Kk]ey) '([^']+)' is not (?:accepted|expected)", message):
        return _unknown(f"{key}.{found[1]}".lstrip("."), algorithm)
    if found := re.search(r"Group '([^']+)' does not accept option '([^']+)'", message):
        return _unknown(f"{found[1]}.{found[2]}", algorithm)
    if found := re.search(r"unrecognized arguments: (\S+)", message):
        name = found[1].partition("=")[0]
        return _unknown(name[2:], algorithm) if name.startswith("--") else f"{name} does not belong to any option."
    if found := re.search(r"Expected a dot import path string: (.+)", message):
        hint = did_you_mean(found[1].upper(), ALGORITHMS) if key == "model" else ""
        return f"{key}: no class is called {found[1]}.{hint or ' Give its full path, such as module.Class.'}"

    wanted = [_describe(kind) for kind in re.findall(r"Expected a (<class '[\w.]+'>|typing.Literal\[.*?\])", message)]
    given = re.search(r"(?:Got|Given) value: (.*)", message)
    reasons = [line for line in re.findall(r"^ *- (.+)", message, re.MULTILINE) if not _is_noise(line)]
    if key and given and any(wanted) and not reasons:
        if _TYPE_NAMES["list"] in wanted and re.fullmatch(r"\[.*\]", given[1]):
            return f"{key} must be a list, but quotes make {given[1]} text. Drop them."
        return f"{key} must be {' or '.join(dict.fromkeys(filter(None, wanted)))}, but is {given[1]}."
    if reasons:
        return f"{key}: {reasons[0]}"
    return re.sub(r"\s*\n\s*", " ", message)


def _unknown(option: str, algorithm: str | None) -> str:
    option = option.replace(".init_args", "")
    options, name = known_options(algorithm), option.rpartition(".")[2]
    if elsewhere := [known for known in options if known.rpartition(".")[2] == name]:
        return f"There is no option {option}. Did you mean {elsewhere[0]}?"
    group = option.removesuffix(name)
    hint = did_you_mean(name, [known.removeprefix(group) for known in options if known.startswith(group)])
    owner = f" for {algorithm}" if algorithm and group == "model." else ""
    return f"There is no option {option}{owner}.{hint or ' --help lists them.'}"


def _describe(kind: str) -> str:
    if kind.startswith("typing.Literal"):
        return kind.removeprefix("typing.Literal[").removesuffix("]").replace("'", "")
    name = re.split(r"[.']", kind)[-2]
    return "" if name == "NoneType" else _TYPE_NAMES.get(name, name)


def _is_noise(line: str) -> bool:
    return line.startswith(("Expected a", "Parser key", "Does not validate", "Problem with", "Type ", "Not of type"))
