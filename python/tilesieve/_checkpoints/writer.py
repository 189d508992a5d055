"""Writes a model's folder so that it does not look like one until it is whole."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tilesieve._checkpoints.files import CONFIG, INDEX, SINGLE_FILE

_STAGE = "INCOMPLETE"
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx", ".index.json")


def check_destination(folder: Path, source: Path) -> None:
    if folder.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"the output folder {folder} must lie outside the model's, {source}")
    if (folder / _STAGE).exists():
        raise FileExistsError(
            f"{folder} is not empty: unless another run is writing it, delete {folder / _STAGE}"
        )
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty; name a new or empty folder")


class FolderWriter:
    """Holds at most one shard's tensors. See new_folder."""

    def __init__(self, stage: Path, shard_bytes: int) -> None:
        self._stage = stage
        self._shard_bytes = shard_bytes
        self._shards: list[list[str]] = []  # the names in each that is written
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self.nbytes = 0

    def copy_files(self, source: Path) -> list[Path]:
        """Copies the tokenizer and the like, through any links. Returns the files of weights left behind."""
        left = []
        for parent, folders, files in os.walk(source, followlinks=True):
            folders[:] = (name for name in folders if not name.startswith("."))
            for path in (Path(parent, name).relative_to(source) for name in sorted(files)):
                if path.name.endswith(_OTHER_WEIGHTS):
                    left.append(path)
                elif path != Path(CONFIG) and not path.name.startswith("."):
                    (self._stage / path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source / path, self._stage / path)
        return left

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """These stay together in one shard."""
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + nbytes > self._shard_bytes:
            self._write_shard()
        self._pending |= {name: tensor.cpu() for name, tensor in tensors.items()}
        self._pending_bytes += nbytes
        self.nbytes += nbytes

    def finish(self, config: Mapping[str, Any]) -> None:
        self._write_shard()
        count = len(self._shards)
        files = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
        if count == 1:
            files = [SINGLE_FILE]
        else:
            weight_map = {
                name: file for file, names in zip(files, self._shards, strict=True) for name in names
            }
            self._write_json(INDEX, {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map})
        self._write_json(CONFIG, config)
        for number, file in enumerate(files):
            shutil.copymode(self._stage / CONFIG, self._part(number))  # safetensors leaves it private
            self._part(number).rename(self._stage / file)

    def _part(self, number: int) -> Path:
        return self._stage / f"shard-{number}.part"

    def _write_shard(self) -> None:
        path = self._part(len(self._shards))
        try:
            save_file(self._pending, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        (self._stage / name).write_text(json.dumps(content, indent=2) + "\n")


@contextmanager
def new_folder(folder: Path, config: Mapping[str, Any], shard_bytes: int) -> Iterator[FolderWriter]:
    """Files gather in a subfolder and move up once they are on the disk. Any failure removes them."""
    is_ours = not folder.exists()
    stage = folder / _STAGE  # inside, since the folder may be a mount point
    stage.mkdir(parents=True)
    try:
        writer = FolderWriter(stage, shard_bytes)
        yield writer
        writer.finish(config)
        for path in filter(Path.is_file, stage.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in sorted(stage.iterdir(), key=lambda path: path.name == CONFIG):  # nothing loads without it
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(stage)
        if is_ours:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty
