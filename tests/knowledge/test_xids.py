import pytest

from tests.logs.reading import engine_start, started, verdict_of, worker_dies
from vllm_watchdog.knowledge.xids import meaning_of


def xid(code, text="pid=9, name=python3", device="PCI:0000:3b:00"):
    return f"[812.000001] NVRM: Xid ({device}): {code}, {text}"


@pytest.mark.parametrize(
    "code", [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, *range(144, 151), 155, 156, 158]
)
def test_a_broken_gpu_is_a_hardware_fault_for_all_its_users_live_and_in_a_log(code):
    meaning = meaning_of(code)
    assert (meaning.kind, meaning.is_fatal, meaning.is_contained) == ("hardware_fault", True, False)
    assert verdict_of([*started(), xid(code)]).incident.kind == "hardware_fault"


@pytest.mark.parametrize(
    ("code", "kind", "is_fatal", "is_contained"),
    [
        (13, "illegal_memory_access", True, True),
        (31, "illegal_memory_access", True, True),
        (94, "hardware_fault", True, True),
        (109, "device_error", True, True),
        (43, "device_error", False, True),
        (154, "hardware_fault", False, False),
    ],
)
def test_the_milder_xids(code, kind, is_fatal, is_contained):
    meaning = meaning_of(code)
    assert (meaning.kind, meaning.is_fatal, meaning.is_contained) == (kind, is_fatal, is_contained)
    assert verdict_of([xid(code)]).incident.kind == kind


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (45, ""),
        (63, ""),
        (92, ""),
        (9999, ""),
        (145, "RLW_REMAP Nonfatal XC0 i0 Link 00"),
        (154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"),
    ],
)
def test_an_informational_xid_means_nothing(code, text):
    assert meaning_of(code, text) is None
    assert verdict_of([xid(code, text)]).incident is None


def test_falling_off_the_bus_is_the_worst():
    assert max(filter(meaning_of, range(200)), key=lambda code: meaning_of(code).severity) == 79


def test_a_firmware_timeout_names_no_bystander():
    assert not meaning_of(119).names_process
    assert meaning_of(119).advice[0].startswith("Xid 119 names")
    joined = "(Worker pid=9) INFO 01-02 03:00:00 [parallel_state.py:1] world_size=2 rank=1 local_rank=1"
    assert verdict_of([joined, *started(), xid(119)]).incident.culprit is None
    assert verdict_of([joined, *started(), xid(48)]).incident.culprit.rank == 1


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (79, "xid-fell-off-bus"),
        (48, "xid-memory"),
        (74, "xid-nvlink"),
        (120, "xid-firmware"),
        (13, "xid-page-fault"),
        (109, "xid-channel"),
    ],
)
def test_the_ids_in_fingerprints_stay_and_mig_is_read(code, cause):
    assert verdict_of([xid(code, device="PCI:0000:01:00 GPU-I:05 GPU-CI:00")]).incident.cause == cause


@pytest.mark.parametrize(("mild", "worst"), [(13, 79), (119, 79), (94, 95), (43, 31), (94, 119)])
@pytest.mark.parametrize("after", [[], worker_dies(1)], ids=["alone", "before a death"])
def test_the_worst_xid_in_a_log_wins_in_either_order(mild, worst, after):
    for codes in ((mild, worst), (worst, mild)):
        assert f"): {worst}," in verdict_of([*engine_start(), *map(xid, codes), *after]).incident.evidence[0].text
