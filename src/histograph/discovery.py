"""Finding input files, and the id that each one goes by."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

from histograph.errors import CONTROL_CHARACTER, Failure, InputError, UsageError, name_a_few
from histograph.options import Inputs
from histograph.storage import GENERATED_MARKER

SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".tiff", ".tif", ".btf", ".png", ".jpeg", ".jpg"),
    *(".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".dcm", ".svslide", ".vms", ".vmu", ".czi", ".avs"),
)
FEATURE_SUFFIXES = (".h5", ".pt", ".npy")

_LONGEST_ID_BYTES = 240  # results are named by the id, and a file name may have 255 bytes
_CLAM_FEATURES = ("h5_files", "pt_files")
_TRIDENT_TILING = re.compile(r"[\d.]+x_\d+px_\d+px_overlap")
_BY_PRODUCTS = re.compile(r"patches|masks|stitches|thumbnails|contours|visualization|slide_features_.*")


def slide_id(name: str) -> str:
    """A file name less its known extension. Other dots stay: TCGA's names contain them."""
    name = unicodedata.normalize("NFC", name)
    suffix = next((s for s in SLIDE_SUFFIXES + FEATURE_SUFFIXES if name.lower().endswith(s)), "")
    return name[: len(name) - len(suffix)]


def is_feature_file(path: Path) -> bool:
    return path.name.lower().endswith(FEATURE_SUFFIXES)


def named_paths(inputs: Inputs) -> list[Path]:
    return [Path(inputs)] if isinstance(inputs, str | PathLike) else [Path(each) for each in inputs]


def find_files(inputs: Inputs, suffixes: tuple[str, ...]) -> tuple[list[Path], list[Failure]]:
    """Files named outright, and those with a known suffix under each folder, each once."""
    named = named_paths(inputs)
    found: dict[tuple[Path, str], Path] = {}
    missing = []
    for path in named:
        if not path.exists():
            missing.append(InputError(path, "there is no such file or folder", "Check the path").as_failure())
            continue
        for file in _walk(path, suffixes) if path.is_dir() else [path]:
            if file.exists() and not file.is_file():  # reading a pipe or a device may never end
                missing.append(InputError(file, "is not an ordinary file", "Give a file on a disk").as_failure())
            else:
                found.setdefault((file.resolve(), file.name), file)
    if not found:
        raise UsageError(
            str(missing[0])
            if missing
            else f"{name_a_few([str(path) for path in named]) or 'The input'}: holds no file ending in "
            f"{', '.join(suffixes)}. Give a file, or a folder with such files."
        )
    return list(found.values()), missing


def by_id(names: dict[Path, str]) -> tuple[dict[str, Path], list[Failure]]:
    """Key files by id. Files that share one are all refused, since either might be the one meant."""
    sharing, failures = defaultdict(list), []
    for file, name in names.items():
        if len(os.fsencode(name)) > _LONGEST_ID_BYTES:
            failures.append(InputError(file, f"has an id of over {_LONGEST_ID_BYTES} bytes", "Shorten it").as_failure())
        elif CONTROL_CHARACTER.search(name):
            cause = "has a line break or another control character in its name"
            failures.append(InputError(file, cause, "Rename it").as_failure())
        else:
            sharing[name.casefold()].append(file)
    unique = {names[group[0]]: group[0] for group in sharing.values() if len(group) == 1}
    failures += [
        InputError(
            file,
            f"has the same id as {name_a_few([str(other) for other in group if other != file])}",
            "Rename one of them, or give only one of their folders",
        ).as_failure()
        for group in sharing.values()
        if len(group) > 1
        for file in group
    ]
    return dict(sorted(unique.items())), failures


def _walk(root: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        here = Path(folder)
        if here.resolve() in seen or (GENERATED_MARKER in names and here != root):
            subfolders.clear()
            continue
        seen.add(here.resolve())
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if any(name in _CLAM_FEATURES or _TRIDENT_TILING.fullmatch(name) for name in [here.name, *subfolders]):
            subfolders[:] = [name for name in subfolders if not _BY_PRODUCTS.fullmatch(name)]
        for name in sorted(names):
            if name.lower().endswith(suffixes) and not name.startswith("."):
                yield here / name
