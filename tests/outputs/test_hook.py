import json
import shlex
import signal
import sys
from dataclasses import replace

import psutil
import pytest

from tests.evidence.captures import hang
from tests.support.programs import bundle_files, cli
from tests.support.waiting import wait_for
from vllm_watchdog.diagnosis.outcome import Change, Event, Outcome
from vllm_watchdog.evidence.pending_capture import LogEnds, PendingCapture
from vllm_watchdog.outputs.hook import IncidentHook
from vllm_watchdog.outputs.saver import Saver
from vllm_watchdog.storage.state_folder import Author, Record, Server
from vllm_watchdog.storage.store import Store
from vllm_watchdog.verdict import Confidence, Culprit, Happening, Incident, Kind, Occurrence, State, Verdict

INCIDENT = Incident(
    id="one", fingerprint="f", kind=Kind.ENGINE_STALL, phase=None, confidence=Confidence.LIKELY, summary="Stuck."
)


def run(command, folder, *changes, seconds=60):
    """Each change is an event and an incident."""
    archive = Store(folder, Author("watch")).open(Server())
    saver = Saver(archive, lambda: PendingCapture(hang(), LogEnds(), LogEnds()))
    hook = IncidentHook(command, seconds, archive, saver.has_saves_to_come)
    for event, incident in changes:
        verdict = Verdict(state=State.STALLED, summary="", incident=incident)
        for output in (saver, hook):
            output.publish(Outcome(at=1, verdict=verdict, changes=(Change(event, incident, verdict.state),)))
        wait_for(lambda: hook.has_shipped_its_findings, "the command")
    return hook


def test_it_runs_once_for_an_incident_and_again_when_the_culprit_is_known(tmp_path):
    folder, named = tmp_path / "a name; with $signs", replace(INCIDENT, culprit=Culprit(rank=0))
    details = "$VLLM_WATCHDOG_INCIDENT_ID $VLLM_WATCHDOG_INCIDENT_KIND [$VLLM_WATCHDOG_INCIDENT_RANK]"
    changes = [(Event.OPENED, INCIDENT), (Event.SERVER_CHANGED, INCIDENT), (Event.CHANGED, named)]
    hook = run(f"""sh -c 'test -s "$0" && echo "{details}" >>"$0.said"'""", folder, *changes)
    assert (folder / "incidents/one.tar.gz.said").read_text().splitlines() == [
        "one engine_stall []",
        "one engine_stall [0]",
    ]
    assert hook.failures == 0


@pytest.mark.parametrize(
    ("command", "complaint"), [("false", "ended with status 1"), ("/no/such/program", "could not be started")]
)
def test_a_failure_is_counted_and_the_next_incident_is_still_handed_over(tmp_path, caplog, command, complaint):
    assert run(command, tmp_path, *((Event.OPENED, replace(INCIDENT, id=name)) for name in "ab")).failures == 2
    assert complaint in caplog.text


def test_at_its_deadline_the_command_is_killed_with_its_children(tmp_path, caplog):
    run("""sh -c 'sleep 600 & echo $! >"$0.pid"; wait'""", tmp_path, (Event.OPENED, INCIDENT), seconds=2)
    assert "was killed after 2 s" in caplog.text

    def has_ended():
        try:
            return (
                psutil.Process(int((tmp_path / "incidents/one.tar.gz.pid").read_text())).status()
                == psutil.STATUS_ZOMBIE
            )
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, "the command's child to end")


def test_a_command_with_an_open_quote_is_refused_at_the_start(server):
    done = cli("watch", "--pid", server.pid, "--on-incident", "cp 'a")
    assert done.returncode == 2
    assert "Check its quotes" in done.stderr


def test_sigterm_waits_for_the_command_and_prints_the_open_incidents_report(tmp_path, server, watch):
    script = f"import shutil, sys, time; time.sleep(2); shutil.copy(sys.argv[1], {str(tmp_path / 'shipped')!r})"
    watchdog = watch(server, "--stall-after", "4s", "--on-incident", shlex.join([sys.executable, "-c", script]))
    (server.faults / "rank1").touch()
    server.generate()
    incident = watchdog.reaches("stalled")["incident"]
    watchdog.process.send_signal(signal.SIGTERM)
    assert watchdog.process.wait(60) == 0
    shipped = bundle_files((tmp_path / "shipped").read_bytes())
    assert json.loads(shipped["verdict.json"])["incident"]["id"] == incident["id"]
    [line] = (json.loads(line) for line in watchdog.output().splitlines() if line.startswith("{"))
    assert (line["event"], line["id"], line["culprit"]["rank"]) == ("incident", incident["id"], 1)
    assert f"Bundle: {watchdog.saved_bundle()}" in watchdog.output()


@pytest.mark.parametrize("ending", ["the last save", "its end", "the watchdog's exit"])
def test_it_gets_the_final_bundle_once_with_what_came_late(tmp_path, ending):
    archive, capture = Store(tmp_path, Author("watch")).open(Server()), hang()
    saver = Saver(archive, lambda: PendingCapture(capture, LogEnds(), LogEnds()), prints_report=False)
    count = 'tar -xzOf "$0" capture.json | grep -c "the traceback"'
    command = f"""sh -c 'echo $VLLM_WATCHDOG_INCIDENT_EVENT $({count}) >>"$0.said"'"""
    hook = IncidentHook(command, 60, archive, saver.has_saves_to_come)

    def publish(at, *events, incident=INCIDENT):
        changes = tuple(Change(event, INCIDENT, State.CRASHED) for event in events)
        for output in (saver, hook):
            output.publish(
                Outcome(at=at, verdict=Verdict(state=State.CRASHED, summary="", incident=incident), changes=changes)
            )

    publish(0, Event.OPENED)
    wait_for(lambda: hook.has_shipped_its_findings, "the first run")
    capture = replace(capture, attachments={"late.txt": "the traceback"})
    publish(1)
    if ending == "the last save":
        for at in range(2, 40):
            publish(at)
    elif ending == "its end":
        publish(2, Event.RESOLVED, incident=None)
    said = tmp_path / "incidents/one.tar.gz.said"
    if ending != "the watchdog's exit":
        wait_for(lambda: "final" in said.read_text(), "the final run")
    saver.finish()
    hook.finish()
    assert said.read_text().splitlines() == ["opened 0", "final 1"]


def test_after_a_restart_of_the_watchdog_an_exit_gives_a_new_bundle_and_the_first_is_kept(tmp_path):
    run("true", tmp_path, (Event.OPENED, INCIDENT))
    bundle, first = tmp_path / "incidents/one.tar.gz", tmp_path / "incidents/one.first.tar.gz"
    saved = bundle.read_bytes()
    archive = Store(tmp_path, Author("watch")).open(Server())
    later = PendingCapture(replace(hang(), attachments={"late.txt": "the traceback"}), LogEnds(), LogEnds())
    for history in ((), (Happening(5, Occurrence.EXITED, "Killed."),)):
        assert (bundle.read_bytes(), first.exists()) == (saved, False)
        archive.keep(Record(incident=replace(INCIDENT, history=history), state=State.CRASHED), later)
        archive.flush(60)
    assert (first.read_bytes(), archive.own_bundle("one")) == (saved, bundle)
    assert "attachments/late.txt" in bundle_files(bundle.read_bytes())
