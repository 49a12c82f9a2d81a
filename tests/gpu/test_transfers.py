import gc
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays
from jax.experimental.layout import Format, Layout

from perflab import environment
from perflab.errors import InputError, MissingPackage
from perflab.gpu import pinned_empty, runtime, to_host, transfers
from tests.gpu.fake_cuda import FakeCuda, Status, Unfinished

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def on_the_cpu():
    """The fake reads pointers from the host, so these arrays must stay off any real GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda().install(monkeypatch)


@given(
    arrays.arrays(
        arrays.from_dtype(np.dtype("u1")).map(lambda i: ["?", "i1", "i4", "f2", "f4", "c8"][i % 6]),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_every_framework_gives_back_the_same_bytes(values):
    with pytest.MonkeyPatch.context() as monkeypatch:
        FakeCuda().install(monkeypatch)
        for array in (values, jnp.asarray(values), torch.from_numpy(values)):
            result = to_host(array)
            assert (result.shape, result.dtype) == (values.shape, values.dtype)
            assert result.tobytes() == values.tobytes()


def test_a_gpu_array_takes_one_copy_into_pinned_memory(cuda):
    result = to_host(jnp.asarray(VALUES))
    np.testing.assert_array_equal(result, VALUES)
    assert cuda.is_pinned(result)
    assert cuda.copies == [(0, 48)]


def test_passing_out_pins_nothing_more(cuda):
    out = pinned_empty((3, 4), np.float32)
    for scale in (1, 2):
        assert to_host(jnp.asarray(VALUES * scale), out) is out
        np.testing.assert_array_equal(out, VALUES * scale)
    assert (len(cuda.pinned), cuda.freed) == (1, [])


@pytest.mark.parametrize("convert", [np.array, jnp.asarray, torch.tensor])
def test_a_result_shares_memory_with_nothing_else(convert):
    source = convert(VALUES)
    first, second = to_host(source), to_host(source)
    second[:] = -1
    np.testing.assert_array_equal(first, VALUES)
    np.testing.assert_array_equal(to_host(source), VALUES)


@pytest.mark.parametrize("view", [lambda a: a[1:], lambda a: a.T[2], memoryview, torch.from_numpy])
def test_pinned_memory_lives_as_long_as_any_view(cuda, view):
    kept = view(to_host(jnp.asarray(VALUES)))
    gc.collect()
    assert not cuda.freed
    np.testing.assert_array_equal(np.asarray(kept), np.asarray(view(VALUES)))
    del kept
    gc.collect()
    assert (len(cuda.freed), cuda.pinned) == (1, {})


def test_it_waits_for_jax_before_it_reads_the_buffer(cuda):
    out = np.empty_like(VALUES)
    transfers._copy_jax(Unfinished(jnp.asarray(VALUES)), out)
    assert cuda.copies
    np.testing.assert_array_equal(out, VALUES)


def test_it_copies_on_the_arrays_device_and_restores_the_current_one(cuda):
    cuda.device = 1
    to_host(jnp.asarray(VALUES))
    assert (cuda.copies, cuda.device) == ([(0, 48)], 1)


def test_a_failed_copy_raises_and_restores_the_device(cuda):
    cuda.device, cuda.copy_status = 1, Status.cudaErrorInvalidValue
    with pytest.raises(RuntimeError, match="cudaMemcpy failed with cudaErrorInvalidValue"):
        to_host(jnp.asarray(VALUES))
    assert cuda.device == 1


def test_a_failure_to_pin_warns_and_still_copies(cuda):
    cuda.pinnable_bytes = 47
    with pytest.warns(RuntimeWarning, match="Could not pin 48 B.*MemoryAllocation") as caught:
        result = to_host(jnp.asarray(VALUES))
    np.testing.assert_array_equal(result, VALUES)
    assert caught[0].filename == __file__
    assert cuda.last_error == Status.cudaSuccess


def test_missing_bindings_warn_and_still_copy(cuda, monkeypatch):
    def missing():
        raise MissingPackage("Install the cuda extra.")

    monkeypatch.setattr(runtime, "bindings", missing)
    with pytest.warns(RuntimeWarning, match="cuda extra"):
        np.testing.assert_array_equal(to_host(jnp.asarray(VALUES)), VALUES)


def column_major():
    array = jnp.asarray(VALUES)
    return jax.jit(jnp.copy, out_shardings=Format(Layout((1, 0)), array.sharding))(array)


def in_host_memory():
    array = jnp.asarray(VALUES)
    return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))


@pytest.mark.parametrize(
    "make", [column_major, in_host_memory, lambda: jnp.asarray(VALUES - 5, "int4")]
)
def test_odd_buffers_are_not_read_through_their_pointer(cuda, make):
    array = make()
    assert to_host(array).tolist() == np.asarray(array).tolist()
    assert not cuda.copies


def test_sharded_and_replicated_arrays_get_a_plain_copy():
    program = """
