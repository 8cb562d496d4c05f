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

_AVX512_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")


@cache
def mkl_is_slow() -> bool:
    """torch's default library leaves AVX-512 unused on AMD's processors."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu["cpu_name"] and cpu.get("avx512_f", False)


@cache
def _numpy_blas() -> ThreadpoolController:
    """The OpenBLAS of NumPy's wheels. Any other BLAS may be torch's too, and is left alone."""
    return ThreadpoolController().select(prefix="libscipy_openblas")


def numpy_multiplications() -> float:
    """The largest product to give NumPy, with the threads as they are now."""
    found = _numpy_blas().info()
    if not found or any(blas["num_threads"] > 1 for blas in found):
        return BLAS_THREADS_FROM
    fastest = mkl_is_slow() and all(blas["architecture"] in _AVX512_KERNELS for blas in found)
    return math.inf if fastest and torch.get_num_threads() == 1 else ONEDNN_FROM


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
