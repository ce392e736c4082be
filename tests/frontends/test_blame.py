"""Whose exception it is, when one passes through both the user's code and Dawn's."""

import json

import pytest
import torch

from dawn_dist import quantities
from dawn_dist.artifacts.records import Failure, Status
from dawn_dist.artifacts.runs import Job, State
from dawn_dist.errors import FaultError, StageError
from dawn_dist.frontends import blame
from dawn_dist.inspect import runs, triage
from dawn_dist.scheduler.process import child

OWN = f"{blame._PACKAGE}/frontends/planted.py"


def raised(line, file=OWN, given=False, **names):
    """What comes of `line`, were it within `blamed` in that file."""
    text = f"with blamed('importing', 'import-graph', given={given}):\n    {line}"
    with pytest.raises(StageError) as caught:
        exec(compile(text, file, "exec"), {"blamed": blame.blamed, **names})
    return caught.value


def kind(error):
    answer = child._explain(error)
    failure = Failure("import", answer.message, answer.step, unexpected=answer.unexpected)
    return triage.kind(runs.result(Job("net", "cpu", Status.FAILED, failure=failure), State.FINISHED))


@pytest.mark.parametrize("line", ["{}['shape']", "None.shape", "assert False", "a, b = [1]", "len()"])
def test_a_slip_in_dawns_own_code_is_a_fault_in_dawn(line):
    error = raised(line)
    assert kind(error) is triage.Kind.FAULT
    assert "importing met a fault in Dawn at dawn_dist/frontends/planted.py:2" in str(error)


def test_it_is_so_too_where_a_library_calls_back_into_dawn_for_the_users_code():
    hook = eval(compile("lambda _: {}['shape']", OWN, "eval"))

    def forward():
        return pytest.MonkeyPatch().setattr(Hooked(), "field", 1)

    class Hooked:
        field = property(hook)

    assert isinstance(raised("forward()", forward=forward), FaultError)


def test_what_the_user_a_library_or_the_machine_raises_is_a_refusal():
    errors = [
        raised("forward()", forward=lambda: 1 / 0),
        raised("forward()", forward=lambda: quantities.parse_seconds(None)),
        raised("forward()", forward=lambda missing: missing, given=True),
        raised("loads('{')", loads=json.loads),
        raised("open('/no/such/file')"),
        raised("tensor.view(5)", tensor=torch.ones(3)),
    ]
    assert [kind(error) for error in errors] == [triage.Kind.REFUSED] * 6
    assert f"failed at {__file__}:" in str(errors[0])
