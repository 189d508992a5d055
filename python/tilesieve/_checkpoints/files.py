"""The files of a Hugging Face model folder."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {_fault(path, error)}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{folder} is not a model's folder: there is no {folder / CONFIG}")
    return read_json(folder / CONFIG)


class Shards(Mapping[str, Tensor]):
    """A folder's tensors, as views of mapped files. A shard is opened when one of its tensors is wanted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[str, Any] = {}
        if (folder / SINGLE_FILE).exists():  # transformers prefers it too
            self.files = dict.fromkeys(self._shard(SINGLE_FILE).keys(), SINGLE_FILE)
        elif (folder / INDEX).exists():
            self.files = _weight_map(folder / INDEX)
        else:
            raise FileNotFoundError(f"{folder} has neither {SINGLE_FILE} nor {INDEX}")

    def __getitem__(self, name: str) -> Tensor:
        shard = self._shard(self.files[name])
        try:
            tensor: Tensor = shard.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {name} from {self._folder / self.files[name]}: {error}") from None
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def open_all(self) -> None:
        """Also finds the tensors that a stale index leaves out, as transformers does."""
        for file in dict.fromkeys(self.files.values()):
            names = self._shard(file).keys()
            self.files |= {name: file for name in names if name not in self.files}

    def close(self, *, but: str) -> None:
        """Lets go of every shard but this tensor's. Their pages go once no tensor of theirs is in use."""
        self._open = {self.files[but]: self._shard(self.files[but])}

    def _shard(self, file: str) -> Any:
        if file not in self._open:
            path = self._folder / file
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing, though {INDEX} names it")
            try:
                self._open[file] = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {_fault(path, error)}") from None
        return self._open[file]


def _weight_map(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f'{index} must have a "weight_map" from the names of tensors to those of files')
    return files


def _fault(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        is_pointer = file.read(64).startswith(b"version https://git-lfs")
    return "it is only a Git LFS pointer; run `git lfs pull`" if is_pointer else str(error)
