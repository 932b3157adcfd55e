from types import SimpleNamespace

from vllm_collectors.devices.sharing import SharedKernelLog, SharedNvml

XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=python3, GPU has fallen off the bus."


def test_every_server_gets_the_kernels_lines_that_matter_once():
    shared = SharedKernelLog(SimpleNamespace(absence=None, take=lambda: ["eth0: link is up", XID]))
    shares = [shared.share(0), shared.share(0)]
    assert list(shared.collect()) == []
    assert [each.take() for each in (*shares, shares[0], shared.share(0))] == [[XID], [XID], [], []]


def test_a_server_that_does_not_read_holds_up_no_other_and_keeps_the_latest_readings():
    shared, numbers = SharedNvml(), iter(range(1000))
    shared.link = SimpleNamespace(is_running=True, ask_for_report=list, receive=lambda _: [{"number": next(numbers)}])
    stuck, keen = shared.share(), shared.share()
    for number in range(1000):
        assert list(shared.collect()) == []
        assert keen.receive(0) == [{"number": number}]
    assert [each["number"] for each in stuck.receive(0)] == list(range(744, 1000))
