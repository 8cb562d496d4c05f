"""Which library multiplies matrices on this processor, and on how many threads.

torch and NumPy each have a pool of threads that spin while they wait. With both in use, an update takes thirty times as
long, so NumPy is only ever given work for one thread.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

SMALL = 2**15  # elements, beyond which torch uses its threads

# Counts of multiplications in one product:
BLAS_THREADS_FROM = 2**18  # NumPy's BLAS would start its threads.
ONEDNN_FROM = 1_250_000  # oneDNN repays the 10 µs more that it takes to start.


def is_amd() -> bool:
    """There MKL, torch's default library, takes a generic path, which is slow on thin matrices and has no AVX-512."""
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def mkl_is_slow() -> bool:
    """Whether oneDNN can use AVX-512 where MKL does not, and so runs large products twice as fast."""
    return is_amd() and torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx512_f", False)


def tanh_is_slow() -> bool:
    """NumPy's looks its coefficients up in memory where it has no AVX-512 registers to hold them."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


@cache
def _numpy_blas() -> ThreadpoolController:
    """The OpenBLAS of NumPy's wheels. Any other BLAS may be torch's too, and is left alone."""
    return ThreadpoolController().select(prefix="libscipy_openblas")


def _blas_has_avx512() -> bool:
    return any(blas["architecture"] in ("SkylakeX", "Cooperlake", "SapphireRapids") for blas in _numpy_blas().info())


def numpy_multiplications() -> float:
    """The largest product to give NumPy, with the threads as they are now."""
    found = _numpy_blas().info()
    if not found or any(blas["num_threads"] > 1 for blas in found):
        return BLAS_THREADS_FROM
    full_speed = _blas_has_avx512() or not mkl_is_slow()
    return math.inf if is_amd() and full_speed and torch.get_num_threads() == 1 else ONEDNN_FROM


def unpacked_width(rows: int, inner: int, columns: int, transposed: bool) -> int | None:
    """How many of a product's columns to compute at a time, so that OpenBLAS does not first copy its operands.

    With AVX-512 it spares that up to a million multiplications and, if the right one is `transposed`, 1,200 results.
    """
    width = 8 if transposed else 32
    fits = rows * inner * width <= 10**6 < rows * inner * columns and (rows * width <= 1_200 or not transposed)
    return width if fits and columns % width == 0 and _blas_has_avx512() else None


@contextmanager
def limit_threads(threads: int | None) -> Iterator[None]:
    """At most so many for torch, and one for NumPy."""
    available = torch.get_num_threads()
    torch.set_num_threads(min(available, threads or available))
    try:
        with _numpy_blas().limit(limits=1):
            yield
    finally:
        torch.set_num_threads(available)
