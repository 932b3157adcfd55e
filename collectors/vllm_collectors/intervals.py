"""How often the main sources are read, in seconds. The rules' patience is measured in these."""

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
URGENT_INTERVAL = 1.0  # of the port and the peers, on suspicion
