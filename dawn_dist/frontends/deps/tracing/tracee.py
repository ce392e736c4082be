"""A thread that ptrace has stopped: its system call, its registers and its memory."""

import ctypes
import os
import struct
from collections.abc import Iterator

POKETEXT, CONT, GETREGSET, SETREGSET, SETOPTIONS = 4, 7, 0x4204, 0x4205, 0x4200
SEIZE, INTERRUPT, LISTEN, GET_SYSCALL_INFO = 0x4206, 0x4207, 0x4208, 0x420E
_NT_PRSTATUS = 1
_AT_FDCWD = -100
_CHUNK = 512
_SYSCALL_INFO = struct.Struct("4xI16xq6Q")

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes, _ptrace.restype = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p), ctypes.c_long
_info = ctypes.create_string_buffer(_SYSCALL_INFO.size)


class Tracee:
    def __init__(self, tid: int) -> None:
        self.tid = tid
        self.pauses = 0
        """While there are any, nothing that it does is logged."""
        self._memory: int | None = None

    def ptrace(self, request: int, address: object = 0, data: object = 0) -> None:
        if _ptrace(request, self.tid, address, data) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def system_call(self) -> tuple[int, ...]:
        """The system call's calling convention, number and six arguments."""
        self.ptrace(GET_SYSCALL_INFO, _SYSCALL_INFO.size, _info)
        return _SYSCALL_INFO.unpack(_info)

    def registers(self) -> list[int]:
        words = (ctypes.c_uint64 * 64)()
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(words), ctypes.sizeof(words))
        self.ptrace(GETREGSET, _NT_PRSTATUS, vector)
        return list(words[: vector[1] // 8])

    def set_registers(self, values: list[int]) -> None:
        words = (ctypes.c_uint64 * len(values))(*values)
        self.ptrace(SETREGSET, _NT_PRSTATUS, (ctypes.c_size_t * 2)(ctypes.addressof(words), ctypes.sizeof(words)))

    def patch(self, address: int, code: bytes) -> None:
        self.ptrace(POKETEXT, address, int.from_bytes(code + self.read(address, 8)[len(code) :], "little"))

    def read(self, address: int, size: int) -> bytes:
        """Gives fewer bytes, or none, where its memory ends."""
        if self._memory is None:
            self._memory = os.open(f"/proc/{self.tid}/mem", os.O_RDONLY)
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def pointers(self, address: int) -> Iterator[int]:
        """Up to the first that is null."""
        while address and (chunk := self.read(address, _CHUNK)):
            for pointer in memoryview(chunk).cast("Q"):
                if not pointer:
                    return
                yield pointer
            address += len(chunk)

    def string(self, address: int) -> bytes:
        text = b""
        while b"\0" not in text and (chunk := self.read(address + len(text), _CHUNK)):
            text += chunk
        return text.partition(b"\0")[0]

    def link(self, name: str) -> str:
        """Where one of its links in `/proc` leads, such as `cwd`."""
        return os.readlink(f"/proc/{self.tid}/{name}")  # noqa: PTH115

    def path(self, folder: int | None, address: int) -> str:
        """The absolute form of a call's argument, which is relative to the descriptor `folder`, or empty."""
        name = os.fsdecode(self.string(address))
        if not name or name.startswith("/"):
            return name
        descriptor = _AT_FDCWD if folder is None else ctypes.c_int(folder).value
        return f"{self.link('cwd' if descriptor == _AT_FDCWD else f'fd/{descriptor}').rstrip('/')}/{name}"

    def close(self) -> None:
        if self._memory is not None:
            os.close(self._memory)
