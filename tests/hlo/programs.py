"""Real programs to compile, and a way to write small ones by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SQUARE = np.eye(64, dtype=np.float32) * 3 + 0.01


def attention(x):
    return jax.nn.softmax(x @ x.T / 8) @ x


def cnn(x):
    image, kernel = x.reshape(4, 4, 16, 16), x[:2].reshape(8, 4, 2, 2)
    features = lax.conv(image, kernel, (2, 2), "SAME")
    return lax.reduce_window(features, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").sum()


def nested_scan(x):
    def outer(carry, _):
        return lax.scan(lambda c, _: (c @ x, None), carry, length=5)[0], None

    return lax.scan(outer, x, length=3)[0]


def until_small(x):
    return lax.while_loop(lambda c: c[0, 0] > 1, lambda c: c @ x / 9, x)


def framed(x):
    frames = lax.conv_general_dilated_patches(x[:, None], (256,), (128,), "VALID")
    return jnp.abs(jnp.fft.rfft(frames, axis=1))


def oddly_named(x):
    with jax.named_scope('a "quoted", {braced} \\ scöpe'):
        return jnp.sin(x)


PROGRAMS = {
    "attention": attention,
    "attention gradient": jax.grad(lambda x: attention(x).sum()),
    "cnn gradient": jax.grad(cnn),
    "nested scan": nested_scan,
    "while": until_small,
    "switch": lambda x: lax.switch(x[0, 0].astype(int), [jnp.sin, jnp.exp, lambda y: y @ y], x),
    "sort": lambda x: (jnp.argsort(x), lax.top_k(x, 3), jnp.cumsum(x, 1), jnp.argmax(x)),
    "linear algebra": lambda x: (jnp.linalg.solve(x, x), jnp.linalg.eigh(x), jnp.linalg.qr(x)),
    "scatter": lambda x: x.at[jnp.array([1, 5])].add(x[jnp.array([2, 0])]) * np.arange(64),
    "fft": lambda x: framed(x.reshape(2, -1)),
    "random": lambda x: (
        x.astype(jnp.float8_e4m3fn).astype(jnp.bfloat16)
        + jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)
    ),
    "callback": lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    "odd names": oddly_named,
    "long tuple": lambda x: [x + n for n in range(12)],
}


def entry(*instructions, before=""):
    return f"HloModule m\n{before}\nENTRY main {{\n  " + "\n  ".join(instructions) + "\n}\n"
