"""A traced graph gives what its function does."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import numpy as np
import pytest
import torch
from helpers import fit, small
from threadpoolctl import threadpool_info
from torch.nn.functional import conv2d, elu, linear, mse_loss

from lit_rl import DQN
from lit_rl.graph import kernels, passes, plan, processor
from lit_rl.graph.graph import Graph, UntraceableError
from lit_rl.graph.processor import limit_threads


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: torch.cat([x.t(), x.t()]).view(-1).mul_(2),
        lambda x, w: (x @ w).sum(dim=None) + x.sum((0, 1), keepdim=True) + x.mean() + x.view(2, 2, 4).sum(1).sum(0),
        lambda x, w: (x * 2)[1:, ::2].add_(1).t()[-1] ** 2 + x[0, :3].abs() ** 0.5 + x[1, :3] ** 1,
        lambda x, w: torch.where(x > 0, x, 1 - x).clamp(max=0.5) * (x > 0).long() / (x <= 1).sum(),
        lambda x, w: (x * 2).argmax(0) + (x * 2).argmax() + (x.double() * w[0, 0]).argmax(0, keepdim=True),
        lambda x, w: (x.sum().add_(1) / 0).minimum(w.t()[0].exp().log()),
        lambda x, w: (x * 2).unsqueeze_(0).transpose_(1, 2) + x[0] @ w,
        lambda x, w: torch.cat([(x * 2).view(-1), w[0], (x + 1).view(-1)[:5], x.new_zeros(0), (x - w).t().flatten()]),
        lambda x, w: torch.stack([x, x * w], -1).cumsum(1).masked_fill_(w[..., None] > 0, 3).sum(-1),
        lambda x, w: mse_loss(x, w) + mse_loss(x, w, reduction="sum") + mse_loss(x, w, reduction="none"),
        lambda x, w: (
            torch.addcmul(x, w, w[0], value=-2).add(x, alpha=3) + (x > 0).float() + torch.tensor([1.0, 2, 3, 4])
        ),
        lambda x, w: (x.long() > 0.5) & ((x * 99).to(torch.uint8) >= 3) | (x.view(torch.int32) == 0),
        lambda x, w: torch.linalg.vector_norm(x) + torch.linalg.vector_norm(x.t(), 1) + x.div(w, rounding_mode="floor"),
        lambda x, w: ((x * 99).long() >> 1) + torch.rsub(x, 1, alpha=2) + x[:, :0].sum(-1) + x.sum().cumsum(0),
        lambda x, w: torch.mul(torch.add(x, w, out=(y := x * 2)), y.t().clone(), out=y).sin() + y,
        lambda x, w: (y := x * 2).t() + torch.max(x + w, 0, out=(y[0], x[0].long()))[0] + y,
        lambda x, w: (y := (x @ w).t() * 2).detach().unsqueeze_(0).sum(0) + y[0],
        lambda x, w: torch.cat([(x.repeat(16, 16).view(-1) * 2)[1:].relu(), w[0, :1]]),
        lambda x, w: (
            conv2d(x[None, None].to(memory_format=torch.channels_last, copy=True), w.view(4, 1, 2, 2))
            .movedim(1, -1)
            .flatten(1)
        ),
        lambda x, w: x.amin(0) + x.amax(-1, keepdim=True) + x.amax() + x.amin((0, 1)) + x[0, 0].amax(0),
        lambda x, w: elu(x * 3) + elu(x.t(), alpha=2.0),
        lambda x, w: sum(torch.ops.aten.elu_backward(w, alpha, 1, 1, False, x * 2) for alpha in (1, 2)),
        lambda x, w: torch.rand_like(x) + torch.randn_like(x) + torch.randn_like(x[0].double()),
    ],
)
@pytest.mark.filterwarnings("error")
def test_each_kernel_gives_what_torch_does(function):
    weight, first, second = torch.randn(3, 4, 4)
    graph = Graph(lambda x: [function(x, weight)], [weight])
    for x in (first, second):
        with torch.random.fork_rng():
            result = graph(x)[0]
        torch.testing.assert_close(result, function(x, weight))
        weight += 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x * 2 if x.sum() > 0 else x,
        lambda x: torch.add(x, 1, out=torch.empty(0)),
    ],
)
def test_a_function_that_a_graph_would_get_wrong_is_refused(function):
    weight = torch.ones(4)
    with pytest.raises(UntraceableError):
        Graph(lambda x: [function(x * weight.add_(1))], [weight])(torch.randn(4))
    assert weight.tolist() == [1] * 4


def test_an_update_and_acting_run_on_the_kernels(monkeypatch):
    def counted(operator, kernel):
        @wraps(kernel)
        def build(*args, **kwargs):
            return [*kernel(*args, **kwargs), partial(ran.add, operator.overloadpacket.__name__)]

        return build

    ran = set()
    for operator, kernel in kernels.KERNELS.items():
        monkeypatch.setitem(kernels.KERNELS, operator, counted(operator, kernel))
    model = fit(small(DQN, compile="auto", total_steps=4, exploration_initial_eps=1.0, exploration_final_eps=1.0))
    assert ran >= {"addmm", "mm", "relu", "threshold_backward", "mse_loss", "mse_loss_backward", "sum", "cat"}
    ran.clear()
    model.greedy((np.zeros((1, 4), np.float32),))
    assert ran == {"addmm", "relu", "argmax"}


# Each takes square matrices and gives one. Some give views or write in place, and some have no kernel.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.tanh() * b[0],
    lambda a, b: (a @ b / len(a)).relu(),
    lambda a, b: linear(a, b, a[1]).clamp(-1, 1),
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand_as(b) - b,
    lambda a, b: a.add_(b.sin()),
    lambda a, b: a.relu_(),
    lambda a, b: torch.sub(b * 0.5, 1, out=a),
    lambda a, b: a.copy_(b * 0.5),
    lambda a, b: a - b[0, 0],
    lambda a, b: a.softmax(-1),
    lambda a, b: torch.cat([(a * 2).flatten(), (b + 1).flatten()]).view(2, *a.shape)[1],
    lambda a, b: torch.stack([a, b]).unbind()[0],
    lambda a, b: a.repeat(9, 1).split(len(a))[3],
    lambda a, b: torch.ops.aten.tanh_backward(a, b.tanh()),
]


def random_program(seed):
    def program(x, weight):
        rng, values = random.Random(seed), [x * 1, weight]
        for _ in range(20):
            values.append(rng.choice(OPERATIONS)(*rng.choices(values[-5:] + values[:2], k=2)))
        return values[-3:]

    return program


@pytest.mark.parametrize("seed", range(18))
def test_values_that_share_memory_keep_apart(seed):
    size, program = (3, 64, 190)[seed % 3], random_program(seed)
    weight, *inputs = (each.clone() for each in torch.randn(3, size, size, dtype=torch.float64))
    graph, twin = Graph(lambda x: program(x, weight), [weight]), weight.clone()
    with limit_threads(1 + seed % 2):
        for x in inputs:
            torch.testing.assert_close((graph(x), weight), (program(x, twin), twin))


@pytest.mark.parametrize(("most", "onednn"), [(0, False), (0, True), (2**18, True), (math.inf, False)])
def test_large_products_by_each_library(most, onednn, monkeypatch):
    monkeypatch.setattr(passes, "is_amd", lambda: True)
    monkeypatch.setattr(passes, "mkl_is_slow", lambda: onednn and torch.backends.mkldnn.is_available())
    for module in (passes, plan):
        monkeypatch.setattr(module, "numpy_multiplications", lambda: most)
    weight, inputs = torch.randn(256, 300), torch.randn(160, 256)
    function = lambda x: [linear(x, weight[:, 44:], weight[:, 0]).relu().t() @ x[:, :3], x @ weight]  # noqa: E731
    with limit_threads(1):
        results = Graph(function, [weight])(inputs)
    torch.testing.assert_close(results, function(inputs), atol=1e-2, rtol=1e-4)


def test_tanh_by_way_of_sigmoid_keeps_its_accuracy_and_its_limits(monkeypatch):
    monkeypatch.setattr(kernels, "tanh_is_slow", lambda: True)
    ends = torch.tensor([0, 3e38, -3e38, math.inf, -math.inf, math.nan])
    inputs = torch.cat([ends, torch.linspace(-12, 12, 30_000)])
    (result,) = Graph(lambda x: [x.tanh()], [ends])(inputs)
    assert result[:5].tolist() == [0, 1, -1, 1, -1]
    torch.testing.assert_close(result.double(), inputs.double().tanh(), atol=2e-7, rtol=0, equal_nan=True)


def test_products_in_blocks_follow_their_weights(monkeypatch):
    monkeypatch.setattr(processor, "_blas_has_avx512", lambda: True)
    assert [processor.unpacked_width(64, 128, 128, transposed) for transposed in (False, True)] == [32, 8]
    weight, inputs = torch.randn(128, 128), torch.randn(64, 128)
    function = lambda x: [x @ weight, x @ weight.t(), x.t() @ x]  # noqa: E731
    with limit_threads(1):
        graph = Graph(function, [weight])
        for _ in range(2):
            torch.testing.assert_close(graph(inputs), function(inputs), atol=1e-3, rtol=1e-4)
            weight.neg_()


def test_threads_that_share_a_graph_get_their_own_results():
    weight = torch.eye(128)
    graph = Graph(lambda x: [x @ weight @ weight], [weight], arrays=True)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda value: graph(np.full((8, 128), value, np.float32))[0], range(400)))
    assert [set(result.flat) for result in results] == [{value} for value in range(400)]


def test_weights_may_move_to_shared_memory():
    weight, inputs = torch.ones(2, 8)
    graph = Graph(lambda x: [x * weight], [weight])
    graph(inputs)
    weight.share_memory_().fill_(3)
    assert graph(torch.ones(8))[0].tolist() == [3] * 8


def test_thread_limits_are_undone():
    before = threadpool_info()
    with limit_threads(1):
        assert {pool["num_threads"] for pool in threadpool_info() if pool["prefix"] == "libscipy_openblas"} <= {1}
    assert threadpool_info() == before
