"""The names in signatures that code depends on. The shipped signatures must have them all; docs/logs.md lists them."""

from enum import StrEnum


class SignatureId(StrEnum):
    ACCESS_LOG = "access-log"
    ARGUMENTS = "arguments"
    BROADCAST_WAIT = "broadcast-wait"
    CHANNEL_CLOSED = "channel-closed"
    ENGINE_START = "engine-start"
    SERVER_VERSION = "server-version"


class Group(StrEnum):
    """Named groups of patterns, which become an event's fields."""

    CACHE = "cache"
    CODE = "code"
    COMMUNICATOR = "communicator"
    COMPLETED = "completed"
    DEFERRED = "deferred"
    ENQUEUED = "enqueued"
    GENERATION = "generation"
    GROUP = "group"
    HEADLESS = "headless"
    INTERFACE = "interface"
    IP = "ip"
    LOCAL = "local"
    MISSING = "missing"
    OWN_DEVICE = "own_device"
    PERCENT = "percent"
    PID = "pid"
    POST = "post"
    PROMPT = "prompt"
    RANK = "rank"
    RUNNING = "running"
    SECONDS = "seconds"
    SEQUENCE = "sequence"
    SERVED = "served"
    SLEEP = "sleep"
    V0 = "v0"
    VERSION = "version"
    WAITING = "waiting"
    WORKER = "worker"
    WORLD = "world"
    XID = "xid"


class Note(StrEnum):
    """Fields that the reader adds to an event by itself."""

    CALL_FAILED = "call_failed"  # the engine told a caller of /collective_rpc so, and carried on
    FOREIGN = "foreign"  # a traceback with no frame of vLLM's
    OUTSIDE_A_STEP = "outside_a_step"  # a worker's traceback, from a call other than a step
    PHASE = "phase"  # start-up or serving, by a traceback's frames
    REFUSED = "refused"  # one request failed


class Marker(StrEnum):
    """What stands for a signature's id in the events that the reader makes by itself."""

    END = "end"
    LIBRARY = "library"  # the first trace of vLLM or its libraries
