"""Choosing the reader for a file, and knowing which files make up one slide."""

import functools
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import openslide
import tifffile

from histograph.errors import InputError
from histograph.parallel.guard import guarded
from histograph.slides.image_slide import ImageSlide
from histograph.slides.openslide_slide import OpenSlideSlide
from histograph.slides.slide import Slide, damaged
from histograph.slides.tiff_slide import OmeTiffSlide


def open_slide(path: Path) -> Slide:
    """Open a slide or plain image by its content. Raises `InputError` if it cannot be read."""
    try:
        vendor = openslide.OpenSlide.detect_format(path)
        if vendor in (None, "generic-tiff") and path.suffix.lower() in (".tif", ".tiff", ".btf"):
            with tifffile.TiffFile(path) as tiff:
                if tiff.is_ome:
                    return OmeTiffSlide(path)
        return OpenSlideSlide(path) if vendor else ImageSlide(path)
    except InputError:
        raise
    except Exception as error:  # each codec has error types of its own
        raise damaged(path, error) from error


def slide_files(path: Path) -> list[Path]:
    """Every file that holds part of the slide at `path`."""
    suffix = path.suffix.lower()
    if suffix == ".mrxs":
        return [path, *sorted(file for file in path.with_suffix("").glob("*") if file.is_file())]
    if suffix in (".vms", ".vmu"):
        listed = (line.partition(b"=")[2].strip() for line in path.read_bytes().splitlines())
        names = set(map(os.fsdecode, listed))
        return [path, *sorted(file for file in path.parent.iterdir() if file.name in names and file != path)]
    if suffix == ".dcm":
        return next((files for files in _dicom_series(path.parent) if path in files), [path])
    return [path]


def folder_of_parts(path: Path) -> Path | None:
    """Where the other files of a slide of several lie. Without some of them it may still open, and look different."""
    suffix = path.suffix.lower()
    return path.with_suffix("") if suffix == ".mrxs" else path.parent if suffix in (".vms", ".vmu", ".dcm") else None


def name_of(path: Path) -> str:
    """A DICOM series that has a folder to itself goes by the folder's name: its files' names mean little."""
    if path.suffix.lower() == ".dcm" and len(series := _dicom_series(path.parent)) == 1 and len(series[0]) > 1:
        return path.absolute().parent.name
    return path.name


def one_file_per_slide(files: list[Path]) -> list[Path]:
    """Drop files that are only parts of another slide in the list, such as a DICOM series' levels."""
    parts: set[Path] = set()
    for file in files:
        if file not in parts:
            parts.update(part for part in slide_files(file) if part != file)
    return [file for file in files if file not in parts]


def _dicom_series(folder: Path) -> list[list[Path]]:
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() == ".dcm" and file.is_file())
    return _group_by_series(tuple((file, file.stat().st_mtime_ns) for file in files))


@functools.lru_cache(64)
def _group_by_series(files: tuple[tuple[Path, int], ...]) -> list[list[Path]]:
    series = defaultdict(list)
    for file, _ in files:
        with suppress(InputError):  # the file then stands alone, and fails when it is read
            series[guarded(_series_of, file)].append(file)
    return list(series.values())


def _series_of(file: Path) -> str:
    try:
        with openslide.OpenSlide(file) as slide:
            return slide.properties.get("dicom.SeriesInstanceUID", file.name)
    except openslide.OpenSlideError as error:
        raise damaged(file, error) from error
