"""What programs can depend on, read from this checkout. Usage: python -m tests.releases.surface >FILE.json"""

import json
import re
import tempfile
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from tests.deploy.rendering import CHART
from tests.support.programs import StandIn, Watchdog
from tests.support.waiting import wait_for
from vllm_watchdog.cli import app
from vllm_watchdog.storage.bundle import Manifest
from vllm_watchdog.storage.state_folder import Record
from vllm_watchdog.verdict import Verdict

ROUTES = (
    "/",
    "/metrics",
    "/healthz",
    "/status",
    "/report",
    "/report?anonymize=true",
    "/dump",
    "/dump?anonymize=true",
    "/incidents",
    "/incidents/{id}/dump",
    "/incidents/{id}/dump?anonymize=true",
    "/observations",
    "/observations?sample=True&stall=&output_age=1.5",
)


def commands():
    return {
        name: sorted(word for option in command.params for word in option.opts)
        for name, command in app.commands.items()
    }


def json_schemas():
    shapes = {"verdict": Verdict, "record": Record, "manifest": Manifest}
    return {name: without_prose(TypeAdapter(shape).json_schema()) for name, shape in shapes.items()}


def without_prose(schema):
    if not isinstance(schema, dict):
        return schema
    kept = (key for key in schema if not (key in ("title", "description") and isinstance(schema[key], str)))
    return {key: without_prose(schema[key]) for key in kept}


def chart():
    def flat(values, prefix=""):
        for key, value in values.items():
            yield from flat(value, f"{prefix}{key}.") if value and isinstance(value, dict) else [(prefix + key, value)]

    templates = "".join(path.read_text() for path in CHART.glob("templates/*.tpl"))
    return {
        "values": dict(flat(yaml.safe_load((CHART / "values.yaml").read_text()))),
        "templates": sorted(re.findall(r'define "([^"]+)"', templates)),
        "alerts": sorted(re.findall(r"alert: (\w+)", (CHART / "files/alerts.yaml").read_text())),
    }


def during_a_hang(folder):
    with StandIn(folder / "server") as server, Watchdog(folder, "--pid", server.pid, "--stall-after", "3s") as watchdog:
        watchdog.reaches("idle")
        (server.faults / "rank1").touch()
        server.generate()
        identity = watchdog.reaches("stalled")["incident"]["id"]
        line = wait_for(lambda: re.search(r"^\{.*\}$", watchdog.output(), re.MULTILINE), "the incident's line")
        answers = {route: watchdog.get(route.format(id=identity)).raise_for_status() for route in ROUTES}
        samples = [s for family in text_string_to_metric_families(answers["/metrics"].text) for s in family.samples]
        return {
            "routes": {route: answer.headers["content-type"] for route, answer in answers.items()},
            "metrics": {sample.name: sorted(sample.labels) for sample in samples},
            "collectors": sorted(sample.labels["collector"] for sample in samples if "collector" in sample.labels),
            "incident_line": sorted(json.loads(line[0])),
            "bundle_files": sorted({name.partition("/")[0] for name in watchdog.dump()}),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        parts = {"commands": commands(), "schemas": json_schemas(), "chart": chart(), **during_a_hang(Path(name))}
    print(json.dumps(parts, indent=1, sort_keys=True))
