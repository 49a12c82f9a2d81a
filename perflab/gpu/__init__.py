"""Reading Triton kernels without a GPU, and copying arrays off one quickly."""

from perflab.gpu.kernels import inspect_kernel
from perflab.gpu.transfers import pinned_empty, to_host

__all__ = ["inspect_kernel", "pinned_empty", "to_host"]
