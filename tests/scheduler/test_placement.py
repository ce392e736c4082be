import asyncio

import pytest

from dawn_dist.runtime.host import SIMULATOR
from dawn_dist.scheduler.cluster import placement
from dawn_dist.scheduler.cluster.node_probe import Device, Machine
from dawn_dist.scheduler.cluster.placement import ACCELERATOR, CPU, Needs, Node
from dawn_dist.scheduler.cluster.slots import Slots
from dawn_dist.targets import registry

V3, V4, ARM, H100, MI250 = (
    registry.resolve(name, "", ())
    for name in ("cpu:x86-64-v3", "cpu:x86-64-v4", "cpu:aarch64", "cuda:sm_90", "rocm:mi250")
)


def node(name, cpus=8, gpus=0, label=None):
    return Node(name, name, cpus, gpus, 1 << 34, {ACCELERATOR: label} if label else {})


def machine(target, processor, threads=64):
    return Machine(target.triple.partition("-")[0], frozenset(target.features), processor, threads)


MACHINES = [
    (node("old"), machine(V3, "Zen 2")),
    (node("old-too"), machine(V3, "Zen 2")),
    (node("small", cpus=4), machine(V4, "Zen 5", threads=2)),
    (node("gpu", cpus=32, gpus=8), machine(V4, "Zen 4")),
]


@pytest.mark.parametrize("order", [1, -1])
def test_a_cpu_is_timed_on_alike_nodes_that_have_its_features_with_their_cores_reserved(order):
    for_v3, for_v4, for_arm = (placement.among_cpus(target, MACHINES[::order]) for target in (V3, V4, ARM))
    assert (for_v3.hardware, for_v3.needs) == ("Zen 2, 8 threads", Needs(cpus=8, nodes=frozenset({"old", "old-too"})))
    assert (for_v4.needs, for_v4.hints) == (Needs(cpus=2, nodes=frozenset({"small"})), {"threads": "2"})
    assert (for_arm.hardware, "aarch64" in for_arm.reason) == (None, True)


def test_a_gpu_is_chosen_by_what_answers_and_not_by_its_label():
    liar = node("liar", gpus=1, label="H100"), Device(refusal="no driver")
    modest = node("modest", gpus=1), Device("NVIDIA H100")
    site = placement.among_gpus(H100, [liar, modest])
    assert (site.hardware, site.needs) == ("NVIDIA H100", Needs(cpus=1, gpus=1, nodes=frozenset({"modest"})))
    site = placement.among_gpus(H100, [liar])
    assert (site.hardware, site.needs, site.hints) == (SIMULATOR, Needs(), {"device": "simulator"})
    assert "liar is labelled H100, but says: no driver" in site.reason
    assert "liar" not in placement.among_gpus(MI250, [liar]).reason


def test_an_autoscaler_is_asked_by_labels_that_ray_knows():
    from ray.util.accelerators import accelerators

    assert accelerators.NVIDIA_H100 in placement.summons(H100).labels[ACCELERATOR]
    assert accelerators.AMD_INSTINCT_MI250 in placement.summons(MI250).labels[ACCELERATOR]
    assert placement.summons(V3).labels == {CPU: ("x86-64-v4", "x86-64-v3")}


def test_slots_are_given_in_order_and_follow_their_size():
    async def main():
        size, inside, leave = [1], [], asyncio.Event()
        slots = Slots(lambda: size[0])

        async def enter(number):
            async with slots.taken():
                inside.append(number)
                await leave.wait()

        tasks = [asyncio.create_task(enter(number)) for number in range(5)]
        await asyncio.sleep(0)
        assert inside == [0]
        tasks[1].cancel()
        size[0] = 3
        slots.admit()
        await asyncio.sleep(0)
        assert inside == [0, 2, 3]
        leave.set()
        await asyncio.wait(tasks)
        assert inside == [0, 2, 3, 4]

    asyncio.run(main())
