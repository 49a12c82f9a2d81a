"""The window that the JAX and torch workloads share. It imports neither framework."""

import numpy as np
from numpy.typing import NDArray


def hann(n_fft: int) -> NDArray[np.float64]:
    """The periodic Hann window."""
    return np.hanning(n_fft + 1)[:-1] if n_fft > 1 else np.ones(1)
