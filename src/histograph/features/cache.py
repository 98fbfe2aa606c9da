"""Where commands other than `extract` keep the features that they make: a folder for each way of making them."""

from contextlib import suppress
from pathlib import Path

from histograph.outputs import generated_folder, holds_files, is_generated
from histograph.storage import GENERATED_MARKER, write_text


def find_cache(usual: Path, way: str) -> Path:
    """`usual`, unless it is the user's own folder or holds features that were made in another `way`."""
    beside = usual.with_name(f"{usual.name}-{way[:8]}")
    with suppress(OSError):
        if (usual / GENERATED_MARKER).read_text() == way:
            return usual
    is_free = not holds_files(usual) or (is_generated(usual) and not any(usual.glob("*.h5")))
    return usual if is_free and not is_generated(beside) else beside


def claim_cache(usual: Path, way: str) -> Path:
    write_text((folder := generated_folder(find_cache(usual, way))) / GENERATED_MARKER, way)
    return folder
