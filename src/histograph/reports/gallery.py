"""Rows of small pictures with captions: a query, and then its hits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from histograph.features.source import Source
from histograph.reports.pictures import INK, PAPER, font, look_at, save_picture
from histograph.retrieval.searching import Answer
from histograph.slides.slide import Box

MOST_ROWS, MOST_HITS = 20, 10
_SIDE, _GAP, _LINE = 200, 14, 18
_MISSING, _MUTED = (238, 238, 238), (100, 104, 110)


@dataclass(frozen=True)
class Card:
    source: Source | None
    box: Box | None
    lines: tuple[str, ...]


def cards_of(answer: Answer) -> list[Card]:
    verdict = "no close match" if answer.close_match is False else ""
    cards = [Card(answer.source, answer.box, ("Query", answer.query, verdict))]
    for hit in answer.hits[:MOST_HITS]:
        whose = " (slide's label)" if hit.label and hit.label_of == "slide" and answer.level != "slide" else ""
        lines = (f"{hit.rank}. {hit.label or 'no label'}{whose}", hit.id, f"distance {hit.distance:.2f}")
        cards.append(Card(hit.source, hit.box, lines))
    return cards


def write_gallery(rows: Sequence[Sequence[Card]], path: Path, jpeg: bool = False) -> None:
    rows = rows[:MOST_ROWS]
    height = _SIDE + 3 * _LINE + _GAP + 6
    page = Image.new("RGB", (max(map(len, rows)) * (_SIDE + _GAP) + 2 * _GAP, len(rows) * height + _GAP), PAPER)
    draw = ImageDraw.Draw(page)
    for row, cards in enumerate(rows):
        for column, card in enumerate(cards):
            x, y = _GAP + column * (_SIDE + _GAP) + _GAP * (column > 0), _GAP + row * height
            page.paste(_MISSING, (x, y, x + _SIDE, y + _SIDE))
            if picture := look_at(card.source, card.box, _SIDE):
                page.paste(picture, (x + (_SIDE - picture.width) // 2, y + (_SIDE - picture.height) // 2))
            else:
                draw.text((x + _SIDE // 2, y + _SIDE // 2), "pixels not at hand", _MUTED, font(13), anchor="mm")
            for number, line in enumerate(card.lines):
                draw.text((x, y + _SIDE + 4 + number * _LINE), _shortened(line), _MUTED if number else INK, font(13))
    save_picture(page, path, jpeg)


def _shortened(text: str) -> str:
    text = " ".join(text.split())  # a label may come from the name of a folder
    kept = min(len(text), 60)
    while font(13).getlength(shown := text if kept == len(text) else f"{text[:kept]}…") > _SIDE:
        kept -= 1
    return shown
