"""How the settings and the descriptors pass from the command to the supervisor, and on to the watcher."""

SETTINGS_VARIABLE = "_VLLM_WATCHDOG_SETTINGS"
SOCKET_VARIABLE = "_VLLM_WATCHDOG_SOCKET"
CONTROL_FD, LISTEN_FD, OUTPUT_FD = 3, 4, 5
