"""Dict and Tuple spaces as a flat list of their leaves."""

from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium import spaces

Path = tuple[Any, ...]  # the keys and indices that lead to a leaf


def walk(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from walk(part, (*path, key))
    else:
        yield path, space


def part_at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def nest(space: spaces.Space, leaves: Sequence[Any], make_dict: Any = dict, make_tuple: Any = tuple) -> Any:
    """Arrange one value for each leaf as the space arranges its leaves."""
    remaining = iter(leaves)

    def fill(space: spaces.Space) -> Any:
        if isinstance(space, spaces.Dict):
            return make_dict([(key, fill(part)) for key, part in space.items()])
        return make_tuple([fill(part) for part in space]) if isinstance(space, spaces.Tuple) else next(remaining)

    return fill(space)


def show(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)
