"""Stands in for the reader's side of a slide, and fails as a decoder in C does on files with certain names."""

import ctypes
import time

from histograph.slides import isolated


def forward(ticket, method, *arguments):
    name, is_a_tile = ticket[1].stem, method == "read_all"
    if name == "crashes" and is_a_tile:
        ctypes.string_at(0)
    if name == "hangs" and is_a_tile:
        time.sleep(3600)
    return isolated._forward(ticket, method, *arguments)
