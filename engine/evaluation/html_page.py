"""Self-contained, responsive HTML pages of tables and plots. All text is escaped."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

_PLOT_WIDTH_INCHES = 3.6  # about a phone's width, so that a plot is never scaled down there
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { margin-top: 2.2rem; font-size: 1.2rem }
p, dl, ul { max-width: 50rem; color: #48525f; overflow-wrap: anywhere }
ul { padding: .6rem 1rem .6rem 2rem; border-radius: 8px; background: #eef5f8; color: inherit }
dl { font-size: 14px } dt { float: left; margin-right: .5em; font-weight: 600 } dd { margin: 0 0 .3rem }
img { max-width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: .3rem .7rem; text-align: right; vertical-align: top; border-bottom: 1px solid #d9dee5 }
tr > :first-child { text-align: left; position: sticky; left: 0 } th, td { background: #fff }
small { display: block; color: #57606a; font-size: 12px; font-weight: normal; white-space: nowrap }
.best { background: #dff2e1; font-weight: 700 }
@media (width < 32rem) { th, td { padding: .3rem; font-size: 13px } small { white-space: normal } }
"""


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""  # in small print below the text
    highlighted: bool = False


def render_page(title: str, *fragments: str) -> str:
    """Return an HTML document with this `title`, whose body is the HTML `fragments`."""
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
        f"<style>{_STYLE}</style></head><body><h1>{escape(title)}</h1>{''.join(fragments)}</body></html>"
    )


def render_heading(title: str, note: str = "") -> str:
    """Return `title` as a heading, followed by `note` as a paragraph."""
    return f"<h2>{escape(title)}</h2>" + (render_paragraph(note) if note else "")


def render_paragraph(text: str) -> str:
    """Return `text` as a paragraph."""
    return f"<p>{escape(text)}</p>"


def render_list(sentences: Iterable[str]) -> str:
    """Return `sentences` as a bulleted list."""
    return "<ul>" + "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences) + "</ul>"


def render_definitions(definitions: Mapping[str, str]) -> str:
    """Return `definitions`, by term, as a description list."""
    entries = (f"<dt>{escape(term)}</dt><dd>{escape(text)}</dd>" for term, text in definitions.items())
    return f"<dl>{''.join(entries)}</dl>"


def render_table(header: Iterable[str], rows: Iterable[Sequence[Cell]]) -> str:
    """Return a table of `rows` under `header`, which scrolls horizontally if it overflows."""
    head = "".join(f"<th>{escape(name).replace('/', '/<wbr>')}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(_render_cell, row))}</tr>" for row in rows)
    return f'<div tabindex="0"><table><tr>{head}</tr>{body}</table></div>'


def render_plot(description: str, draw: Callable[[Any], None], height: float = 2.8) -> str:
    """Return an image of what `draw` plots on an Axes, `height` inches tall, with alt `description`."""
    import matplotlib
    from matplotlib.figure import Figure

    image = io.BytesIO()
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=(_PLOT_WIDTH_INCHES, height), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(image, format="svg", metadata={"Date": None})
    source = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{source}">'


def _render_cell(cell: Cell) -> str:
    note = f"<small>{escape(cell.note)}</small>" if cell.note else ""
    tag = '<td class="best">' if cell.highlighted else "<td>"
    return f"{tag}{escape(cell.text)}{note}</td>"
