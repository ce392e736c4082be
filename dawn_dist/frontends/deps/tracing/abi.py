"""The numbers that differ between processors, and the seccomp filter that stops a process at the calls that matter."""

import struct
from typing import NamedTuple

# Each call that takes a path, lists a folder or names a peer, and each that would hide later ones.
_NUMBERS = {
    "open": (2, None), "creat": (85, None), "openat": (257, 56), "openat2": (437, 437),
    "stat": (4, None), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291),
    "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439),
    "readlink": (89, None), "readlinkat": (267, 78), "chdir": (80, 49),
    "getxattr": (191, 8), "lgetxattr": (192, 9), "listxattr": (194, 11), "llistxattr": (195, 12),
    "getdents": (78, None), "getdents64": (217, 61), "execve": (59, 221), "execveat": (322, 281),
    "mkdir": (83, None), "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33), "truncate": (76, 45),
    "rmdir": (84, None), "unlink": (87, None), "unlinkat": (263, 35),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "link": (86, None), "linkat": (265, 37), "symlink": (88, None), "symlinkat": (266, 36),
    "bind": (49, 200), "connect": (42, 203), "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269),
    "io_uring_setup": (425, 425), "open_by_handle_at": (304, 265), "setns": (308, 268),
    "chroot": (161, 51), "pivot_root": (155, 41), "mount": (165, 40), "move_mount": (429, 429),
}  # fmt: skip
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _TRACE = 0x7FFF0000, 0x7FF00000
_X32 = 0x40000000
"""Marks the numbers of x86-64's second calling convention."""


class Abi(NamedTuple):
    audit_arch: int
    calls: dict[int, str]
    seccomp: int
    """The number of the `seccomp` system call."""
    breakpoint: bytes
    breakpoint_skip: int
    """How far past a breakpoint the program counter is when it has trapped."""
    pc: int
    argument: int
    result: int
    sp: int
    link: int | None
    """These five are places in `NT_PRSTATUS`. Without a link register, the return address is on the stack."""

    def filter(self) -> bytes:
        """In classic BPF. A call in another convention stops too, so that the tracer can say that it lost track."""
        count = len(self.calls)
        program = [
            (_LOAD, 0, 0, 4),
            (_IF_EQUAL, 0, count + 3, self.audit_arch),
            (_LOAD, 0, 0, 0),
            (_IF_AT_LEAST, count + 1, 0, _X32),
            *((_IF_EQUAL, count - place, 0, number) for place, number in enumerate(self.calls)),
            (_RETURN, 0, 0, _ALLOW),
            (_RETURN, 0, 0, _TRACE),
        ]
        return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _calls(column: int) -> dict[int, str]:
    return {number: name for name, row in _NUMBERS.items() if (number := row[column]) is not None}


ABIS = {
    "x86_64": Abi(0xC000003E, _calls(0), 317, b"\xcc", 1, pc=16, argument=14, result=10, sp=19, link=None),
    "aarch64": Abi(0xC00000B7, _calls(1), 277, b"\x00\x00\x20\xd4", 0, pc=32, argument=0, result=0, sp=31, link=30),
}
