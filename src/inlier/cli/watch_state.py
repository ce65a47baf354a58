"""The checkpoint file of `inlier watch`: a ZIP archive of JSON metadata and one record for each stream."""

import json
import os
import zipfile
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from inlier._io.line_parser import ParserState
from inlier._io.options import TableError
from inlier._io.tail import FilePosition
from inlier._utils.files import write_atomically
from inlier._utils.records import decode_array_record, encode_array_record
from inlier._utils.typing import Array
from inlier.tables.log_samples import RunKey

_FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    """Everything that `inlier watch` needs to resume after a batch of lines."""

    position: FilePosition | None = None
    parser_state: ParserState = field(default_factory=ParserState)
    stream_states: dict[RunKey, dict[str, Array]] = field(default_factory=dict)
    silent_machines: list[str | None] = field(default_factory=list)
    pivot_states: dict[RunKey, dict[str, Any]] = field(default_factory=dict)


def get_default_checkpoint_path(model_path: str, log_path: str) -> Path:
    """Return a path beside the model, since a log's directory often belongs to another user."""
    checksum = zlib.crc32(os.fsencode(Path(log_path).absolute()))
    return Path(f"{model_path}.{checksum:08x}.watch")


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Replace `path` atomically. A new file is private, since it holds the latest rows."""
    position = checkpoint.position
    metadata = {
        "version": _FORMAT_VERSION,
        "position": position
        and {"inode": position.inode, "offset": position.offset, "context": position.context.hex()},
        "parser": asdict(checkpoint.parser_state),
        "runs": list(checkpoint.stream_states),
        "silent_machines": checkpoint.silent_machines,
        "pivot_states": list(checkpoint.pivot_states.items()),
    }
    contents = [json.dumps(metadata).encode(), *map(encode_array_record, checkpoint.stream_states.values())]
    with (
        write_atomically(path, private=True) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        archive.writestr("watch.json", contents[0])
        for index, content in enumerate(contents[1:]):
            archive.writestr(f"stream_{index}.npy", content)


def load_checkpoint(path: Path) -> Checkpoint | None:
    """Read `path`. Return None if it is absent or empty."""
    if not (path.exists() and path.stat().st_size):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            metadata = json.loads(archive.read("watch.json"))
            if (version := metadata["version"]) > _FORMAT_VERSION:
                raise ValueError(f"its version is {version}; expected at most {_FORMAT_VERSION}")
            stream_states = {
                RunKey(*key): decode_array_record(archive.read(f"stream_{index}.npy"))
                for index, key in enumerate(metadata["runs"])
            }
        saved = metadata["position"]
        position = saved and FilePosition(saved["inode"], saved["offset"], bytes.fromhex(saved["context"]))
        parser_state = ParserState(**metadata["parser"])
        parser_state.column_names = tuple(parser_state.column_names)
        pivot_states = {RunKey(*key): state for key, state in metadata.get("pivot_states", ())}
        return Checkpoint(position, parser_state, stream_states, metadata["silent_machines"], pivot_states)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise TableError(
            f"{path} is not a state file of 'inlier watch' ({error}). Give --state another name, "
            "or if the file is damaged, delete it."
        ) from None
