from vllm_collectors.devices.broadcast import Broadcast
from vllm_collectors.devices.kernel_log import KernelMessages

XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=python3, GPU has fallen off the bus."


def test_every_server_is_woken_for_the_kernels_lines_that_matter_and_gets_them_once(tmp_path):
    (path := tmp_path / "kmsg").touch()
    messages, woken = KernelMessages(str(path)), []
    servers = [messages.lines.subscribe(lambda number=number: woken.append(number)) for number in range(2)]
    path.write_text(f"6,1,1,-;eth0: link is up\n4,2,1,-;{XID}\n")
    assert list(messages.collect()) == []
    assert [each.take() for each in (*servers, servers[0], messages.lines.subscribe(list))] == [[XID], [XID], [], []]
    assert sorted(woken) == [0, 1]


def test_a_server_that_does_not_read_holds_up_no_other_and_keeps_the_latest_readings():
    readings = Broadcast()
    stuck, keen = readings.subscribe(list), readings.subscribe(list)
    for number in range(1000):
        readings.send(number)
        assert keen.take() == [number]
    assert stuck.take() == list(range(744, 1000))
