import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from perflab import hlo
from tests.hlo.programs import PROGRAMS, SQUARE, entry, nested_scan, until_small

MATMUL = 2 * 64**3


def test_loop_trips_multiply():
    module = hlo.dump(nested_scan, SQUARE).optimized
    assert module.flops == pytest.approx(15 * MATMUL, rel=0.05)
    assert sorted(loop.trip_count for loop in module.find("while")) == [3, 5]
    assert max(module.runs[op.computation] for op in module.kernels) >= 15


def test_a_loop_with_no_known_trip_count_makes_the_total_unknown():
    dump = hlo.dump(lambda x: until_small(x @ x), SQUARE)
    assert dump.flops is None
    assert dump.optimized.flop_count.at_least >= MATMUL
    assert "trip count" in repr(dump)


@pytest.mark.parametrize(("name", "reason"), [("switch", "branch"), ("callback", "not counted")])
def test_other_things_that_cannot_be_counted_are_named(name, reason):
    dump = hlo.dump(PROGRAMS[name], SQUARE)
    assert dump.flops is None
    assert reason in str(dump.optimized.flop_count)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.einsum("bij,bkj->bik", x[0], x[1]),
        lambda x: lax.conv(x, x[:, :, :3, :3], (2, 1), "VALID"),
        lambda x: lax.conv_general_dilated(
            x, x[:, :2, :3, :3], (1, 1), "VALID", feature_group_count=2
        ),
        lambda x: x * x + x,
    ],
)
def test_it_agrees_with_xlas_cost_analysis_where_there_is_no_loop(fn):
    x = np.ones((2, 4, 16, 16), np.float32)
    assert hlo.dump(fn, x).unoptimized.flops == jax.jit(fn).lower(x).cost_analysis()["flops"]


@pytest.mark.parametrize(
    ("target", "result", "inputs"),
    [
        ("Forward", "f32[2,8,6]", ("f32[2,4,8]", "f32[8,4,3]")),
        ("BackwardInput", "f32[2,4,8]", ("f32[2,8,6]", "f32[8,4,3]")),
        ("BackwardFilter", "f32[8,4,3]", ("f32[2,4,8]", "f32[2,8,6]")),
    ],
)
def test_cudnns_three_convolutions_do_the_same_work(target, result, inputs):
    text = entry(
        f"a = {inputs[0]} parameter(0)",
        f"b = {inputs[1]} parameter(1)",
        f"c = ({result}, u8[64]) custom-call(a, b), window={{size=3}}, dim_labels=bf0_oi0->bf0, "
        f'custom_call_target="__cudnn$conv{target}"',
    )
    assert hlo.parse(text).flops == 2 * (2 * 8 * 6) * (4 * 3)


def test_a_real_fft_is_half_a_complex_one():
    x = np.ones((3, 1024), np.float32)
    assert hlo.dump(jnp.fft.rfft, x).flops == 3 * 2.5 * 1024 * 10
    assert hlo.dump(jnp.fft.fft, x.astype(np.complex64)).flops == 3 * 5 * 1024 * 10
