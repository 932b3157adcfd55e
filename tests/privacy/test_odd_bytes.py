"""A name from the operating system may hold any bytes, and must still be storable as JSON."""

import os
import socket

from hypothesis import example, given, settings
from hypothesis import strategies as st

from vllm_collectors.observations import Attachment, LogChunk, Problem
from vllm_collectors.processes.table import ProcessCollector
from vllm_watchdog.plumbing.codec import from_json, to_json
from vllm_watchdog.privacy.redaction import Redactor


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.binary(max_size=20).map(os.fsdecode))
@example("/mod\udce8les")
def test_any_name_can_be_stored_once_it_has_come_in(name):
    redactor = Redactor()
    chunk, attachment = LogChunk(source=name, data=b""), Attachment(name=name, text="")
    shown = [redactor.line(name), *redactor.argv([name, f"--token={name}"]), chunk.source, attachment.name]
    shown.append(Problem(text=name).text)
    assert from_json(list, to_json(shown)) == shown


def test_a_host_name_with_an_invalid_byte_is_text(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: os.fsdecode(b"h\xe8st"))
    assert ProcessCollector(None, None).latest.host == "h\ufffdst"


def test_a_secret_with_an_invalid_byte_is_removed_from_the_log_that_repeats_it():
    secret = b"open-s\xe8same"
    assert Redactor(secrets=[os.fsdecode(secret)]).line(f"tried {secret.decode(errors='replace')}") == "tried [removed]"
