"""Reading the text files that users name."""

from pathlib import Path

from lit_rl.utils.errors import ConfigError


def read_text(path: Path, what: str, megabytes: int) -> str:
    """The text of a file or a pipe. It reads no further than the limit, so an endless one is refused too."""
    try:
        with path.open("rb") as file:
            data = file.read(megabytes * 2**20 + 1)
        if len(data) > megabytes * 2**20:
            raise ConfigError(f"{path} is too large for {what}: the limit is {megabytes} MB.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {what} from {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
