"""A finished run as one HTML page that needs nothing else.

Long lists are embedded as JSON. The script shows them a page at a time, always as text nodes.
"""

from __future__ import annotations

import base64
import hashlib
import json
import shlex
from collections.abc import Iterator
from importlib import resources

from ...text import count, format_duration, make_safe
from ..model import FAILING, Entry, Report, label, message_of, outcome_word
from ..summary import flaky_table, outcome_counts, verdict
from ..tables import cost, tables_of, without_colour
from .charts import spending_chart, text, timeline

_LONGEST_DETAILS = 20_000
# Past this many characters in all, further failures have their message only.
_ALL_DETAILS = 10_000_000


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def _plain(value: str) -> str:
    return value if value.isprintable() else without_colour(make_safe(value))


def _failures(report: Report) -> Iterator[list[str]]:
    room = _ALL_DETAILS
    failing = (each for each in report["tests"] if each["outcome"] in FAILING)
    for entry in sorted(
        failing, key=lambda each: (bool(each.get("cause")), bool(each.get("known")))
    ):
        message = message_of(entry)
        details = entry.get("details") or (message if "\n" in message.strip() else "")
        if len(details) > _LONGEST_DETAILS:
            half = _LONGEST_DETAILS // 2
            details = f"{details[:half]}\n\n[the middle is left out]\n\n{details[-half:]}"
        room -= len(details)
        row = (
            label(entry),
            "known" if entry.get("known") else outcome_word(entry),
            " · ".join(filter(None, (entry.get("machine"), entry.get("gpu")))),
            message.strip().partition("\n")[0][:300],
            details if room > 0 or not details else "The page is full. The report has this text.",
        )
        yield list(map(_plain, row))


def _test(entry: Entry) -> list[object]:
    where = (_plain(each or "") for each in (entry.get("machine"), entry.get("gpu")))
    figures = (entry.get("duration_s") or 0, entry.get("peak_memory_mb"))
    return [_plain(label(entry)), outcome_word(entry), *figures, *where]


def _data(report: Report) -> str:
    flaky = flaky_table(report)
    data = {
        "tables": list(map(vars, [*tables_of(report), *([flaky] if flaky.rows else [])])),
        "failures": list(_failures(report)),
        "tests": list(map(_test, report["tests"])),
    }
    # With `<` escaped, no text in the data can close the script element.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _header(report: Report) -> Iterator[str]:
    heading, job = verdict(report), report.get("job") or {}
    settings = job.get("settings") or {}
    facts = [
        f"exit code {report['exit_code']}" if report.get("exit_code") is not None else "",
        f"on {settings['provider']}" if settings.get("provider") else "",
        f"commit {commit[:12]}" if (commit := job.get("commit")) else "",
        job.get("image") or "",
    ]
    yield f'<header><h1 class="{heading.tone}">{heading.title}</h1>'
    yield f"<p>{text(' · '.join(filter(None, facts)))}</p>"
    if job.get("args"):
        yield f"<p><code>pytest {text(shlex.join(job['args'])[:1000])}</code></p>"
    yield '</header><div class="cards">'
    cards = [(f"{n:,}", name, name.split()[0]) for name, n in outcome_counts(report).items()]
    if report.get("exit_code") is not None:
        machines = count(len(report.get("machines") or ()), "machine")
        cards.append((format_duration(report.get("duration_s") or 0), "from start to end", ""))
        cards.append((cost(report, report.get("cost_usd")), f"for {machines}", ""))
    for figure, caption, tone in cards:
        yield f'<div><b class="{tone}">{figure}</b>{caption}</div>'
    yield "</div>"
    for problem in report.get("problems") or ():
        yield f'<pre class="problem">{text(problem[:_LONGEST_DETAILS])}</pre>'


def as_page(report: Report) -> str:
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{verdict(report).title} · remote GPU run</title>",
        f"<style>{_asset('page.css')}</style></head><body><main>",
        *_header(report),
        *timeline(report),
        *spending_chart(report),
        "<noscript><p>The lists of tests need JavaScript.</p></noscript></main>",
        f'<script type="application/json" id="data">{_data(report)}</script>',
        f"<script>{script}</script></body></html>\n",
    ]
    return "\n".join(parts)
