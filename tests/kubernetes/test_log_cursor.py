from hypothesis import given
from hypothesis import strategies as st

from vllm_collectors.kubernetes.log_cursor import MAX_LINE_BYTES, LogCursor


def stamped(tenths, text):
    return f"2026-01-01T00:{tenths // 600:02}:{tenths % 600 // 10:02}.{tenths % 10}Z {text}\n".encode()


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 2)), max_size=40), st.lists(st.integers(0, 1500)))
def test_however_connections_are_cut_each_line_comes_once(steps, cuts):
    """Stamps repeat, and within a second they can be out of order, as stdout's and stderr's are."""
    now, log = 0, []
    for number, (step, earlier) in enumerate(steps):
        now += step
        log.append((now - min(earlier, now % 10), number))
    cursor, got = LogCursor(), []
    for cut in [*cuts, None]:
        since = (cursor.since_time() or "").removesuffix("Z").encode()
        answer = b"".join(line for each in log if (line := stamped(*each)) >= since)
        cursor.begin_answer()
        got += cursor.feed(answer[:cut])
        got += cursor.finish(is_whole=False)
    assert [int(line.text) for line in got] == list(range(len(log)))


def test_a_stamp_may_have_an_offset_and_no_fraction():
    first, second = LogCursor().feed(b"2026-01-01T02:00:00+02:00 a\n2026-01-01T00:00:00.5Z b\n")
    assert (second.at - first.at, first.text) == (0.5, b"a\n")


def test_an_endless_line_is_cut_and_the_next_is_whole():
    cursor = LogCursor()
    for piece in (stamped(1, "x")[:-1], *[b"x" * MAX_LINE_BYTES] * 4):
        assert cursor.feed(piece) == []
    long, short = cursor.feed(b"\n" + stamped(2, "next"))
    assert len(long.text) <= MAX_LINE_BYTES
    assert short.text == b"next\n"


def test_the_kubelets_own_error_is_not_a_line_of_the_log():
    cursor = LogCursor()
    assert cursor.feed(b"failed to create fsnotify watcher: too many open files") == []
    assert cursor.finish(is_whole=True) == []
    assert "too many open files" in cursor.complaint
