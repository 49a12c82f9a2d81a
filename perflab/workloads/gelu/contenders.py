"""Every contender, bound to one problem's arrays on one device."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from perflab.timing.results import Comparison
from perflab.workloads.gelu.problem import FORMS, Contenders, Problem

JAX_GELUS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "fast": lambda x: 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "erf": lambda x: 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2))),
    "nn_exact": partial(jax.nn.gelu, approximate=False),
    "nn_approx": partial(jax.nn.gelu, approximate=True),
}
TUNED = "Triton tuned fast"
# These compute GELU's tanh form, as TUNED does. It is the only one that cuBLASLt has.
PEERS = ("JAX nn_approx", "torch eager", "torch.compile", "cuBLASLt")


@partial(jax.jit, static_argnames=("alpha", "beta", "variant"))
def jax_fused(
    a: jax.Array, b: jax.Array, c: jax.Array, *, alpha: float, beta: float, variant: str
) -> jax.Array:
    product = jnp.matmul(a, b, precision="high")  # summed in fp32, then rounded to fp16
    return JAX_GELUS[variant](alpha * product) + beta * c


def torch_eager(a: Tensor, b: Tensor, c: Tensor, alpha: float, beta: float) -> Tensor:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return torch.nn.functional.gelu(product, approximate="tanh").add_(c, alpha=beta)


def torch_in_fp32(a: Tensor, b: Tensor, c: Tensor, alpha: float, beta: float) -> Tensor:
    """Most CPUs have no fp16 arithmetic, and XLA converts to fp32 for them too."""
    return torch_eager(a.float(), b.float(), c, alpha, beta).half()


def cublaslt(zeros: Tensor, a: Tensor, b: Tensor, c: Tensor, alpha: float, beta: float) -> Tensor:
    """GELU runs in the matmul's epilogue. Its bias comes before GELU, so C needs a second pass."""
    return torch._addmm_activation(zeros, a, b, alpha=alpha, use_gelu=True).add_(c, alpha=beta)


@cache
def _torch_compiled() -> Callable[..., Tensor]:
    # No other contender gets CUDA graphs. fullgraph makes a fall back to eager an error.
    return torch.compile(
        torch_eager, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True
    )


def in_jax(problem: Problem) -> Contenders:
    """The report's four variants, on JAX's default device."""
    arrays = [jnp.asarray(matrix) for matrix in (problem.a, problem.b, problem.c)]
    bound = partial(jax_fused, *arrays, alpha=problem.alpha, beta=problem.beta)
    return {f"JAX {variant}": partial(bound, variant=variant) for variant in JAX_GELUS}


def tensors(problem: Problem, device: str) -> tuple[Any, ...]:
    """A, B, C, alpha and beta, as the torch and Triton contenders take them."""
    matrices = (torch.from_numpy(matrix).to(device) for matrix in (problem.a, problem.b, problem.c))
    return *matrices, problem.alpha, problem.beta


def report_contenders(problem: Problem, device: str) -> Contenders:
    """The report's six columns. On a CPU, torch takes the place of Triton, which cannot run."""
    args = tensors(problem, device)
    if device == "cpu":
        return {**in_jax(problem), "torch in fp32": partial(torch_in_fp32, *args)}
    triton = {f"Triton {form}": _triton("reported", args, form) for form in FORMS}
    return {**in_jax(problem), **triton}


def mended_contenders(problem: Problem, device: str) -> Contenders:
    """The reported kernel with neither, one or both of its main flaws mended, and the tuned one."""
    args = tensors(problem, device)
    names = ("reported", "for loop", "configs as meant", "both mended", "tuned")
    return {name: _triton(name, args, "fast") for name in names}


def tuned_contenders(problem: Problem, device: str) -> Contenders:
    """The tuned kernel and its peers."""
    args = tensors(problem, device)
    zeros = args[1].new_zeros(problem.b.shape[1])
    return {
        TUNED: _triton("tuned", args, "fast"),
        "Triton tuned erf": _triton("tuned", args, "erf"),
        "JAX nn_approx": in_jax(problem)["JAX nn_approx"],
        "torch eager": partial(torch_eager, *args),
        "torch.compile": partial(_torch_compiled(), *args),
        "cuBLASLt": partial(cublaslt, zeros, *args),
    }


def bare_matmul(problem: Problem, device: str) -> Callable[[], Tensor]:
    """The ceiling: cuBLAS with no GELU and no C."""
    return partial(torch.matmul, *tensors(problem, device)[:2])


def fastest(comparison: Comparison, names: Sequence[str]) -> str:
    return min(names, key=lambda name: comparison.timings[name].median_s)


def _triton(name: str, args: tuple[Any, ...], form: str) -> Callable[[], Tensor]:
    from perflab.workloads.gelu import launch, tuning  # Triton is for Linux only

    call: Callable[..., Tensor] = tuning.tuned if name == "tuned" else partial(launch.run, name)
    return partial(call, *args, form)
