"""What the file names of public data sets say about a slide."""

import re
from typing import NamedTuple

_TCGA = re.compile(r"TCGA-\w\w-\w{4}(?![a-z0-9])", re.IGNORECASE)
_TCGA_SAMPLE = re.compile(r"TCGA-\w\w-\w{4}-([012])\d(?!\d)", re.IGNORECASE)
_BREAKHIS = re.compile(r"SOB_([BM])_([A-Z]+)-(\d+)-(\d+)[A-Z]*-(\d+)-\d+", re.IGNORECASE)


def patient_in_name(slide_id: str) -> str | None:
    """TCGA's participant barcode, or BreakHis's case number: `22549AB` and `22549CD` are one patient."""
    if tcga := _TCGA.match(slide_id):
        return tcga[0].upper()
    if breakhis := _BREAKHIS.match(slide_id):
        return f"SOB-{breakhis[3]}-{breakhis[4]}"
    return None


def is_normal_sample(slide_id: str) -> bool | None:
    """TCGA's sample codes 01 to 09 are tumours, and 10 to 29 normal tissue and controls. None without a code."""
    return found[1] != "0" if (found := _TCGA_SAMPLE.match(slide_id)) else None


class BreakHisName(NamedTuple):
    label: str
    subtype: str
    magnification: str


def read_breakhis_name(slide_id: str) -> BreakHisName | None:
    """`SOB_<B|M>_<subtype>-<year>-<slide>-<magnification>-<number>`."""
    if not (found := _BREAKHIS.match(slide_id)):
        return None
    return BreakHisName("benign" if found[1].upper() == "B" else "malignant", found[2].upper(), f"{found[5]}X")
