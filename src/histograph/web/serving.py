"""`serve`."""

import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvicorn

from histograph import options
from histograph.discovery import named_paths
from histograph.errors import UsageError
from histograph.features.recipe import Declaration, Recipe
from histograph.features.tiler import Tiler
from histograph.grading.grader import Grader
from histograph.options import Inputs, RuntimeName, StrPath
from histograph.retrieval.searching import Searcher
from histograph.retrieval.store import open_store
from histograph.storage import cache_folder, exclusive_folder, hash_values, scratch_folder
from histograph.web.app import build_app, shell_paths
from histograph.web.attack_desk import AttackDesk
from histograph.web.grading_desk import GradingDesk
from histograph.web.guard import Guard
from histograph.web.search_desk import SearchDesk
from histograph.web.shelf import Shelf
from histograph.web.viewer import Viewer
from histograph.workflows.inputs import RecipeFollower


def serve(
    *,
    slides: Inputs = (),
    model: StrPath | None = None,
    archive: StrPath | None = None,
    port: int | None = None,
    out: StrPath | None = None,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    encoder: str | None = None,
    runtime: RuntimeName = "auto",
) -> None:
    """Print the viewer's link on standard error, and serve it on this machine alone until interrupted.

    Args:
        slides: The folders of slides and images to show. Nothing outside them is served.
        model: A model, to grade and attack with.
        archive: An archive, to search.
        port: By default 8765, or any free one if that is taken.
        out: Where features and grades are kept. Give the `out` of `predict` to use its features. By default a cache.

        encoder: Where the model's local encoder is now, if it has moved.

    The remaining options are those of `predict`.
    """
    with viewer_running(**locals()) as link, suppress(KeyboardInterrupt):
        sys.stderr.write(f"The viewer is at {link}\nPress Ctrl-C to stop it.\n")
        sys.stderr.flush()
        while True:
            time.sleep(1)


@contextmanager
def viewer_running(
    *,
    slides: Inputs = (),
    model: StrPath | None = None,
    archive: StrPath | None = None,
    port: int | None = None,
    out: StrPath | None = None,
    **pixel_options: Any,
) -> Iterator[str]:
    """The viewer in the background, for a notebook. Takes the options of `serve`, and gives the link."""
    folders = named_paths(slides)
    if not folders and archive is None:
        raise UsageError("There is nothing to show. Give --slides, --archive or both.")
    with ExitStack() as held:
        listener = held.enter_context(_listen(port))
        folder = Path(out) if out else _private_cache([*folders, model, archive])
        viewer = _open_viewer(Shelf(folders), model, archive, folder, pixel_options, held)
        port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
        config = uvicorn.Config(
            Guard(build_app(viewer), token, shell_paths()),
            log_level="warning",
            access_log=False,  # it would hold the token
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{port}/?token={token}"
        finally:
            server.should_exit = True
            thread.join()


def _listen(port: int | None) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", options.PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(0)
        raise UsageError(f"Port {port} cannot be used ({error}). Give another --port, or leave it out.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small answer waits 40 ms
    return listener


def _private_cache(given: list[StrPath | None]) -> Path:
    (viewers := cache_folder() / "viewer").mkdir(0o700, parents=True, exist_ok=True)
    return viewers / hash_values([str(Path(path).resolve()) for path in given if path])[:16]


def _open_viewer(
    shelf: Shelf,
    model: StrPath | None,
    archive: StrPath | None,
    folder: Path,
    pixel_options: dict[str, Any],
    held: ExitStack,
) -> Viewer:
    grader, grading, attacks, search = Grader.load(Path(model)) if model else None, None, None, None
    declared = Declaration(pixel_options.pop("encoder", None))
    follower = RecipeFollower(Recipe(0), folder, Declaration(), **pixel_options)
    tiler: Tiler = follower.tiler
    held.enter_context(exclusive_folder(folder))
    scratch = held.enter_context(scratch_folder(folder))
    if archive:
        with open_store(Path(archive)) as store:
            search = SearchDesk(
                replace(follower, recipe=Searcher(store, 1).recipe, home=Path(archive), settled={}), scratch
            )
    if grader and model:
        follower = replace(follower, recipe=grader.card.recipe, home=Path(model), declared=declared, settled={})
        grading, tiler = GradingDesk(grader, follower, shelf, folder), follower.tiler
        attacks = AttackDesk(grading, shelf, scratch)
        for ending in (grading.worker.wait, attacks.worker.wait, grading.worker.interrupt, attacks.worker.interrupt):
            held.callback(ending)  # the last is called first
    return Viewer(shelf, tiler, scratch, grading, attacks, search)
