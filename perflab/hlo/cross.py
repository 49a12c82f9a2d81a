"""Compile for a GPU that this machine does not have, with XLA's CUDA plugin and no driver."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from perflab.errors import InputError, MissingPackage, install_hint, require

_PRIVATE_API = "jaxlib.xla_client"
# XLA's GpuTargetConfigProto, with the figures of an H100 SXM.
TARGETS = {
    "h100": """
        platform_name: "CUDA"
        device_description_str: "NVIDIA H100 80GB HBM3"
        dnn_version_info { major: 9 minor: 10 }
        gpu_device_info {
          cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
          core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
          shared_memory_per_core: 233472  l2_cache_size: 52428800
          device_memory_size: 84825604096  memory_bandwidth: 3350000000000
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        }"""
}


def can_cross_compile() -> bool:
    """Whether `dump(..., target=...)` has its compiler, from the `cross` or `cuda` extra."""
    return _plugin() is not None and _toolkit() is not None


def compiler_options() -> dict[str, Any]:
    # JAX's own guess takes the folder of torch's CUDA libraries, which has no ptxas in it.
    return {"xla_gpu_cuda_data_dir": str(_toolkit())}


def device(target: str) -> Any:
    """A JAX device that can be compiled for, but not run on."""
    if target not in TARGETS:
        raise InputError(f"There is no target {target!r}. Choose from: {', '.join(TARGETS)}.")
    if not can_cross_compile():
        raise MissingPackage(
            f"Compiling for {target} without one needs XLA's GPU compiler, which is for Linux "
            f"only and is not installed. {install_hint('cross')}"
        )
    from jax.experimental import topologies

    options = {"target_config": TARGETS[target], "topology": "1x1x1"}
    try:
        return topologies.get_topology_desc(platform="cuda", **options).devices[0]
    except NotImplementedError:
        # With no driver, JAX keeps the plugin only if JAX_PLATFORMS was set. Registering it now
        # would make CUDA the default backend after the next reset, so use it unregistered.
        xla_client = require(_PRIVATE_API)
        topology = xla_client.make_c_api_device_topology(_load_plugin(), "", **options)
        return topology._make_compile_only_devices()[0]


@contextmanager
def explaining_failures(target: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("No FFI handler", "Unknown backend")):
            raise
        raise InputError(
            f"This program calls a GPU library such as cuSOLVER, or back into Python, so it "
            f"compiles for {target} only where there is one. Dump the rest of it. JAX said: {error}"
        ) from error


@cache  # a process can load it only once
def _load_plugin() -> Any:
    return require(_PRIVATE_API).load_pjrt_plugin_dynamically("cuda", str(_plugin()))


def _plugin() -> Path | None:
    return _find("jax_plugins", "xla_cuda*/xla_cuda_plugin.so")


def _toolkit() -> Path | None:
    """The installed wheel that holds ptxas and libdevice, for the plugin's CUDA version."""
    is_cuda12 = (plugin := _plugin()) is not None and plugin.parent.name == "xla_cuda12"
    ptxas = _find("nvidia", "cuda_nvcc/bin/ptxas" if is_cuda12 else "cu[0-9]*/bin/ptxas")
    return ptxas.parents[1] if ptxas else None


def _find(package: str, pattern: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    folders = (spec.submodule_search_locations or ()) if spec else ()
    return max((path for folder in folders for path in Path(folder).glob(pattern)), default=None)
