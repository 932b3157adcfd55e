import re
from pathlib import Path

import pytest

from vllm_watchdog.config.settings import Settings
from vllm_watchdog.verdict import Activity, State

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_between_pages_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_reference_has_every_option_state_and_activity():
    names = [*(f"--{name.replace('_', '-')}" for name in Settings.model_fields), *State, *Activity]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []


def test_the_reference_has_every_metric(server, watch):
    names = re.findall(r"^# HELP vllm_watchdog_(\w+)", watch(server).get("/metrics").text, re.MULTILINE)
    assert len(names) > 10
    assert [name for name in names if not re.search(rf"^\| `{name}[`{{]", REFERENCE, re.MULTILINE)] == []
