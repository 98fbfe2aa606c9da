"""The routes, the static files, and errors as JSON."""

from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from histograph.errors import HistographError, printable
from histograph.web.routes import attacks, cohort, search, slides
from histograph.web.viewer import Viewer


def build_app(viewer: Viewer) -> FastAPI:
    app = FastAPI(
        title="Histograph",
        version=version("histograph"),
        description="Send the printed link's token as `Authorization: Bearer TOKEN`. Places are in level-0 pixels.",
        openapi_url="/api/openapi.json",
        docs_url=None,  # both load scripts from the internet
        redoc_url=None,
    )
    app.state.viewer = viewer
    for routes in (slides, cohort, search, attacks):
        app.include_router(routes.router, prefix="/api")
    app.add_exception_handler(HistographError, _explained)
    app.add_exception_handler(OSError, _explained)
    for prefix, folder in _shell_folders().items():
        app.mount(prefix, StaticFiles(directory=folder, html=True))
    return app


def shell_paths() -> set[str]:
    """The page, its scripts and its styles. They are the same for every user, and hold no patient data."""
    return {"/"} | {
        f"{prefix}/{file.relative_to(folder).as_posix()}"
        for prefix, folder in _shell_folders().items()
        for file in folder.rglob("*")
    }


def _shell_folders() -> dict[str, Path]:
    return {"/leaflet": Path(str(files("xstatic.pkg.leaflet") / "data")), "": Path(__file__).with_name("static")}


def _explained(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": printable(error)}, 422)
