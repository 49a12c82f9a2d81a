"""A stand-in for `cuda.bindings.runtime`, over real host buffers. It tests logic, never speed."""

import ctypes
import enum
from types import SimpleNamespace

from perflab.gpu import runtime, transfers

POISON = 0xDD


class Status(enum.IntEnum):
    cudaSuccess = 0
    cudaErrorInvalidValue = 1
    cudaErrorMemoryAllocation = 2


class FakeCuda:
    """Like the real bindings, it reports failure through a tuple, which is always truthy."""

    cudaError_t = Status
    cudaMemcpyKind = SimpleNamespace(cudaMemcpyDeviceToHost=2)
    cudaHostAllocPortable = 1

    def __init__(self):
        self.pinned = {}  # address to buffer
        self.freed = []  # kept and poisoned, so that a use after free is wrong rather than a crash
        self.copies = []  # (current device, bytes)
        self.device = 0
        self.pinnable_bytes = float("inf")
        self.copy_status = self.last_error = Status.cudaSuccess

    def install(self, monkeypatch):
        """JAX's CPU arrays then pass for GPU arrays: their pointers are real and readable."""
        monkeypatch.setattr(runtime, "bindings", lambda: self)
        monkeypatch.setattr(transfers, "_is_gpu", lambda device: True)
        return self

    def is_pinned(self, array):
        start = array.ctypes.data
        return any(at <= start <= at + len(held) - array.nbytes for at, held in self.pinned.items())

    def cudaGetDeviceCount(self):
        return Status.cudaSuccess, 2

    def cudaGetDevice(self):
        return Status.cudaSuccess, self.device

    def cudaSetDevice(self, device):
        self.device = device
        return (Status.cudaSuccess,)

    def cudaGetLastError(self):
        status, self.last_error = self.last_error, Status.cudaSuccess
        return (status,)

    def cudaHostAlloc(self, size, flags):
        assert size > 0
        assert flags == self.cudaHostAllocPortable
        if size > self.pinnable_bytes:
            self.last_error = Status.cudaErrorMemoryAllocation
            return self.last_error, None
        buffer = ctypes.create_string_buffer(size)
        self.pinned[ctypes.addressof(buffer)] = buffer
        return Status.cudaSuccess, ctypes.addressof(buffer)

    def cudaFreeHost(self, address):
        self.freed.append(buffer := self.pinned.pop(address))
        ctypes.memset(address, POISON, len(buffer))
        return (Status.cudaSuccess,)

    def cudaMemcpy(self, destination, source, count, kind):
        assert kind == self.cudaMemcpyKind.cudaMemcpyDeviceToHost
        if self.copy_status == Status.cudaSuccess:
            ctypes.memmove(destination, source, count)
            self.copies.append((self.device, count))
        return (self.copy_status,)


class Unfinished:
    """A JAX array whose buffer holds rubbish until someone waits for it, as on a GPU."""

    def __init__(self, array):
        self._array = array
        self._buffer = ctypes.create_string_buffer(bytes([POISON]) * array.nbytes, array.nbytes)

    def __getattr__(self, name):
        return getattr(self._array, name)

    def block_until_ready(self):
        self._buffer.raw = self._array.tobytes()

    def unsafe_buffer_pointer(self):
        return ctypes.addressof(self._buffer)
