"""What the file names of public data sets say about a slide."""

import re

_TCGA = re.compile(r"TCGA-\w\w-\w{4}(?![a-z0-9])", re.IGNORECASE)
_BREAKHIS = re.compile(r"SOB_([BM])_([A-Z]+)-(\d+)-(\d+)[A-Z]*-(\d+)-\d+", re.IGNORECASE)


def patient_in_name(slide_id: str) -> str | None:
    """TCGA's participant barcode, or BreakHis's case number: `22549AB` and `22549CD` are one patient."""
    if tcga := _TCGA.match(slide_id):
        return tcga[0].upper()
    if breakhis := _BREAKHIS.match(slide_id):
        return f"SOB-{breakhis[3]}-{breakhis[4]}"
    return None
