"""The benchmarks that `perflab bench` runs when it is given no file.

Each checks its workload against a reference before it hands over the step. Frameworks are
imported inside, so that a benchmark's process holds only the one that it times.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from perflab.bench.passes import forward_backward
from perflab.bench.registry import benchmark
from perflab.errors import InputError
from perflab.timing.agreement import OutputMismatch

Step = Callable[..., Any]

_CHECKED_GRID = (9, 16)  # a sum term by term at 1° would take gigabytes


@benchmark(batch_size=4096, cpu_batch_size=64)
def real_sht(
    batch_size: int, device: str, forward_only: bool, nlat: int = 180, nlon: int = 360
) -> Step:
    """The real spherical harmonic transform at 1°, in torch."""
    from perflab.workloads import harmonics

    function = _checked_transform("real_sht", harmonics.fields, (nlat, nlon), device)
    x = harmonics.fields(batch_size, grid=harmonics.Grid(nlat, nlon), device=device)
    return forward_backward(function, x, forward_only=forward_only)


@benchmark(batch_size=4096, cpu_batch_size=64)
def inverse_real_sht(
    batch_size: int, device: str, forward_only: bool, nlat: int = 180, nlon: int = 360
) -> Step:
    """Its inverse, from coefficients to a 1° grid."""
    from perflab.workloads import harmonics

    function = _checked_transform("inverse_real_sht", harmonics.coefficients, (nlat, nlon), device)
    a = harmonics.coefficients(batch_size, grid=harmonics.Grid(nlat, nlon), device=device)
    return forward_backward(function, a, forward_only=forward_only)


def _checked_transform(name: str, make: Step, shape: tuple[int, int], device: str) -> Step:
    from perflab.workloads import harmonics, harmonics_reference

    def on(grid: harmonics.Grid) -> Step:
        return partial(getattr(harmonics, name), basis=harmonics.basis(grid, device=device))

    small = harmonics.Grid(*_CHECKED_GRID)
    x = make(2, grid=small, device=device).detach()
    _check(name, on(small)(x).cpu(), getattr(harmonics_reference, name)(x.cpu(), small))
    return on(harmonics.Grid(*shape))


@benchmark(batch_size=4)
def disco(
    batch_size: int,
    device: str,
    forward_only: bool,
    nlat: int = 180,
    nlon: int = 360,
    channels: int = 4,
) -> Step:
    """The DISCO convolution at 1°, by an FFT along longitude, in torch."""
    from perflab.workloads.harmonics import Grid, fields
    from perflab.workloads.harmonics_disco import LongitudeFFT
    from perflab.workloads.harmonics_reference import DenseDisco

    small, grid = Grid(*_CHECKED_GRID), Grid(nlat, nlon)
    x = fields(2, 4, grid=small)
    found = LongitudeFFT(small).to(device)(x.to(device))
    _check("disco", found.detach().cpu(), DenseDisco(small)(x).detach())

    layer = LongitudeFFT(grid, channels, channels).to(device)
    x = fields(batch_size, channels, grid=grid, device=device)
    return forward_backward(layer, x, forward_only=forward_only)


@benchmark(batch_size=64, cpu_batch_size=8)
def stft(
    batch_size: int, device: str, length: int = 480_000, n_fft: int = 2048, hop: int = 1024
) -> Step:
    """The tuned STFT magnitude, in JAX."""
    from perflab.workloads.stft import magnitude

    x = np.random.default_rng(0).standard_normal((batch_size, length), dtype=np.float32)
    step = partial(magnitude, _jax_on(device).device_put(x), n_fft=n_fft, hop=hop)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(x[-1], n_fft // 2), n_fft)[::hop]
    _check("stft", step()[-1], np.abs(np.fft.rfft(frames * np.hanning(n_fft + 1)[:-1])))
    return step


@benchmark(batch_size=4096, cpu_batch_size=256)
def gelu(batch_size: int, device: str, n: int = 1024, k: int = 1024) -> Step:
    """An fp16 matmul with GELU and a residual, for a batch of rows, in JAX."""
    from perflab.workloads.gelu import contenders, problem

    _jax_on(device)
    job = problem.make_problem(batch_size, n, k)
    step = contenders.in_jax(job)["JAX nn_approx"]
    job.check("gelu", step())
    return step


@benchmark(batch_size=4096, devices=["cuda"])
def gelu_triton(batch_size: int, device: str, n: int = 1024, k: int = 1024) -> Step:
    """The same in the tuned Triton kernel."""
    from perflab.workloads.gelu import contenders, launch, problem

    job = problem.make_problem(batch_size, n, k)
    step = partial(launch.run, "tuned", *contenders.tensors(job, device), "fast")
    job.check("gelu_triton", step())
    return step


@benchmark(batch_size=1000, cpu_batch_size=100, clock="wall")
def d2h(batch_size: int, device: str, row_bytes: int = 1_000_000) -> Step:
    """to_host from JAX into a reused pinned buffer. On a CPU it is a copy in memory."""
    from perflab.gpu import pinned_empty, to_host
    from perflab.workloads.d2h import make_bits

    bits = make_bits(batch_size * row_bytes, columns=row_bytes)
    out = pinned_empty(bits.shape, bits.dtype)
    step = partial(to_host, _jax_on(device).device_put(bits), out=out)
    if not np.array_equal(step(), bits):
        raise OutputMismatch("d2h did not deliver the array.")
    return step


@benchmark(clock="wall")
def mel(device: str, length_s: int = 300, n_mels: int = 80) -> Step:
    """log_mel of five minutes of speech, from NumPy to NumPy."""
    from perflab.workloads import audio, mel_peers
    from perflab.workloads.mel import log_mel

    function, speech = partial(log_mel, n_mels=n_mels, device=device), audio.speech()
    expected = mel_peers.with_torch_stft(speech.astype(np.float64), n_mels=n_mels)
    _check("mel", function(speech), expected)
    return partial(function, audio.repeated(speech, length_s))


@benchmark(batch_size=500_000, cpu_batch_size=20_000)
def scan(batch_size: int, device: str, terms: int = 32) -> Step:
    """An exact product along each row, by a blocked scan, in JAX."""
    from perflab.workloads import scan_exact
    from perflab.workloads.scan import blocked, factors, row, to_python

    function = _jax_on(device).jit(blocked)
    few = factors(16, terms)
    if to_python(function(few)) != [scan_exact.product(row(few, i)) for i in range(16)]:
        raise OutputMismatch("scan differs from Python's integers.")
    return partial(function, factors(batch_size, terms))


def _jax_on(device: str) -> Any:
    import jax

    if (jax.default_backend() == "cpu") != (device == "cpu"):
        raise InputError(f"JAX runs on {jax.default_backend()}, not {device}. See `perflab env`.")
    return jax


def _check(name: str, found: Any, expected: Any) -> None:
    found, expected = np.asarray(found), np.asarray(expected)
    limit = 1e-3 * np.abs(expected).max()
    if found.shape != expected.shape or not np.abs(found - expected).max() <= limit:
        raise OutputMismatch(f"{name} differs from its reference in float64.")
