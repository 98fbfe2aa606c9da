"""One call for each command: the public Python API."""
