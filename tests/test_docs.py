"""The manual against the repository: its links lead somewhere, and its settings are all there."""

import re
from pathlib import Path

import pytest

from pytest_remotegpu.cli import main
from pytest_remotegpu.registry import all_settings

TOP = Path(__file__).parents[1]
PAGES = [*sorted(TOP.glob("*.md")), *sorted((TOP / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(TOP)))
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_settings_page_has_each_setting_once():
    cells = re.findall(r"(?m)^\| (`[^|]*) \|", prose(TOP / "docs/settings.md"))
    assert sorted(re.findall("`(.*?)`", " ".join(cells))) == sorted(all_settings())


def test_the_settings_page_marks_the_repeatable_ones():
    cells = re.findall(r"(?m)^\| (`[^|]*) \|", prose(TOP / "docs/settings.md"))
    marked = set(re.findall(r"`([^`]*)` \+", " ".join(cells)))
    assert marked == {name for name, setting in all_settings().items() if setting.repeatable}


def test_the_commands_page_has_each_command_once(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.search(r"{(.*?)}", capsys.readouterr().out)[1].split(",")
    rows = re.findall(r"(?m)^\| `remotegpu (\w+)", prose(TOP / "docs/commands.md"))
    assert sorted(rows) == sorted(commands)
