"""Retakes the docs' example report and screenshot from a real hang. Usage: python -m tests.real.examples"""

import tempfile
from pathlib import Path

from tests.real.vllm import Vllm
from tests.reports.browser import Browser
from tests.support.programs import Watchdog

DOCS = Path(__file__).parents[2] / "docs"


def retake(folder):
    with (
        Vllm(folder / "vllm") as server,
        Watchdog(folder / "dog", "--pid", server.pid, "--node-name", "node-a") as watchdog,
        server.wait_until_ready().load(),
    ):
        watchdog.reaches("serving")
        with server.fault("rank1"):
            watchdog.reaches("stalled")
            (DOCS / "example-report.md").write_text(watchdog.get("/report?anonymize=true").text)
            with Browser(folder / "browser") as browser:
                browser.open(watchdog.url)
                stacks = "document.querySelector('.branch').closest('section')"
                height = browser.evaluate(f"{stacks}.getBoundingClientRect().bottom + 8")
                browser.screenshot(DOCS / "images/hang.png", height)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        retake(Path(name))
