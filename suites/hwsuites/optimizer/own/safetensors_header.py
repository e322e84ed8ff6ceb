"""The shapes in a safetensors checkpoint, from its header alone."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

from hwbench.errors import InputError, quote
from hwbench.store.files import refuse_git_leftovers

INDEX_SUFFIX = ".safetensors.index.json"
# The format's own limit.
_MOST_HEADER_BYTES = 100_000_000
_SAVE_AGAIN = "Download it again, or save it with safetensors.torch.save_file"


def checkpoint_shapes(path: Path) -> list[list[int]]:
    """Of the floating-point tensors in one file, or in all the shards that an index names."""
    if not path.name.endswith(INDEX_SUFFIX):
        if re.search(r"-\d+-of-(?!0*1\.)\d+\.", path.name):
            warnings.warn(
                f"{path.name} is one shard: for the whole model, name its {INDEX_SUFFIX}",
                stacklevel=2,
            )
        return _file_shapes(path)
    with path.open("rb") as file:
        content = file.read(_MOST_HEADER_BYTES)
    refuse_git_leftovers(content, path)
    shards = _json_object(content).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise InputError("the index has no weight_map of file names. Download it again")
    paths = [path.parent / name for name in sorted(set(shards.values()))]
    if missing := [shard.name for shard in paths if not shard.is_file()]:
        raise InputError(f"the shard {quote(missing[0])} is missing. Put it beside the index")
    return [shape for shard in paths for shape in _file_shapes(shard)]


def _file_shapes(path: Path) -> list[list[int]]:
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise InputError(f"{path.name} is a Git LFS pointer. Fetch it with `git lfs pull`")
        length = int.from_bytes(start, "little")
        if length > min(_MOST_HEADER_BYTES, path.stat().st_size - 8):
            raise InputError(f"{path.name} is cut short, or not a safetensors file. {_SAVE_AGAIN}")
        header = _json_object(file.read(length))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if not _describes_a_tensor(entry):
            raise InputError(f"the tensor {quote(name)} has no valid shape or dtype. {_SAVE_AGAIN}")
    # By name, since the order in a file depends on its dtypes and on what wrote it.
    entries = (header[name] for name in sorted(header))
    return [entry["shape"] for entry in entries if entry["dtype"].startswith(("F", "BF"))]


def _describes_a_tensor(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("dtype"), str)
        and isinstance(entry.get("shape"), list)
        and all(type(size) is int and size >= 0 for size in entry["shape"])
    )


def _json_object(text: bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise InputError(f"its header is not a JSON object. {_SAVE_AGAIN}")
    return document
