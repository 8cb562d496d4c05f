"""Writing and reading checkpoint files that may hold gigabytes of replay."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.serialization import config as serialization_config

from lit_rl.core.saving import checkpoint, private_config
from lit_rl.utils.files import UncachedFile, replacing


class CheckpointFiles(TorchCheckpointIO):
    """Streams a checkpoint to a temporary file, and renames that over the target once it is complete.

    Lightning's plugin builds the whole file in memory, is not atomic across file systems, and swallows some errors.
    It is still used for remote paths.
    """

    def __init__(self) -> None:
        self.writing: Future[None] | None = None

    def save_checkpoint(self, saved: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """With `storage_options="background"` a thread writes the file, and this returns at once.

        The caller must then have called `wait`, and must keep the replay buffer unchanged until `writing` is done.
        """
        if "://" in str(path):
            return super().save_checkpoint(saved, path, storage_options)
        private_config.store(saved, Path(path))
        if storage_options != "background":
            return _write(saved, Path(path))
        thread = ThreadPoolExecutor(1)
        self.writing = thread.submit(_write, _copy_all_but_training(saved), Path(path))
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Wait for a background write to end, and raise its error if it failed."""
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if "://" in str(path) or weights_only is False:
            saved = super().load_checkpoint(path, weights_only=weights_only)
            saved.get(checkpoint.KEY, {})["file"] = str(Path(path).resolve())
            return saved
        return _copy_all_but_training(checkpoint.read(Path(path)))  # Optimizers must not keep the file mapped.


def _copy_all_but_training(saved: dict[str, Any]) -> dict[str, Any]:
    training = saved[checkpoint.KEY].get("training")
    return copy.deepcopy(saved, {id(training): training})


def _write(saved: dict[str, Any], path: Path) -> None:
    checksums = serialization_config.patch({"save.compute_crc32": True})  # type: ignore[attr-defined]
    with replacing(path) as partial, UncachedFile(partial) as file, checksums:
        try:
            torch.save(saved, file)
        except RuntimeError as error:  # torch hides a write error behind its own as it closes the archive.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
