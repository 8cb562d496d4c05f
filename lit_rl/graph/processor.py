"""Choosing the library that multiplies matrices on this processor, and the number of threads.

torch and NumPy each have a pool of threads that spin while they wait. With both in use, an update takes thirty times as
long, so NumPy is only ever given work for one thread.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

SMALL = 2**15  # torch uses several threads for tensors with more elements than this.

# These are sizes of a matrix product, counted in multiplications.
BLAS_THREADS_FROM = 2**18  # From here on, NumPy's BLAS uses several threads.
ONEDNN_FROM = 1_250_000  # From here on, oneDNN makes up for its extra 10 µs of overhead.


def is_amd() -> bool:
    """On AMD, torch's default library, MKL, runs generic code, which is slow on thin matrices and has no AVX-512."""
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def mkl_is_slow() -> bool:
    """Whether oneDNN can use AVX-512 where MKL does not, and so runs large products twice as fast."""
    return is_amd() and torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_f", False)


def tanh_is_slow() -> bool:
    """Without AVX-512 registers, NumPy's tanh must look its coefficients up in memory."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


@cache
def _numpy_blas() -> ThreadpoolController:
    """The OpenBLAS of NumPy's wheels. Any other BLAS may be torch's too, and is left alone."""
    return ThreadpoolController().select(prefix="libscipy_openblas")


def _blas_has_avx512() -> bool:
    return any(blas["architecture"] in ("SkylakeX", "Cooperlake", "SapphireRapids") for blas in _numpy_blas().info())


def numpy_multiplications() -> float:
    """The size of the largest matrix product that NumPy should compute, under the current thread limits."""
    found = _numpy_blas().info()
    if not found or any(blas["num_threads"] > 1 for blas in found):
        return BLAS_THREADS_FROM
    full_speed = _blas_has_avx512() or not mkl_is_slow()
    return math.inf if is_amd() and full_speed and torch.get_num_threads() == 1 else ONEDNN_FROM


def unpacked_width(rows: int, inner: int, columns: int, transposed: bool) -> int | None:
    """How many of a product's columns to compute at a time, so that OpenBLAS does not pack (copy) its operands.

    With AVX-512 it skips packing up to a million multiplications, and 1,200 results if the right one is `transposed`.
    """
    width = 8 if transposed else 32
    fits = rows * inner * width <= 10**6 < rows * inner * columns and (rows * width <= 1_200 or not transposed)
    return width if fits and columns % width == 0 and _blas_has_avx512() else None


@contextmanager
def limit_threads(threads: int | None) -> Iterator[None]:
    """Limit torch to this many threads, and NumPy to one."""
    available = torch.get_num_threads()
    torch.set_num_threads(min(available, threads or available))
    try:
        with _numpy_blas().limit(limits=1):
            yield
    finally:
        torch.set_num_threads(available)
