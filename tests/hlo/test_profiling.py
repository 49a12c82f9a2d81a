from types import SimpleNamespace as Fake

import jax
import jax.numpy as jnp
import pytest

from perflab import hlo
from perflab.errors import InputError
from perflab.hlo import traces
from perflab.hlo.traces import Span
from tests.hlo import programs


def test_a_real_profile_has_times_shapes_runs_and_source_lines():
    result = hlo.profile(programs.nested_scan, jnp.eye(256), calls=2)
    dot = max(
        result.rows,
        key=lambda row: result.module.flops_of(row.instruction).at_least * (row.op != "while"),
    )
    assert dot.runs == 15
    assert dot.time_s > 0
    assert "f32[256,256]" in dot.shape
    assert dot.location.file == programs.__file__
    assert sum(row.share for row in result.rows) == pytest.approx(1)
    assert "programs.py:" in repr(result)


def test_donated_arguments_survive():
    x = jnp.ones(1000)
    assert hlo.profile(jax.jit(lambda x: x + 1, donate_argnums=0), x, calls=2).rows
    assert not x.is_deleted()


def test_a_trace_too_long_to_hold_is_refused_before_it_runs():
    def forever(x):
        return jax.lax.fori_loop(0, 10**9, lambda _, y: y @ y, x)

    with pytest.raises(InputError, match="fewer loop trips"):
        hlo.profile(forever, jnp.eye(256))


def test_another_trace_is_left_running(tmp_path):
    with jax.profiler.trace(tmp_path), pytest.raises(InputError, match="other trace"):
        hlo.profile(jnp.sin, jnp.ones(3))


def test_nested_and_overlapping_time_is_counted_once():
    spans = [Span("outer", 0, 100), Span("inner", 10, 90), Span("a", 20, 60), Span("b", 40, 80)]
    busy = traces.busy_ns([*spans, Span("instant", 50, 50)], containers={"outer", "inner"})
    assert busy == {"outer": 20, "inner": 20, "a": 30, "b": 30, "instant": 0}


def event(name, start, end, **stats):
    return Fake(name=name, start_ns=start, end_ns=end, stats=stats.items())


def plane(name, **lines):
    return Fake(name=name, lines=[Fake(name=key, events=value) for key, value in lines.items()])


def test_work_on_the_thread_pool_lasts_until_its_end_event():
    host = plane(
        "/host:CPU",
        main=[
            event("conv", 0, 5, hlo_op="conv", hlo_module="m", _p=7),
            event("copy", 0, 5, hlo_op="copy", hlo_module="another"),
        ],
        pool=[event("end: conv", 900, 901, _c=7)],
    )
    assert traces.spans(Fake(planes=[host]), "m") == [Span("conv", 0, 900)]


def test_a_gpus_streams_are_read_rather_than_its_launches():
    stats = {"hlo_op": "fusion", "hlo_module": "m"}
    kernel = event("kernel", 50, 80, **stats)
    planes = [
        plane("/host:CPU", main=[event("launch", 0, 5, **stats)]),
        plane("/device:GPU:0", **{"Stream #13(Compute)": [kernel], "XLA Ops": [kernel]}),
    ]
    assert traces.spans(Fake(planes=planes), "m") == [Span("fusion", 50, 80)]


@pytest.mark.gpu
def test_on_a_gpu_every_kernel_is_matched_to_its_instruction():
    result = hlo.profile(programs.attention, jnp.ones((2048, 256)))
    assert len(result.rows) > 1
    assert all(row.instruction for row in result.rows)
