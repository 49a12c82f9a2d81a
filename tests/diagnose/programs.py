"""Slow programs for each cause, each beside the form that the advice leads to, and healthy ones.

A slow case returns `(slow, fixed, args)`. The line that a finding must name ends in `# here`.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SLOW = {}
HEALTHY = {}


def slow(cause):
    return lambda case: SLOW.setdefault(case.__name__, (cause, case))


def healthy(case):
    return HEALTHY.setdefault(case.__name__, case)


def host(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def rand(*shape, seed=0):
    return jnp.asarray(host(*shape, seed=seed))


@slow("retrace_new_function")
def jit_of_a_lambda():
    def run(x):
        return jax.jit(lambda v: jnp.tanh(v) * 2)(x)  # here

    return run, jax.jit(lambda v: jnp.tanh(v) * 2), (rand(64),)


@slow("retrace_new_function")
def scan_outside_jit():
    def run(xs):
        return lax.scan(lambda h, x: (jnp.tanh(h + x), h), xs[0], xs)[0]  # here

    return run, jax.jit(run), (rand(20, 8),)


@slow("retrace_new_function")
def lambda_as_static_argument():
    apply = jax.jit(lambda f, x: f(x) + 1, static_argnums=0)

    def run(x):
        return apply(lambda v: jnp.sin(v), x)  # here

    return run, partial(apply, jnp.sin), (rand(64),)


@slow("retrace_changing_shape")
def ragged_batches():
    total = jax.jit(lambda v: (v * v).sum())
    extra = itertools.count(1)

    def run(x):
        return total(np.pad(x, (0, next(extra))))  # here

    def padded(x):
        return total(np.pad(x, (0, 128 - len(x))))

    return run, padded, (host(100),)


@slow("retrace_changing_shape")
def static_step_number():
    def decay(x, step):
        return x * jnp.minimum(step, 1)

    static, traced, steps = jax.jit(decay, static_argnums=1), jax.jit(decay), itertools.count(1)

    def run(x):
        return static(x, next(steps))  # here

    return run, lambda x: traced(x, next(steps)), (rand(64),)


@slow("retrace_changing_shape")
def growing_prefix():
    total = jax.jit(lambda v: (v * v).sum())

    def run(x):
        return [total(x[:n]) for n in range(1, 11)]  # here

    def masked(x):
        return [total(x * (np.arange(len(x)) < n)) for n in range(1, 11)]

    return run, masked, (host(10),)


@slow("dispatch_overhead")
def eager_steps():
    def run(x):
        for _ in range(150):
            x = jnp.sin(x) * 0.5 + 0.1  # here
        return x

    fixed = jax.jit(lambda x: lax.fori_loop(0, 150, lambda _, v: jnp.sin(v) * 0.5 + 0.1, x))
    return run, fixed, (rand(16),)


@slow("dispatch_overhead")
def jitted_call_for_each_row():
    norm = jax.jit(lambda row: jnp.sqrt(row @ row))

    def run(x):
        return np.array([float(norm(row)) for row in x])  # here

    return run, jax.jit(jax.vmap(norm)), (host(300, 8),)


@slow("host_transfer_in_call")
def numpy_weights():
    weights = host(2048, 2048)
    on_device, layer = jax.device_put(weights), jax.jit(lambda w, x: w[:64] @ x)

    def run(x):
        return layer(weights, x)  # here

    return run, lambda x: layer(on_device, x), (rand(2048),)


@slow("host_transfer_in_call")
def table_converted_in_the_call():
    table = host(40_000, 64).astype(np.float64)
    on_device, look_up = jnp.asarray(table), jax.jit(lambda rows, ids: rows[ids])

    def run(ids):
        rows = jnp.asarray(table)  # here
        return look_up(rows, ids)

    return run, lambda ids: look_up(on_device, ids), (jnp.arange(32),)


@slow("missing_donation")
def one_row_written():
    def write(buffer, row):
        return buffer.at[3].set(row)  # here

    return jax.jit(write), jax.jit(write, donate_argnums=0), (rand(4096, 512), rand(512))


@slow("missing_donation")
def cache_in_a_pytree():
    def append(cache, key):
        keys = lax.dynamic_update_slice(cache["keys"], key, (0, cache["at"], 0))  # here
        return {"keys": keys, "at": cache["at"] + 1}

    cache = {"keys": rand(8, 4096, 64), "at": jnp.int32(5)}
    return jax.jit(append), jax.jit(append, donate_argnames="cache"), (cache, rand(8, 1, 64))


@slow("large_captured_constant")
def closed_over_matrix():
    weights = rand(1024, 1024)

    def layer(x):
        return jnp.tanh(x @ weights)  # here

    return jax.jit(layer), partial(jax.jit(lambda w, x: jnp.tanh(x @ w)), weights), (rand(4, 1024),)


@slow("large_captured_constant")
def table_in_an_inner_jit():
    table = host(8192, 128)

    @jax.jit
    def embed(ids):
        return jnp.take(table, ids, axis=0)  # here

    fixed = partial(jax.jit(lambda rows, ids: rows[ids].sum(0)), jnp.asarray(table))
    return jax.jit(lambda ids: embed(ids).sum(0)), fixed, (jnp.arange(16),)


@slow("unrolled_python_loop")
def unrolled_time_steps():
    def run(h, w):
        for _ in range(60):
            h = jnp.tanh(h @ w)  # here
        return h

    def rolled(h, w):
        return lax.fori_loop(0, 60, lambda _, h: jnp.tanh(h @ w), h)

    return jax.jit(run), jax.jit(rolled), (rand(4, 16), rand(16, 16) / 8)


@slow("unrolled_python_loop")
def comprehension_over_rows():
    def run(x):
        return jnp.stack([jnp.linalg.norm(x[i]) for i in range(len(x))])  # here

    return jax.jit(run), jax.jit(jax.vmap(jnp.linalg.norm)), (rand(64, 8),)


@slow("tiny_loop_body")
def element_by_element():
    def run(x):
        def body(i, out):
            return out.at[i].set(jnp.sin(x[i]) * 2)

        return lax.fori_loop(0, len(x), body, jnp.zeros_like(x))  # here

    return jax.jit(run), jax.jit(lambda x: jnp.sin(x) * 2), (rand(3000, 96),)


@slow("tiny_loop_body")
def map_over_small_rows():
    def run(x, w):
        return lax.map(lambda row: jnp.tanh(row @ w), x)  # here

    return jax.jit(run), jax.jit(lambda x, w: jnp.tanh(x @ w)), (rand(2000, 24), rand(24, 24))


@slow("conv_as_framing")
def frames_by_patches():
    def run(x):
        return lax.conv_general_dilated_patches(x[:, None], (256,), (128,), "VALID")  # here

    def gathered(x):
        return x[:, jnp.arange(256)[:, None] + jnp.arange(0, x.shape[1] - 255, 128)]

    return jax.jit(run), jax.jit(gathered), (rand(4, 32_000),)


@slow("conv_as_framing")
def frames_by_a_windowed_identity():
    window = np.hanning(256).astype(np.float32)

    def run(x):
        kernel = jnp.diag(window)[:, None, :]
        return lax.conv(x[:, None], kernel, (64,), "VALID")  # here

    def gathered(x):
        return x[:, jnp.arange(256)[:, None] + jnp.arange(0, 16_000 - 255, 64)] * window[:, None]

    return jax.jit(run), jax.jit(gathered), (rand(4, 16_000),)


@slow("large_kernel_conv")
def long_filter():
    def run(x, taps):
        return jnp.convolve(x, taps)  # here

    return jax.jit(run), jax.jit(jax.scipy.signal.fftconvolve), (rand(8000), rand(512) / 20)


@slow("large_kernel_conv")
def wide_blur():
    def run(image, kernel):
        return jax.scipy.signal.convolve2d(image, kernel, mode="same")  # here

    fixed = partial(jax.scipy.signal.fftconvolve, mode="same")
    return jax.jit(run), jax.jit(fixed), (rand(96, 96), rand(21, 21) / 20)


@slow("large_kernel_conv")
def moving_sum():
    def run(x):
        return lax.reduce_window(x, 0.0, lax.add, (512,), (1,), "VALID")  # here

    def by_cumsum(x):
        total = jnp.cumsum(jnp.pad(x, (1, 0)))
        return total[512:] - total[:-512]

    return jax.jit(run), jax.jit(by_cumsum), (rand(20_000) / 10,)


@slow("full_sort_for_top_k")
def best_indices():
    def run(scores):
        return jnp.argsort(scores, axis=-1)[:, ::-1][:, :5]  # here

    return jax.jit(run), jax.jit(lambda scores: lax.top_k(scores, 5)[1]), (rand(8, 4000),)


@slow("full_sort_for_top_k")
def smallest_without_jit():
    def run(x):
        ordered = jnp.sort(x)  # here
        return ordered[:10]

    return run, lambda x: -lax.top_k(-x, 10)[0], (rand(50_000),)


@slow("vmap_cond_to_select")
def rare_expensive_branch():
    def one(flag, m):
        return lax.cond(flag, lambda m: jnp.tanh(m @ m) @ m, lambda m: m, m)  # here

    mapped = jax.jit(lambda flags, ms: lax.map(lambda pair: one(*pair), (flags, ms)))
    return jax.jit(jax.vmap(one)), mapped, (jnp.arange(16) == 3, rand(16, 128, 128) / 10)


@slow("vmap_cond_to_select")
def switch_in_an_inner_jit():
    @jax.jit
    def one(kind, x):
        return lax.switch(kind, [jnp.negative, jnp.sort, jnp.cumsum], x)  # here

    mapped = jax.jit(lambda kinds, xs: lax.map(lambda pair: one(*pair), (kinds, xs)))
    return jax.vmap(one), mapped, (jnp.zeros(16, int).at[0].set(1), rand(16, 2000))


@slow("copy_in_loop")
def old_value_read_after_the_write():
    def run(buffer):
        def body(i, carry):
            old, total = carry
            new = old.at[i].set(1.0)  # here
            return new, total + old[i + 1] * new[i + 2]

        return lax.fori_loop(0, 100, body, (buffer, 0.0))[1]

    def read_the_new(buffer):
        def body(i, carry):
            new = carry[0].at[i].set(1.0)
            return new, carry[1] + new[i + 1] * new[i + 2]

        return lax.fori_loop(0, 100, body, (buffer, 0.0))[1]

    return jax.jit(run), jax.jit(read_the_new), (rand(200_000),)


@slow("copy_in_loop")
def rows_swapped_in_place():
    def run(table):
        def swap(i, t):
            return t.at[i].set(t[-1 - i]).at[-1 - i].set(t[i])  # here

        return lax.fori_loop(0, 100, swap, table)

    def read_the_new(table):
        def swap(i, t):
            pair = jnp.array([i, -1 - i])
            return t.at[pair].set(t[pair[::-1]])

        return lax.fori_loop(0, 100, swap, table)

    return jax.jit(run), jax.jit(read_the_new, donate_argnums=0), (rand(1000, 256),)


@slow("large_intermediate")
def pairwise_differences_without_jit():
    def run(x, y):
        difference = x[:, None] - y[None]  # here
        return jnp.einsum("ijk,ijk->ij", difference, difference)

    def expanded(x, y):
        return (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * x @ y.T

    return run, jax.jit(expanded), (rand(400, 64), rand(400, 64, seed=1))


@slow("large_intermediate")
def kernel_matrix_times_vector():
    def run(x, v):
        return jnp.exp(-jnp.abs(x[:, None] - x)) @ v  # here

    def in_chunks(x, v):
        return lax.map(lambda point: jnp.exp(-jnp.abs(point - x)) @ v, x, batch_size=100)

    return jax.jit(run), jax.jit(in_chunks), (rand(2500), rand(2500, 4) / 50)


@slow("host_callback_in_loop")
def logging_each_step():
    def run(x):
        def step(h, _):
            jax.debug.callback(lambda value: None, h.sum())  # here
            return jnp.cos(h), None

        return lax.scan(step, x, length=50)[0]

    def log_afterwards(x):
        h, sums = lax.scan(lambda h, _: (jnp.cos(h), h.sum()), x, length=50)
        jax.debug.callback(lambda values: None, sums)
        return h

    return jax.jit(run), jax.jit(log_afterwards), (rand(8),)


@slow("host_callback_in_loop")
def sequential_callback_under_vmap():
    def cube_root(x, method):
        return jax.pure_callback(np.cbrt, jax.typeof(x), x, vmap_method=method)  # here

    one_by_one, batched = (partial(cube_root, method=m) for m in ("sequential", "expand_dims"))
    return jax.jit(jax.vmap(one_by_one)), jax.jit(jax.vmap(batched)), (rand(50),)


@slow("dead_code_eliminated")
def result_not_returned():
    def run(a):
        product = a @ a  # here
        return a.sum() + product.ndim

    return jax.jit(run), jax.jit(lambda a: (a.sum() + 2, a @ a)), (rand(256, 256),)


@slow("dead_code_eliminated")
def timing_loop_that_drops_its_work():
    def run(a):
        def body(_, count):
            jnp.linalg.inv(a)  # here
            return count + 1

        return lax.fori_loop(0, 10, body, 0)

    def kept(a):
        return lax.fori_loop(0, 10, lambda _, c: (c[0] + 1, jnp.linalg.inv(c[1])), (0, a))

    return jax.jit(run), jax.jit(kept), (rand(128, 128),)


@healthy
def mlp_gradient():
    def loss(layers, x):
        for w in layers[:-1]:
            x = jax.nn.relu(x @ w)
        return (x @ layers[-1]).mean()

    return jax.jit(jax.grad(loss)), (
        [rand(128, 256), rand(256, 256), rand(256, 512)],
        rand(64, 128),
    )


@healthy
def cnn_gradient():
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.relu(lax.conv(x, kernel, (1, 1), "SAME"))
        return (x**2).mean()

    return jax.jit(jax.grad(loss)), ([rand(8, 3, 3, 3), rand(8, 8, 3, 3)], rand(4, 3, 32, 32))


@healthy
def patch_embedding():
    embed = jax.jit(lambda x, kernel: lax.conv(x, kernel, (16, 16), "VALID"))
    return embed, (rand(2, 3, 224, 224), rand(64, 3, 16, 16))


@healthy
def attention():
    attend = jax.jit(lambda q, k, v: jax.nn.softmax(q @ k.mT / 6) @ v)
    return attend, tuple(rand(4, 1024, 32, seed=i) for i in range(3))


@healthy
def rnn():
    def run(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]

    return jax.jit(run), (rand(32, 32), rand(1500, 32))


@healthy
def sort():
    return jax.jit(jnp.sort), (rand(20_000),)


@healthy
def median():
    return jax.jit(lambda x: (jnp.median(x), jnp.sort(x)[len(x) // 2])), (rand(20_000),)


@healthy
def solve():
    return jax.jit(jnp.linalg.solve), (rand(200, 200), rand(200))


@healthy
def zeros_like():
    return jax.jit(jnp.zeros_like), (rand(1000, 1000),)


@healthy
def optimizer_over_many_leaves():
    update = jax.jit(partial(jax.tree.map, lambda p, g: p - 0.1 * g))
    return update, ([rand(32, 32)] * 60, [rand(32, 32)] * 60)


@healthy
def cheap_cond_under_vmap():
    return jax.jit(jax.vmap(lambda x: lax.cond(x > 0, jnp.sqrt, jnp.negative, x))), (rand(10_000),)


@healthy
def scalar_arguments():
    scale = jax.jit(lambda x, factor: x @ x * factor)
    return lambda x: scale(x, 2.0) + 1, (rand(256, 256),)
