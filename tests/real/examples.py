"""Retakes the docs' example report and screenshot from a real hang. Usage: python -m tests.real.examples"""

import contextlib
import tempfile
from pathlib import Path

from tests.real.vllm import MODEL, RIG, Vllm
from tests.reports.browser import Browser
from tests.support.programs import Watchdog

DOCS = Path(__file__).parents[2] / "docs"


def retake(folder):
    (folder / "distilgpt2").symlink_to(MODEL)  # the page shows the model's path
    with (
        contextlib.chdir(folder),
        Vllm(folder / "vllm", model="distilgpt2") as server,
        Watchdog(folder / "dog", "--pid", server.pid, "--node-name", "node-a") as watchdog,
        server.wait_until_ready().load(),
    ):
        watchdog.reaches("serving")
        with server.fault("rank1"):
            watchdog.reaches("stalled")
            report = watchdog.get("/report?anonymize=true").text
            (DOCS / "example-report.md").write_text(report.replace(str(RIG), "$VLLM_RIG"))
            with Browser(folder / "browser") as browser:
                browser.open(watchdog.url)
                stacks = "document.querySelector('.branch').closest('section')"
                height = browser.evaluate(f"{stacks}.getBoundingClientRect().bottom + 8")
                browser.screenshot(DOCS / "images/hang.png", height)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        retake(Path(name))
