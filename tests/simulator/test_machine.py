"""Models are compiled as kernels need them, into libraries that share one state."""

import io

from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_RELOC_TYPE_AARCH64, ENUM_RELOC_TYPE_x64

from dawn_dist.runtime import host
from dawn_dist.simulator.machine import Machine


def test_every_model_compiles_and_may_lie_at_any_distance_from_the_state(monkeypatch):
    machine, binaries, link = Machine(), [], Machine._link
    monkeypatch.setattr(
        Machine, "_link", lambda self, binary, *rest: binaries.append(binary) or link(self, binary, *rest)
    )
    machine.load("", set(), [])
    machine.load("", machine.declarations.keys(), [])
    _, _, later_models, _ = binaries
    types = ENUM_RELOC_TYPE_x64 if host.architecture() == "x86_64" else ENUM_RELOC_TYPE_AARCH64
    names, elf = {number: name for name, number in types.items()}, ELFFile(io.BytesIO(later_models))
    symbols = elf.get_section_by_name(".symtab")
    to_state = {
        names[each["r_info_type"]]
        for each in elf.get_section_by_name(".rela.text").iter_relocations()
        if symbols.get_symbol(each["r_info_sym"]).name in ("thread", "epoch", "orderings", "sim.value")
    }
    assert to_state
    assert all("GOT" in name for name in to_state)
