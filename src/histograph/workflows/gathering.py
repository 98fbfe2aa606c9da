"""From what the user names to one file for each slide, the same way for every command."""

from collections import Counter
from pathlib import Path

from histograph.discovery import FEATURE_SUFFIXES, SLIDE_SUFFIXES, by_id, find_files, is_feature_file, slide_id
from histograph.errors import Failure
from histograph.features.files import description_of
from histograph.options import Inputs
from histograph.slides.opening import name_of, one_file_per_slide


def gather(
    inputs: Inputs, suffixes: tuple[str, ...] = SLIDE_SUFFIXES + FEATURE_SUFFIXES, class_folders: bool = False
) -> tuple[dict[str, Path], list[Failure]]:
    """Each slide's file, by id. With `class_folders`, `a/1.png` and `b/1.png` become `a_1` and `b_1`."""
    files, missing = find_files(inputs, suffixes)
    names = {file: slide_id(name_of(file)) for file in one_file_per_slide(files)}
    slides = {name: file.resolve() for file, name in names.items() if not is_feature_file(file)}
    for file, name in list(names.items()):
        if is_feature_file(file) and name in slides and _source_of(file) == slides[name]:
            del names[file]  # features kept inside the slide folder are not further slides
        elif file.parent.name == "pt_files" and file.parent.with_name("h5_files") / f"{name}.h5" in names:
            del names[file]  # CLAM writes each bag twice, and only one has its positions
    if class_folders:
        counts = Counter(name.casefold() for name in names.values())
        names |= {f: f"{f.absolute().parent.name}_{name}" for f, name in names.items() if counts[name.casefold()] > 1}
    found, clashes = by_id(names)
    if clashes and not found and all(map(is_feature_file, names)):
        raise clashes[0].as_error()
    return found, missing + clashes


def _source_of(features: Path) -> Path | None:
    return Path(description[1].path).resolve() if (description := description_of(features)) else None
