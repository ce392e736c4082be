import re
from xml.etree import ElementTree

import pytest
import torch

from dawn_dist.artifacts.store import Store
from tests.scheduler.test_graph import Waves, drive, model

NASTY = "<b>|*\x1b"


def custom_op(name):
    op = torch.library.custom_op(f"triaged::{name}", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    return op


COMMON, RARE = custom_op("common"), custom_op("rare")


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = Store.create(str(tmp_path / "store"))
    waves = {"fine": torch.cos, "one": COMMON, NASTY: lambda x: COMMON(x * 2), "both": lambda x: RARE(COMMON(x))}
    drive(store, *(model(store, Waves(wave), name) for name, wave in waves.items()), to="linalg")
    return store


def test_failures_are_grouped_known_and_written_out(dawn, tmp_path):
    found = dawn("triage --json", status=1)
    assert [(group["kind"], len(group["jobs"])) for group in found["groups"]] == [
        ("unsupported", 2),
        ("unsupported", 1),
    ]
    ranked = [(op["name"].split(".")[1], len(op["blocks"]), op["alone"]) for op in found["missing_ops"]]
    assert ranked == [("common", 3, 2), ("rare", 1, 0)]
    assert "\x1b" not in dawn("triage", status=1)

    assert "0 changes" in dawn("triage --expect known.toml --update")
    known = tmp_path / "known.toml"
    lines = [line for line in known.read_text().splitlines() if not line.startswith(("one", "both"))]
    known.write_text("\n".join([*lines, 'both = "crash"', 'fine = "refused"', 'absent = "refused"']))
    found = dawn("triage --expect known.toml --junit run.xml --markdown run.md --json", status=1)
    changes = {each["model"]: (bool(each["expected"]), bool(each["found"])) for each in found["surprises"]}
    assert changes == {"fine": (True, False), "one": (False, True), "both": (True, True)}
    (suite,) = ElementTree.parse(tmp_path / "run.xml").getroot()
    assert {case.get("name").strip(): case[0].tag for case in suite} == dict.fromkeys(changes, "failure") | {
        "<b>|*": "skipped"
    }
    assert r"| \<b\>\|\*  | cpu | failed |" in (tmp_path / "run.md").read_text()

    comments = "# Ask Ann before you edit this.", 'absent = "refused"  # until Monday'
    known.write_text(f"{comments[0]}\n" + known.read_text().replace('absent = "refused"', comments[1]))
    known.chmod(0o640)
    assert "0 changes" in dawn("triage --expect known.toml --update")
    assert (set(comments) <= set(known.read_text().splitlines()), known.stat().st_mode & 0o777) == (True, 0o640)
    known.write_text(re.sub(r", [\w.]*rare[\w.]*", "", known.read_text()))
    assert [each["model"] for each in dawn("triage --expect known.toml --json", status=1)["surprises"]] == ["both"]

    known.write_text("one = " + "[" * 5000 + "]" * 5000)
    assert "more than 32 deep" in dawn("triage --expect known.toml", status=2)
    known.write_text("one = 3")
    assert "a table for each target" in dawn("triage --expect known.toml", status=2)
