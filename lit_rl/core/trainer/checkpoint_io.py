"""Writing and reading checkpoint files that may hold gigabytes of replay."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.serialization import config as serialization_config

from lit_rl.core.saving import checkpoint
from lit_rl.utils.files import UncachedFile, replacing


class CheckpointFiles(TorchCheckpointIO):
    """Streams to a file beside the target, which replaces it once whole.

    Lightning's own way builds the whole file in memory, is not atomic across file systems, and swallows some errors.
    It still serves remote paths.
    """

    def __init__(self) -> None:
        self.writing: Future[None] | None = None

    def save_checkpoint(self, saved: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """With `storage_options` of "background" it returns at once. `wait` first; hold the replay for `writing`."""
        if "://" in str(path):
            return super().save_checkpoint(saved, path, storage_options)
        if storage_options != "background":
            return _write(saved, Path(path))
        thread = ThreadPoolExecutor(1)
        self.writing = thread.submit(_write, _copy_all_but_training(saved), Path(path))
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Until a write in the background has ended. Raises its error."""
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path) or weights_only is False:
            return super().load_checkpoint(path, weights_only=weights_only)
        return _copy_all_but_training(checkpoint.read(Path(path)))  # or optimizers would keep the file mapped


def _copy_all_but_training(saved: dict[str, Any]) -> dict[str, Any]:
    training = saved[checkpoint.KEY].get("training")
    return copy.deepcopy(saved, {id(training): training})


def _write(saved: dict[str, Any], path: Path) -> None:
    checksums = serialization_config.patch({"save.compute_crc32": True})  # type: ignore[attr-defined]
    with replacing(path) as partial, UncachedFile(partial) as file, checksums:
        try:
            torch.save(saved, file)
        except RuntimeError as error:  # torch meets the file's error again as it closes, and raises its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
