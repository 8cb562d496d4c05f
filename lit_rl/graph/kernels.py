"""Fast implementations of common operators, which write into preallocated memory.

Most use NumPy, whose overhead for each call is a third of torch's. A kernel takes the output array and then the
operator's own arguments, with arrays for tensors. It returns the calls that compute the output, with arguments bound.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import from_numpy, fx

from lit_rl.graph.processor import SMALL, tanh_is_slow, unpacked_width

aten = torch.ops.aten

Calls = Iterator[Callable[[], Any]]
Kernel = Callable[..., Calls]

TORCH_FROM = 2**11  # From this many elements, torch's faster loops make up for its overhead.
ONE_THREAD_UP_TO = 2**17  # NumPy gets up to this many elements if torch is limited to one thread.
LARGE_UP_TO = 2**20  # This is the limit for the kernels in `_FAST_WHEN_LARGE`.

_DTYPES = {torch.float32, torch.float64, torch.int64, torch.bool}
_ALLOCATION = {"dtype", "layout", "device", "pin_memory", "memory_format"}  # The output array already has these.

# For these operators, `torch.<name>` takes the same arguments as `aten.<name>`, and costs about 1 µs less per call.
_FUNCTIONS = frozenset(
    "_foreach_add_ _foreach_lerp_ _fused_adam_ _fused_adamw_ add addcmul addmm amax argmax cat clamp div exp gather "
    "mean mm mul neg ones_like relu scatter_add select squeeze stack sub sum t tanh unsqueeze".split()
)


@cache
def _filled(value: int, shape: tuple[int, ...], dtype: np.dtype) -> ndarray:
    return np.full(shape, value, dtype)


def _ufunc(ufunc: np.ufunc, out: ndarray, x: Any, y: Any = None) -> Calls:
    dtype = (x if isinstance(x, ndarray) else y).dtype
    # A Python number would be converted at every call.
    operands = [v if isinstance(v, ndarray) else np.array(v, np.result_type(dtype, v)) for v in (x, y) if v is not None]
    yield partial(ufunc, *operands, out=out)


def _assign(out: ndarray, value: Any) -> Calls:
    yield partial(out.__setitem__, ..., value)


def _random(method: Callable[..., Any], out: ndarray, like: ndarray) -> Calls:
    yield partial(method, from_numpy(out))


def _relu(out: ndarray, x: ndarray) -> Calls:
    if x.size > TORCH_FROM and np.shares_memory(x, out):
        yield from_numpy(out).relu_
    else:
        yield from _ufunc(np.maximum, out, x, _filled(0, x.shape, x.dtype))  # An array of 0s is 3x as fast as a scalar.


def _tanh(out: ndarray, x: ndarray) -> Calls:
    if x.size > TORCH_FROM and x.dtype == np.float32 and tanh_is_slow():  # 2 sigmoid(2x) - 1, within 2e-7
        yield from _ufunc(np.add, out, x, x)
        yield from_numpy(out).sigmoid_
        yield from _ufunc(np.add, out, out, out)
        yield from _ufunc(np.subtract, out, out, 1)
    else:
        yield from _ufunc(np.tanh, out, x)


def _elu_slope(x: ndarray, slope: ndarray) -> Calls:
    yield from _ufunc(np.minimum, slope, x, _filled(0, x.shape, x.dtype))
    yield from _ufunc(np.exp, slope, slope)


def _elu(out: ndarray, x: ndarray, alpha: float = 1) -> Calls:
    """This uses exp(x) - 1, which is within 1e-7 of expm1(x) and much faster."""
    yield from _elu_slope(x, below := np.empty_like(out))
    yield from _ufunc(np.subtract, below, below, 1)
    if alpha == 1:
        yield from _ufunc(np.maximum, out, x, below)
    else:
        yield from _ufunc(np.multiply, below, below, alpha)
        yield from _relu(out, x)
        yield from _ufunc(np.add, out, out, below)


def _elu_backward(out: ndarray, gradient: ndarray, *options: Any) -> Calls:
    *settings, x = options
    if settings != [1, 1, 1, False]:  # another form of ELU, such as SELU
        yield from _torch_backward(aten.elu_backward, out, gradient, *options)
    else:
        yield from _elu_slope(x, slope := np.empty_like(out))
        yield from _ufunc(np.multiply, out, gradient, slope)


def _torch_backward(operator: Any, out: ndarray, *args: Any) -> Calls:
    tensors = [from_numpy(each) if isinstance(each, ndarray) else each for each in args]
    yield partial(operator.grad_input.op, *tensors, grad_input=from_numpy(out))


def _power(out: ndarray, x: ndarray, exponent: float) -> Calls:
    if exponent == 1:
        return _assign(out, x)
    return _ufunc(np.square, out, x) if exponent == 2 else _ufunc(np.power, out, x, exponent)


def _addcmul(out: ndarray, x: ndarray, left: ndarray, right: ndarray, value: float = 1) -> Calls:
    yield from _ufunc(np.multiply, out, left, right)
    if value != 1:
        yield from _ufunc(np.multiply, out, out, value)
    yield from _ufunc(np.add, out, x, out)


def _clamp(out: ndarray, x: ndarray, low: Any = None, high: Any = None) -> Calls:
    for ufunc, bound in ((np.maximum, low), (np.minimum, high)):
        if bound is not None:
            yield from _ufunc(ufunc, out, x, bound)
            x = out


def _where(out: ndarray, condition: ndarray, chosen: Any, other: ndarray) -> Calls:
    yield from _assign(out, other)
    yield partial(np.copyto, out, chosen, where=condition)


def _mse(out: ndarray, x: ndarray, target: ndarray, reduction: int = 1) -> Calls:
    squares = np.empty(np.broadcast_shapes(x.shape, target.shape), out.dtype) if reduction else out
    yield from _ufunc(np.subtract, squares, x, target)
    yield from _ufunc(np.square, squares, squares)
    if reduction:
        yield from (_mean if reduction == 1 else _sum)(out, squares)


def _mse_backward(out: ndarray, gradient: ndarray, x: ndarray, target: ndarray, reduction: int) -> Calls:
    yield from _ufunc(np.subtract, out, x, target)
    yield from _ufunc(np.multiply, out, out, gradient)
    yield from _ufunc(np.multiply, out, out, 2 / x.size if reduction == 1 else 2)


def _matmul(out: ndarray, left: ndarray, right: ndarray) -> Calls:
    contiguous = out.ndim == 2 and right.flags.forc  # so that its blocks are views
    width = contiguous and unpacked_width(len(left), len(right), out.shape[1], transposed=right.flags.f_contiguous)
    if width:
        right, out = (each.reshape(len(each), -1, width).swapaxes(0, 1) for each in (right, out))
        yield partial(np.matmul, left, right, out)
    else:
        yield partial(left.dot, right, out)


def _linear(out: ndarray, bias: ndarray, left: ndarray, right: ndarray) -> Calls:
    yield from _matmul(out, left, right)
    if out.size > TORCH_FROM:
        yield partial(from_numpy(out).add_, from_numpy(bias))
    else:
        yield from _ufunc(np.add, out, out, bias[None] if out.shape == (1, *bias.shape) else bias)


def _sum(out: ndarray, x: ndarray, axes: Sequence[int] | None = None, keepdims: bool = False) -> Calls:
    """A sum over the first or the last axes is computed as a matrix product with ones, which is four times as fast."""
    axes = sorted(axis % max(x.ndim, 1) for axis in axes or range(x.ndim))
    ones = _filled(1, (x.size // out.size,), x.dtype)
    if x.flags.c_contiguous and axes == [*range(len(axes))]:
        return _matmul(out.reshape(-1), ones, x.reshape(len(ones), -1))
    if x.flags.c_contiguous and axes == [*range(x.ndim - len(axes), x.ndim)]:
        return _matmul(out.reshape(-1), x.reshape(-1, len(ones)), ones)
    return iter([partial(np.add.reduce, x, tuple(axes), None, out, keepdims)])


def _reduce(ufunc: Any, out: ndarray, x: ndarray, axes: Sequence[int], keepdims: bool = False) -> Calls:
    yield partial(ufunc.reduce, x, tuple(axes) if axes and x.ndim else None, None, out, keepdims)


def _mean(out: ndarray, x: ndarray) -> Calls:
    yield from _sum(out, x)
    yield from _ufunc(np.divide, out, out, x.size)


def _norm(out: ndarray, x: ndarray) -> Calls:
    yield lambda: np.sqrt(np.vdot(x, x), out)


def _argmax(out: ndarray, x: ndarray, axis: int | None = None, keepdims: bool = False) -> Calls:
    yield partial(x.argmax, axis, out, keepdims=keepdims)


def _cumsum(out: ndarray, x: ndarray, axis: int) -> Calls:
    yield partial(np.add.accumulate, np.atleast_1d(x), axis, None, np.atleast_1d(out))


def _cat(out: ndarray, parts: Sequence[ndarray], axis: int = 0) -> Calls:
    ends = np.cumsum([part.shape[axis] for part in parts])
    for piece, part in zip(np.split(out, ends[:-1], axis), parts, strict=True):
        if piece.__array_interface__ != part.__array_interface__:  # It may have been computed there already.
            yield from _assign(piece, part)


def _stack(out: ndarray, parts: Sequence[ndarray], axis: int = 0) -> Calls:
    return _cat(out, [np.expand_dims(part, axis) for part in parts], axis)


def _ufuncs(**ufuncs: np.ufunc) -> dict[Any, Kernel]:
    packets = {getattr(aten, name): ufunc for name, ufunc in ufuncs.items()}
    return {
        getattr(packet, overload): partial(_ufunc, ufunc)
        for packet, ufunc in packets.items()
        for overload in {"default", "Tensor", "Scalar"}.intersection(packet.overloads())
    }


# These return booleans or indices. Their operands may have any dtype, as long as all have the same.
_NOT_FLOAT = _ufuncs(
    gt=np.greater,
    ge=np.greater_equal,
    lt=np.less,
    le=np.less_equal,
    eq=np.equal,
    logical_and=np.logical_and,
    logical_and_=np.logical_and,
) | {aten.argmax.default: _argmax}

# These may write their result over an operand.
POINTWISE: dict[Any, Kernel] = {
    **_ufuncs(add=np.add, add_=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, minimum=np.minimum),
    **_ufuncs(neg=np.negative, abs=np.absolute, exp=np.exp, log=np.log, sqrt=np.sqrt),
    aten.rsub.Scalar: lambda out, x, number: _ufunc(np.subtract, out, number, x),
    aten.pow.Tensor_Scalar: _power,
    aten.relu.default: _relu,
    aten.tanh.default: _tanh,
    aten.elu.default: _elu,
    aten.elu_backward.default: _elu_backward,
    aten.threshold_backward.default: partial(_torch_backward, aten.threshold_backward),
    aten.tanh_backward.default: partial(_torch_backward, aten.tanh_backward),
}

PRODUCTS: dict[Any, Kernel] = {aten.mm.default: _matmul, aten.addmm.default: _linear}

_MASKED: dict[Any, Kernel] = {
    aten.where.self: _where,
    aten.masked_fill_.Scalar: lambda out, _, mask, value: iter([partial(np.copyto, out, value, where=mask)]),
}

_FROM_ANY_TYPE: dict[Any, Kernel] = {
    aten._to_copy.default: _assign,
    aten.new_zeros.default: lambda out, *_: _assign(out, 0),
    aten.rand_like.default: partial(_random, torch.Tensor.uniform_),
    aten.randn_like.default: partial(_random, torch.Tensor.normal_),
}

KERNELS: dict[Any, Kernel] = {
    **_NOT_FLOAT,
    **POINTWISE,
    **PRODUCTS,
    **_MASKED,
    **_FROM_ANY_TYPE,
    aten.clone.default: _assign,
    aten.addcmul.default: _addcmul,
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp,
    aten.amin.default: partial(_reduce, np.minimum),
    aten.amax.default: partial(_reduce, np.maximum),
    aten.mse_loss.default: _mse,
    aten.mse_loss_backward.default: _mse_backward,
    aten.linalg_vector_norm.default: _norm,
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.mean.default: _mean,
    aten.cumsum.default: _cumsum,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
}

# The tanh above is up to ten times as fast as torch's, and the other two call torch.
_FAST_WHEN_LARGE = (aten.tanh.default, aten.threshold_backward.default, aten.tanh_backward.default)


def options(node: fx.Node) -> dict[str, Any]:
    return {name: value for name, value in node.kwargs.items() if name not in _ALLOCATION}


def is_usable(node: Any, multiplications: float) -> bool:
    """Whether a kernel computes this node correctly and faster than torch. `multiplications` limits a matmul."""
    if node.target not in KERNELS:
        return False
    try:
        inspect.signature(KERNELS[node.target]).bind(None, *node.args, **options(node))
    except TypeError:  # The kernel lacks an argument, such as `alpha`.
        return False
    result, *operands = (each.meta["val"] for each in (node, *node.all_input_nodes))
    sizes = [each.numel() for each in (result, *operands)]
    if not (result.is_contiguous() and min(sizes) and _dtypes_agree(node.target, result, operands)):
        return False
    one_thread = torch.get_num_threads() == 1
    if node.target in PRODUCTS:
        return sizes[0] * len(node.args[-1].meta["val"]) <= multiplications and (one_thread or sizes[0] <= SMALL)
    return max(sizes) <= (LARGE_UP_TO if node.target in _FAST_WHEN_LARGE else ONE_THREAD_UP_TO if one_thread else SMALL)


def _dtypes_agree(operator: Any, result: Any, operands: list[Any]) -> bool:
    """Mixed dtypes are left to torch, since NumPy promotes them differently."""
    dtypes = {each.dtype for each in operands} - ({torch.bool} if operator in _MASKED else set())
    if not dtypes | {result.dtype} <= _DTYPES:
        return False
    if operator in _NOT_FLOAT:
        return len(dtypes) == 1
    return bool(result.is_floating_point() and (operator in _FROM_ANY_TYPE or dtypes == {result.dtype}))


def binding(target: Any) -> Any:
    """The fastest way to call an operator through torch."""
    if not isinstance(target, torch._ops.OpOverload):
        return target
    name, has_out = target.overloadpacket.__name__, any(each.is_out for each in target._schema.arguments)
    return getattr(torch, name) if target.namespace == "aten" and name in _FUNCTIONS and not has_out else target
