"""A matmul with GELU and a residual fused in: the gelu notebook's code.

`problem` has the inputs and the float64 answer, `contenders` what is timed, and `report` the
quoted figures. `kernels`, `launch`, `tuning` and `accuracy` need Triton.
"""
