"""Self-contained HTML reports. They hold no script, and load nothing."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""


@dataclass(frozen=True)
class Exhibit:
    picture: bytes
    caption: str
    format: str = "png"

    @property
    def address(self) -> str:
        return f"data:image/{self.format};base64,{base64.b64encode(self.picture).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    exhibits: Sequence[Exhibit] = ()
    tables: Sequence[Table] = ()
    warning: bool = False


def write_page(path: Path, title: str, lead: str, headlines: dict[str, str], sections: Sequence[Section]) -> None:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("histograph.reports"), autoescape=True, trim_blocks=True)
    page = templates.get_template("report.html")
    path.write_text(page.render(title=title, lead=lead, headlines=headlines, sections=sections, cell=spelt), "utf-8")


def spelt(value: object) -> str:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
