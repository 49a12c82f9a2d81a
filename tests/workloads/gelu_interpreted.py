"""Checks that need Triton's interpreter from the first import. test_gelu_kernels.py runs them."""

import torch

from perflab.workloads.gelu import accuracy, contenders, launch
from perflab.workloads.gelu.problem import make_problem


def each_form_is_the_gelu_that_it_names():
    """At -2.7 the two differ by 5%, which the tolerance of a whole matrix cannot see."""
    x, one = torch.full((1, 1), -2.7).half(), torch.ones(1, 1).half()
    for name in accuracy.KERNELS:
        for form, approximate in (("fast", "tanh"), ("erf", "none")):
            result = launch.LAUNCHES[name](x, one, one, 1, 0, form).only(-1).run()
            expected = torch.nn.functional.gelu(x.double(), approximate=approximate)
            torch.testing.assert_close(result.double(), expected, rtol=1e-3, atol=0)


def strided_and_unaligned_inputs_are_right():
    problem = make_problem(16, 32, 48)
    a, b, c, alpha, beta = contenders.tensors(problem, "cpu")
    a = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    b, c = b.T.contiguous().T, c.repeat(1, 2)[:, :32]
    for name in accuracy.KERNELS:
        problem.check(name, launch.LAUNCHES[name](a, b, c, alpha, beta, "erf").only(-1).run())


def the_contenders_work_through_the_real_autotuner():
    """Only its stopwatch is fake."""
    for kernel in (launch._AS_REPORTED, launch._AS_MEANT, launch._TILED, launch._PERSISTENT):
        kernel.do_bench = lambda call, quantiles: (call(), [1, 1, 1])[1]
    problem = make_problem(17, 24, 20)
    for name in launch.LAUNCHES:
        problem.check(name, launch.run(name, *contenders.tensors(problem, "cpu"), "fast"))


if __name__ == "__main__":
    accuracy.mend_interpreter()
    each_form_is_the_gelu_that_it_names()
    strided_and_unaligned_inputs_are_right()
    the_contenders_work_through_the_real_autotuner()
    print("all right")
