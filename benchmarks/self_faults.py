"""Measures how the watchdog answers through faults against itself, and fails if a figure misses its target.

It runs `tests/self_faults` with each fault at its full length. Arguments go to pytest.

python -m benchmarks.self_faults [-k flood]
"""

import os
import re
import sys

import pytest

TARGETS = {"slowest answer": 1.0, "memory grew": 64.0}  # seconds and MiB, as the tests print them


class Figures:
    """A pytest plugin that collects what each test printed."""

    def __init__(self) -> None:
        self.printed: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.printed[report.nodeid] = report.capstdout

    def misses(self) -> list[str]:
        return [
            f"{test}: {name} is {figure}, and the target is below {target:g}"
            for test, text in self.printed.items()
            for name, target in TARGETS.items()
            for figure in re.findall(rf"^{name}: (-?[\d.]+)", text, re.MULTILINE)
            if float(figure) >= target
        ]


def main() -> None:
    os.environ["REAL_TIME"] = "1"
    figures = Figures()
    status = pytest.main(["tests/self_faults", "--quiet", "--timeout=300", *sys.argv[1:]], plugins=[figures])
    for test, text in figures.printed.items():
        print(test.partition("::")[2], *text.splitlines(), sep="\n    ")
    sys.exit(status or "\n".join(figures.misses()) or 0)


if __name__ == "__main__":
    main()
