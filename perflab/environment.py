"""Versions, devices, thread counts and git state: what a figure was measured on."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = ("perflab", "numpy", "scipy", "jax", "jaxlib", "torch", "triton")
_PCIE_GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int | None
    driver: str
    pcie_generation: int | None  # the best that both ends allow; an idle link runs slower
    pcie_width: int | None

    @property
    def line_rate_gb_s(self) -> float | None:
        """What the PCIe link can carry one way, or None if the link is unknown."""
        if self.pcie_generation not in _PCIE_GIGATRANSFERS or not self.pcie_width:
            return None
        payload = {1: 8 / 10, 2: 8 / 10, 6: 242 / 256}.get(self.pcie_generation, 128 / 130)
        return _PCIE_GIGATRANSFERS[self.pcie_generation] * payload * self.pcie_width / 8


@dataclass(frozen=True)
class GitState:
    sha: str
    dirty: bool  # a tracked file differs; untracked files, such as results, do not count


def gpus() -> list[Gpu]:
    """The NVIDIA GPUs that this process may use, found without starting CUDA."""
    found = _gpus_from_driver()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [gpu for _, gpu in found]
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        matches = [
            gpu
            for index, (uuid, gpu) in enumerate(found)
            if entry and (entry == str(index) or uuid.startswith(entry) or entry[:4] == "MIG-")
        ]
        if not matches:  # CUDA, too, stops at the first entry that names no device
            break
        chosen.append(matches[0])
    return chosen


def _gpus_from_driver() -> list[tuple[str, Gpu]]:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no bindings, or no driver
        return []

    def ask(query: Callable[[Any], Any], handle: Any) -> Any:
        with suppress(pynvml.NVMLError):  # virtual and integrated GPUs decline some queries
            return query(handle)

    def read(handle: Any) -> tuple[str, Gpu]:
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
        return ask(pynvml.nvmlDeviceGetUUID, handle) or "", Gpu(
            name=ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
            memory_bytes=memory.total if memory else None,
            driver=pynvml.nvmlSystemGetDriverVersion(),
            pcie_generation=ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
            pcie_width=ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        )

    try:
        count = pynvml.nvmlDeviceGetCount()
        handles = [ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        return [read(handle) for handle in handles if handle is not None]
    finally:
        pynvml.nvmlShutdown()


def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    if sys.platform == "darwin" and (name := _output("sysctl", "-n", "machdep.cpu.brand_string")):
        return name
    return platform.machine()


def cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def device_name(device: str) -> str:
    """Name "cpu" or "cuda" for a figure's label."""
    if device == "cpu":
        return f"{cpu_name()} CPU, {cores()} core{'s' * (cores() > 1)}"
    found = gpus()
    return found[0].name if found else "unknown GPU"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def threads() -> dict[str, int]:
    """CPU threads of each framework that is already imported."""
    counts = {}
    if sys.modules.get("jax"):
        single = "xla_cpu_multi_thread_eigen=false" in os.environ.get("XLA_FLAGS", "")
        counts["jax"] = 1 if single else cores()
    if torch := sys.modules.get("torch"):
        counts["torch"] = torch.get_num_threads()
    with suppress(ImportError):
        from threadpoolctl import threadpool_info

        if pools := [p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"]:
            counts["numpy"] = max(pools)
    return counts


def peak_host_bytes() -> int:
    """The most resident memory that this process has held."""
    import resource

    # Linux's ru_maxrss starts from the peak of the parent process, so it comes second.
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def git_state(folder: Path) -> GitState | None:
    """The commit that a folder is at, or None outside a repository."""
    git = ("git", "--no-optional-locks", "-C", str(folder))
    sha = _output(*git, "rev-parse", "--verify", "HEAD")
    if not sha:
        return None
    return GitState(sha, dirty=bool(_output(*git, "status", "--porcelain", "--untracked-files=no")))


def describe() -> dict[str, Any]:
    """This machine as plain data that is safe to share: no host name and no paths."""
    checkout = Path(__file__).parents[1]
    git = git_state(checkout) if (checkout / ".git").exists() else None
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_name(),
        "cores": cores(),
        "gpus": [vars(gpu) for gpu in gpus()],
        "versions": versions(),
        "commit": git and git.sha + "-dirty" * git.dirty,
    }


def _output(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout.strip() if done.returncode == 0 else None
