import re
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from vllm_watchdog.errors import WatchdogError
from vllm_watchdog.knowledge.advice import Advice, runbook_text
from vllm_watchdog.knowledge.data_files import FOLDER, load, load_table
from vllm_watchdog.knowledge.frames import Folded, FramePatterns, InStack, InTraceback
from vllm_watchdog.knowledge.names import DOING, Group, Note, SignatureId, Step, hang_kind
from vllm_watchdog.knowledge.signature_files import check_names, load_signatures
from vllm_watchdog.knowledge.xids import XidTable
from vllm_watchdog.verdict import Kind

LOADERS = {
    "xids": lambda path: load(path, TypeAdapter(XidTable)),
    "advice": lambda path: load_table(path, Kind, TypeAdapter(dict[str, Advice])),
    "stack_frames": lambda path: FramePatterns(path, InStack),
    "traceback_frames": lambda path: FramePatterns(path, InTraceback),
    "folded_frames": lambda path: FramePatterns(path, Folded),
}


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("xids", "is_fatal =", "fatal =", "is_fatal: Field required"),
        ("xids", '"hardware_fault"', '"hardware"', "kind: Input should be"),
        ("xids", "[79]", "[79, 13]", "[13] are listed twice"),
        ("xids", "): 79,", "): 78,", "its sample must"),
        ("advice", "[host_oom]", "[host_om]", "host_om: unknown key; host_oom: missing key"),
        ("advice", "page =", "pages =", "engine_stall.pages: Extra inputs"),
        ("stack_frames", "compiling =", "compilng =", "compilng: unknown key; compiling: missing key"),
        ("traceback_frames", '"worker_main*"', '":worker_main"', "fatal.2: String should match"),
        ("folded_frames", "runner =", "# runner =", "runner: missing key"),
    ],
)
def test_a_mistake_is_refused_with_its_file_and_key(tmp_path, name, old, new, reason):
    path = tmp_path / f"{name}.toml"
    path.write_text((FOLDER / path.name).read_text().replace(old, new, 1))
    with pytest.raises(WatchdogError, match=rf"(?s){name}\.toml: .*{re.escape(reason)}"):
        LOADERS[name](path)


@pytest.mark.parametrize(
    ("gone", "reason"), [("channel-closed", "has the id channel-closed"), ("batch-progress", "has the group percent")]
)
def test_a_name_that_the_rules_need_cannot_go_missing(gone, reason):
    with pytest.raises(WatchdogError, match=reason):
        check_names([signature for signature in load_signatures() if signature.id != gone])


def test_the_docs_list_every_reserved_name():
    page = (Path(__file__).parents[2] / "docs/logs.md").read_text().partition("### Reserved names")[2]
    assert [name for name in (*SignatureId, *Group, *Note) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("stack", "meanings"),
    [
        ([("Engine.step", "/vllm/core.py")], {"named", "placed"}),
        ([("step", "/other/core.py")], {"named"}),
        ([("step_twice", "/vllm/core.py")], set()),
        ([("load_weights", "a.py")], {"starred"}),
        ([("Worker.loop", "a.py"), ("Queue.get", "b.py")], {"called"}),
        ([("get", "b.py"), ("loop", "a.py")], set()),
    ],
)
def test_the_language_of_frames(tmp_path, stack, meanings):
    path = tmp_path / "frames.toml"
    path.write_text('named = ["step"]\nplaced = ["step@vllm/"]\nstarred = ["load*"]\ncalled = ["loop>get"]')
    assert FramePatterns(path, ["named", "placed", "starred", "called"]).of_stack(stack) == meanings


def test_each_stage_has_its_kind_of_hang():
    assert {step: hang_kind(step) for step in (None, *Step)} == {
        None: "init_hang",
        "arguments": "init_hang",
        "rendezvous": "init_hang",
        "weights": "weight_load_hang",
        "compile": "compile_hang",
        "warmup": "compile_hang",
        "serve": "init_hang",
    }
    assert len({DOING[step] for step in Step}) == len(Step)


def test_a_later_releases_kind_is_tolerated():
    assert runbook_text(Kind("gremlins")) == ""
