"""How often the main sources are read, and so for how long what they give is current. All are in seconds."""

TABLE_INTERVAL = 1.0
CALM_TABLE_INTERVAL = 2.0  # while the server is idle, or its output flows
# Of log files, and of what the collectors have sent. Each look wakes a thread, which is most of what it costs.
POLL_INTERVAL = 0.5
CALM_POLL_INTERVAL = 1.0
PROBE_INTERVAL = 2.0
# These two apply while /proc would show any change at once. Each probe is a line in vLLM's access log.
FLOWING_PROBE_INTERVAL = 4.0
IDLE_PROBE_INTERVAL = 15.0
PEER_INTERVAL = 2.0
URGENT_INTERVAL = 1.0  # of the port, the peers and the GPUs, on suspicion
STACK_INTERVAL = 5.0  # the slowest, for a process that is starting or in doubt
BLOCKER_INTERVAL = 3.0


def _lasts(interval: float) -> float:
    """A reading is current until the next but one is due, and the loop has had time to take that in."""
    return 2 * interval + CALM_TABLE_INTERVAL


TABLE_LASTS = _lasts(TABLE_INTERVAL)
CALM_TABLE_LASTS = _lasts(CALM_TABLE_INTERVAL)
PROBE_LASTS = _lasts(PROBE_INTERVAL)
IDLE_PROBE_LASTS = IDLE_PROBE_INTERVAL + PROBE_LASTS
PEER_LASTS = _lasts(PEER_INTERVAL)
PEER_IS_LOST_AFTER = 2 * PEER_LASTS
DEVICE_LASTS = _lasts(URGENT_INTERVAL)
STACK_LASTS = _lasts(STACK_INTERVAL)
BLOCKER_LASTS = _lasts(BLOCKER_INTERVAL)
FIRST_LOOK = max(CALM_TABLE_LASTS, PROBE_LASTS)  # by then every source has been read once
ONE_TABLE = 1.5 * TABLE_INTERVAL  # two times that are closer than this are in the same table, or the next
LOOP_LAG = CALM_TABLE_INTERVAL + CALM_POLL_INTERVAL  # the longest that news waits for a step
