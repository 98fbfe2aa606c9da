"""`encoders`."""

from histograph.encoders.table import ENCODERS, EncoderEntry


def list_encoders() -> list[EncoderEntry]:
    """The encoders known by name, each with its width, preprocessing and licence."""
    return list(ENCODERS.values())
