"""The Triton kernels against float64: on the GPU, or in Triton's interpreter without one."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from perflab.workloads.gelu import launch
from perflab.workloads.gelu.problem import FORMS, make_problem, require_accuracy

KERNELS = ("reported", "for loop", "tiled", "persistent")
# M, N and K: whole tiles; nothing divides; aligned, but with part tiles.
SHAPES = ((256, 256, 128), (131, 200, 77), (40, 144, 48))


class Case(NamedTuple):
    kernel: str  # a name in launch.LAUNCHES
    form: str
    shape: tuple[int, int, int]
    config: int = -1  # the last config of each kernel is its smallest


CASES = tuple(Case(kernel, form, shape) for kernel in KERNELS for form in FORMS for shape in SHAPES)


def check_kernels(device: str, cases: Sequence[Case] = CASES) -> dict[Case, float]:
    """Each case's error. Raises if one is past the tolerance."""
    errors = interpret(cases) if device == "cpu" else [_error(case, device) for case in cases]
    return {c: require_accuracy(str(c), error) for c, error in zip(cases, errors, strict=True)}


def interpret(cases: Sequence[Case]) -> list[float]:
    """In another process, since Triton decides at import whether to compile or to interpret."""
    done = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import _serve; _serve()"],
        input=json.dumps(cases),
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise RuntimeError(f"Triton's interpreter failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def _error(case: Case, device: str) -> float:
    problem = make_problem(*case.shape, beta=0.5)
    matrices = (torch.from_numpy(matrix).to(device) for matrix in (problem.a, problem.b, problem.c))
    call = launch.LAUNCHES[case.kernel](*matrices, problem.alpha, problem.beta, case.form)
    call.result.fill_(torch.nan)  # recycled memory may hold an earlier case's right answer
    return problem.error(call.only(case.config).run())


def _serve() -> None:
    mend_interpreter()
    print(json.dumps([_error(Case(*case), "cpu") for case in json.load(sys.stdin)]))


def mend_interpreter() -> None:
    """Triton 3.6 interprets range(K) with int(array), which NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    original = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
