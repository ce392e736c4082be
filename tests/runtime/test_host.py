import os

import pytest

from dawn_dist.errors import UsageError
from dawn_dist.runtime import host

V2, V1 = "0::/pod/box\n", "3:cpuset:/other\n2:cpu,cpuacct:/box\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, None),
        (V2, {"pod/box/cpu.max": "250000 100000"}, 2),
        (V2, {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "300000 100000"}, 3),
        (V2, {"cpu.max": "5000 100000"}, 1),
        (V2, {"pod/box/cpu.max": "nonsense"}, None),
        (V1, {"cpu/box/cpu.cfs_quota_us": "400000", "cpu/box/cpu.cfs_period_us": "100000"}, 4),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        (V1, {"cpuacct,cpu/box/cpu.cfs_quota_us": "150000", "cpuacct,cpu/box/cpu.cfs_period_us": "100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, groups, files, expected):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.cpu_quota(tmp_path) == expected


def test_threads_follow_the_argument_then_the_environment_then_affinity(monkeypatch):
    monkeypatch.delenv("DAWN_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert host.threads() == 1
        monkeypatch.setenv("DAWN_THREADS", "7")
        assert (host.threads(), host.threads(3)) == (7, 3)
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("value", [0, -2, 1.5, "many", 10**6])
def test_a_bad_thread_count_is_refused(monkeypatch, value):
    with pytest.raises(UsageError, match="threads must be a whole number"):
        host.threads(value)
    monkeypatch.setenv("DAWN_THREADS", str(value))
    with pytest.raises(UsageError, match="DAWN_THREADS must be a whole number"):
        host.threads()
