"""The page's two charts, drawn with plain elements."""

from __future__ import annotations

import html
from collections.abc import Iterator
from functools import partial

from ...text import format_duration, make_safe
from ..model import Report
from ..summary import KINDS, spending, timelines
from ..tables import cost, seconds, without_colour

_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600)
_MOST_TICKS = 8
_MEANINGS = {
    "boot": "Renting, pulling the image and connecting",
    "install": "Upload, install, build and check",
    "tests": "Collecting and running tests",
    "idle": "Starting processes, waiting for work, and ending",
    "lost": "Time on lost machines that gave no result",
}


def text(value: str) -> str:
    return html.escape(without_colour(make_safe(value)))


def _share(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.3f}%"


def _legend() -> str:
    keys = (f'<span><i class="is-{kind}"></i>{kind}</span>' for kind in KINDS)
    return f'<p class="legend">{"".join(keys)}</p>'


def timeline(report: Report) -> Iterator[str]:
    lines = timelines(report)
    if not lines:
        return
    ends = ((m.get("started_s") or 0) + sum(s.seconds for s in each) for m, _, each in lines)
    end = max(*ends, 0.001)
    step = next((each for each in _STEPS_S if end / each <= _MOST_TICKS), end / _MOST_TICKS)
    yield f'<section id="timeline"><h2>Machines</h2>{_legend()}<div class="timeline">'
    for machine, results, stretches in lines:
        yield f"<div><b>{text(machine['id'])}</b> {text(machine.get('gpu') or '')}</div>"
        yield f'<div class="track" style="background-size:{_share(step, end)} 100%">'
        at = machine.get("started_s") or 0
        for each in stretches:
            place = f"left:{_share(at, end)};width:{_share(each.seconds, end)}"
            title = text(f"{each.phase}: {seconds(each.seconds)}")
            yield f'<i class="is-{each.kind}" style="{place}" title="{title}"></i>'
            at += each.seconds
        yield f'</div><div class="figure">{results:,} results</div>'
        yield f'<div class="figure">{cost(report, machine.get("cost_usd"))}</div>'
        if (fate := machine.get("fate") or "finished") != "finished":
            yield f'<div class="fate">{text(fate[:500])}</div>'
    yield '<div class="axis">'
    for tick in range(int(end / step) + 1):
        yield f'<span style="left:{_share(tick * step, end)}">{format_duration(tick * step)}</span>'
    yield "</div></div></section>"


def spending_chart(report: Report) -> Iterator[str]:
    spent = spending(report)
    totals = {name: sum(each[name] for each in spent.values()) for name in ("seconds", "cost_usd")}
    if not totals["seconds"]:
        return
    yield '<section id="spending"><h2>Where the time and the dollars went</h2><table><tr>'
    yield '<th colspan="2"></th><th colspan="2">machine time</th><th colspan="2">dollars</th></tr>'
    for kind, amounts in spent.items():
        yield f'<tr><td><b>{kind}</b></td><td class="dim">{_MEANINGS[kind]}</td>'
        for name, show in (("seconds", format_duration), ("cost_usd", partial(cost, report))):
            width = _share(amounts[name], totals[name])
            yield f'<td class="figure">{show(amounts[name])}</td>'
            yield f'<td class="bar"><i class="is-{kind}" style="width:{width}"></i></td>'
        yield "</tr>"
    yield "</table></section>"