import jax, numpy as np, pytest
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from perflab.gpu import to_host
from tests.gpu.fake_cuda import FakeCuda

cuda, values = FakeCuda().install(pytest.MonkeyPatch()), np.arange(8, dtype="i4").reshape(2, 4)
for spec in (PartitionSpec(None, "x"), PartitionSpec()):
    array = jax.device_put(values, NamedSharding(Mesh(jax.devices(), "x"), spec))
    assert (to_host(array) == values).all() and not cuda.copies
assert (to_host(jax.device_put(values, jax.devices()[1])) == values).all()
print(cuda.copies, cuda.device)
"""
    root = __file__.rsplit("tests", 1)[0]
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root)
    assert done.stdout == "[(1, 32)] 0\n", done.stderr


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda t: t.T, VALUES.T),
        (lambda t: t[:, 1::2], VALUES[:, 1::2]),
        (lambda t: t[1].expand(2, 4), VALUES[[1, 1]]),
        (lambda t: t.requires_grad_() * 2, VALUES * 2),
        (lambda t: t.to_sparse(), VALUES),
        (lambda t: (t * 1j).conj(), VALUES * -1j),
        (lambda t: t.bfloat16(), VALUES.astype(jnp.bfloat16)),
        (lambda t: t.to(torch.float8_e4m3fn), VALUES.astype(jnp.float8_e4m3fn)),
    ],
)
def test_tensors_of_any_layout_or_dtype(change, expected):
    result = to_host(change(torch.tensor(VALUES)))
    assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize(
    ("out", "problem"),
    [
        (np.zeros((2, 4), "f4"), r"has shape \(2, 4\), but the array has shape \(3, 4\)"),
        (np.zeros(12, "f4"), r"has shape \(12,\)"),
        (np.zeros((3, 4), "i4"), "has dtype int32, but the array has dtype float32"),
        (np.zeros((3, 4), ">f4"), "has dtype >f4"),
        (np.zeros((3, 4), "f4", order="F"), "is not C-contiguous"),
        (np.zeros((3, 8), "f4")[:, ::2], "is not C-contiguous"),
        (np.frombuffer(bytes(48), "f4").reshape(3, 4), "is read-only"),
        (torch.zeros(3, 4), "is a Tensor, not a NumPy array"),
    ],
)
def test_a_wrong_destination_is_refused_and_left_alone(cuda, out, problem):
    with pytest.raises(InputError, match=rf"out {problem}.*pinned_empty\(\(3, 4\), 'float32'\)"):
        to_host(jnp.asarray(VALUES), out)
    assert not out.any()


def deleted():
    array = jnp.ones(2)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_host([jnp.ones(2)]), "not list.*jax.tree.map"),
        (lambda: to_host(deleted()), "deleted or donated"),
        (lambda: jax.jit(to_host)(1.0), "outside jit"),
        (lambda: to_host(jax.random.key(0)), "no dtype for key"),
        (lambda: to_host(torch.empty(2, device="meta")), "meta device"),
        (lambda: pinned_empty((2, -1), "f4"), "whole numbers"),
        (lambda: pinned_empty(2.5, "f4"), "whole numbers"),
        (lambda: pinned_empty((2**40, 2**40), "f4"), "too big"),
        (lambda: pinned_empty(2, object), "plain type"),
        (lambda: pinned_empty(2, "float33"), "no dtype for float33"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, jnp.bfloat16, "bfloat16"])
@pytest.mark.parametrize("shape", [5, (), (0, 3), torch.Size([2, 3])])
def test_pinned_empty_takes_any_frameworks_shapes_and_dtypes(cuda, shape, dtype):
    array = pinned_empty(shape, dtype)
    assert (array.shape, array.dtype) == (np.empty(shape).shape, jnp.bfloat16)
    assert array.flags.writeable
    assert cuda.is_pinned(array) == bool(array.size)


@pytest.mark.skipif(bool(environment.gpus()), reason="needs a machine without a GPU")
class TestWithoutAGpu:
    def test_memory_is_ordinary_and_nothing_warns(self):
        with warnings.catch_warnings(action="error"):
            assert pinned_empty(3, "f4").flags.owndata
            assert to_host(jnp.ones(3)).flags.owndata

    def test_the_real_bindings_accept_our_arguments(self):
        """They convert their arguments first, and only then find that there is no driver."""
        pytest.importorskip("cuda.bindings.runtime")
        with pytest.raises(runtime.CudaError, match="cudaHostAlloc failed with cudaError"):
            runtime.pinned_bytes(3_400_000_000)
        kind = runtime.bindings().cudaMemcpyKind.cudaMemcpyDeviceToHost
        with pytest.raises(runtime.CudaError, match="cudaMemcpy failed with cudaError"):
            runtime._call("cudaMemcpy", VALUES.ctypes.data, 1 << 46, 0, kind)
