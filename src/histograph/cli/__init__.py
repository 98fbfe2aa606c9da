"""The `histograph` command: arguments in, one call, output out."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import histograph
from histograph.cli.arguments import build_parser
from histograph.cli.summaries import SUMMARIES
from histograph.errors import HistographError, UsageError

OK, FAILED, WRONG_CALL, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`. Python would report it again when it flushes at exit
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return PIPE_CLOSED


def _run(argv: Sequence[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, whatever the locale
    arguments = vars(build_parser().parse_args(argv))
    call, as_json, quiet = arguments.pop("call"), arguments.pop("json", False), arguments.pop("quiet", False)
    try:
        with _messages(quiet), redirect_stdout(sys.stderr):  # whatever libraries print must not spoil --json
            result = getattr(histograph, call)(**arguments)
    except HistographError as error:
        print(f"error: {error}", file=sys.stderr)
        return WRONG_CALL if isinstance(error, UsageError) else FAILED
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the free space.", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to carry on.", file=sys.stderr)
        return INTERRUPTED

    failures = getattr(result, "failures", [])
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    if as_json:
        from pydantic_core import to_json

        print(to_json(result, indent=1).decode())
    else:
        print("\n".join(SUMMARIES[call](result)))
    return FAILED if failures else OK


@contextmanager
def _messages(quiet: bool) -> Iterator[None]:
    log, handler = logging.getLogger("histograph"), logging.StreamHandler(sys.stderr)
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
