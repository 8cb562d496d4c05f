"""Whatever a user does to a model, tracing gives the results of eager torch, or gives way to it."""

import copy
import logging
import random
from contextlib import ExitStack
from functools import partial, partialmethod

import numpy as np
import pytest
import torch
from helpers import fit, saved, small
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from test_compile import assert_same_training, run
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lit_rl import DQN, HogwildStrategy, load_policy
from lit_rl.core import inference
from lit_rl.core.update import compilation, learner
from lit_rl.core.update.optimizers import make_optimizer
from lit_rl.graph import processor
from lit_rl.graph.traceable import LAYERS
from lit_rl.nn.networks import follow
from lit_rl.utils.errors import ConfigError

# A large `eps` keeps Adam from blowing the rounding errors of vanishing gradients up to whole steps.
TINY = {"total_steps": 12, "learning_starts": 4, "batch_size": 5, "hidden_sizes": [], "learning_rate": 0.02}
TINY |= {"optimizer": partial(torch.optim.Adam, eps=1e-3), "exploration_fraction": 0.01}
OBS = (np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32),)


def both(compile="auto", trainer=lambda: {}, **settings):
    """Trains with and without tracing, and compares. Returns the first model, and whether it ended traced."""
    eager, _ = run(DQN, trainer(), compile=False, **TINY | settings)
    model, traced = run(DQN, trainer(), compile=compile, **TINY | settings)
    assert_same_training(model, eager)
    return model, traced


def encoder(*makers):
    return lambda space: nn.Sequential(nn.Linear(4, 16), *(make() for make in makers))


def shaped(shape, *layers):
    return nn.Sequential(nn.Unflatten(1, shape), *layers, nn.Flatten(), nn.LazyLinear(16))


def line(*layers):
    return shaped((4, 4), *layers)


def image(*layers):
    return shaped((1, 4, 4), nn.Conv2d(1, 4, 2), *layers)


class Call(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer, self.count = function, layer, 0
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        return self.function(self, x)


ACTIVATIONS = "ELU GELU Hardtanh Identity LeakyReLU Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Tanh".split()
# Each draws a block from 16 features to 16.
KNOWN = [
    *(lambda r, name=name: getattr(nn, name)() for name in ACTIVATIONS),
    lambda r: nn.Sequential(nn.Linear(16, 16, r.random() < 0.5), r.choice([nn.ReLU, nn.ELU, nn.SiLU])(inplace=True)),
    lambda r: nn.Softmax(r.choice([0, 1])),
    lambda r: nn.Dropout(r.random() / 2),
    lambda r: nn.BatchNorm1d(16, momentum=r.random(), affine=r.random() < 0.5, track_running_stats=True),
    lambda r: nn.LayerNorm(16, bias=r.random() < 0.5),
    lambda r: nn.RMSNorm(16),
    lambda r: line(nn.Conv1d(4, 4, 3, padding=1, groups=r.choice([1, 2]), padding_mode=r.choice(["zeros", "reflect"]))),
    lambda r: line(nn.MaxPool1d(2, r.choice([1, 2])), nn.AvgPool1d(2)),
    lambda r: image(nn.BatchNorm2d(4), nn.MaxPool2d(2, ceil_mode=r.random() < 0.5)),
    lambda r: image(nn.GroupNorm(r.choice([1, 2]), 4), nn.AvgPool2d(2, 1)),
    lambda r: image(nn.Dropout2d(0.3), nn.AdaptiveAvgPool2d(r.choice([1, 2]))),
]
OTHERS = [
    lambda r: parametrizations.spectral_norm(nn.Linear(16, 16), n_power_iterations=r.choice([1, 2])),
    lambda r: parametrizations.weight_norm(nn.Linear(16, 16)),
    lambda r: r.choice([nn.RReLU, nn.AlphaDropout, nn.Hardswish, nn.LogSigmoid, nn.Softsign])(),
    lambda r: line(nn.InstanceNorm1d(4, track_running_stats=r.random() < 0.5), nn.GLU()),
    lambda r: line(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)),
    lambda r: line(Call(lambda self, x: self.layer(x)[0], r.choice([nn.GRU, nn.LSTM])(4, 3, batch_first=True))),
    lambda r: image(nn.ConvTranspose2d(4, 4, 2), nn.PixelShuffle(2), nn.Upsample(scale_factor=0.5)),
]


def draw(blocks, seed, among):
    """An encoder of one share of the blocks, in a random order. So many seeds in a row use each block once."""
    order = random.Random(seed // among).sample(blocks, len(blocks))
    return lambda space: encoder(*(partial(block, random.Random(seed)) for block in order[seed % among :: among]))(
        space
    )


@pytest.mark.parametrize("seed", range(3))
def test_modules_drawn_from_the_known_layers_are_traced_and_learn_as_eager_ones(seed):
    assert both(encoder=draw(KNOWN, seed, among=3))[1]


@pytest.mark.parametrize("seed", range(2))
def test_modules_drawn_from_other_layers_are_traced_on_request_and_learn_as_eager_ones(seed):
    build = draw(OTHERS, seed, among=2)
    assert not compilation.may_trace(small(DQN, encoder=build), "auto")
    assert both(True, encoder=build)[1]


def test_the_draws_cover_every_known_layer():
    drawn = {type(part) for block in KNOWN for part in block(random.Random(0)).modules()}
    assert LAYERS - drawn == {nn.ModuleList, nn.ModuleDict, nn.LSTMCell}  # which lit_rl's own networks have


def count_calls(self, x):
    self.count += 1
    return x / self.count


def rebind(self, x):
    self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
    return x - self.mean


def assign_data(self, x):
    self.mean.data = x.detach().mean(0)
    return x


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (partial(nn.BatchNorm1d, 16, momentum=None), "reads a tensor's values"),
        (partial(Call, lambda _, x: x * nn.functional.one_hot(x.argmax(1), 16)), "reads a tensor's values"),
        (partial(Call, lambda _, x: x * x.tolist()[0][0]), "reads a tensor's values"),
        (partial(Call, lambda _, x: x + x[x > 0].mean()), "depends on a tensor's values"),
        (partial(Call, lambda _, x: x * np.random.rand()), "draws from"),
        (partial(Call, count_calls), "sets a module's attributes"),
        (partial(Call, rebind), "sets a module's attributes"),
        (partial(Call, assign_data), "assigns to a tensor's `data`"),
    ],
)
def test_what_cannot_be_traced_says_why_and_runs_eagerly(make, reason, caplog):
    assert not both(True, encoder=encoder(make))[1]
    assert any(record.levelno == logging.WARNING and reason in record.message for record in caplog.records)


def at_update(number, change):
    """The arguments of a Trainer that calls `change(model, optimizer)` once."""

    def hook(trainer, model, *_):
        if model.updates == number:
            change(model, trainer.optimizers[0])

    return {"callbacks": [LambdaCallback(on_train_batch_start=hook)]}


HOOKS = {
    "step": lambda model, optimizer, hook: optimizer.register_step_post_hook(hook),
    "any step": lambda model, optimizer, hook: register_optimizer_step_pre_hook(hook),
    "gradient": lambda model, optimizer, hook: model.q.output.bias.register_hook(hook),
    "accumulated": lambda model, optimizer, hook: model.q.output.bias.register_post_accumulate_grad_hook(hook),
    "forward": lambda model, optimizer, hook: model.q.register_forward_hook(hook),
    "backward": lambda model, optimizer, hook: model.q.output.register_full_backward_pre_hook(hook),
    "any forward": lambda model, optimizer, hook: nn.modules.module.register_module_forward_pre_hook(hook),
}


@pytest.mark.parametrize(("kind", "number"), [*((kind, 0) for kind in HOOKS), ("gradient", 3), ("forward", 3)])
@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_hook_is_called_as_often_as_without_tracing(kind, number):
    def count(compile):
        calls = []
        with ExitStack() as hooks:
            register = lambda *both: hooks.enter_context(HOOKS[kind](*both, lambda *_: calls.append(1)))  # noqa: E731
            run(DQN, at_update(number, register), compile=compile, **TINY)
        return len(calls)

    assert count("auto") == count(False) > 4


def test_each_change_in_the_middle_of_a_fit_takes_effect_at_once(monkeypatch):
    def roll_back(model, optimizer):
        state = copy.deepcopy(optimizer.state_dict())
        state["state"][0]["exp_avg"] += 1
        optimizer.load_state_dict(state)

    changes = [
        lambda model, optimizer: optimizer.state.clear(),
        roll_back,
        lambda model, optimizer: optimizer.state[model.q.output.bias]["step"].zero_(),
        lambda model, optimizer: setattr(model.q.output.bias, "data", torch.tensor([3.0, -3.0])),
        lambda model, optimizer: setattr(model.q.trunk.encoder.module[1], "p", 0.1),
        lambda model, optimizer: model.q.trunk.encoder.module[1].eval(),
        lambda model, optimizer: setattr(model.q_target.output.bias, "data", model.q.output.bias.data),
        lambda model, optimizer: setattr(model.q.output, "forward", lambda x: -nn.Linear.forward(model.q.output, x)),
        lambda model, optimizer: model.q.requires_grad_(False),
    ]
    trainer = lambda: {"callbacks": [at_update(2 * at + 1, each)["callbacks"][0] for at, each in enumerate(changes)]}  # noqa: E731
    built = []
    monkeypatch.setattr(learner, "traces_updates", lambda *args: built.append(traces(*args)) or built[-1])
    traces = compilation.traces_updates
    both(trainer=trainer, encoder=encoder(nn.Dropout), total_steps=25)
    assert built[-9:] == [True] * 7 + [False] * 2


@pytest.mark.parametrize("names", [["q"], ["q_target"], ["q", "q_target"]])
def test_networks_that_are_pruned_in_the_middle_of_a_fit_run_eagerly(names):
    def cut(model, optimizer):
        for name in names:
            prune.l1_unstructured(getattr(model, name).output, "weight", 0.5)

    model, traced = both(trainer=partial(at_update, 3, cut), target_update_interval=1)
    assert not traced
    follow(model.q_target, model.q, 1.0)
    obs = torch.from_numpy(OBS[0])
    assert torch.equal(model.q_target(obs), model.q(obs)) == ("q" in names)
    assert model.q_target.output.weight.count_nonzero() == 4


def test_what_keeps_changing_runs_eagerly_but_a_learning_rate_may(monkeypatch):
    def trainer(name):
        def change(trainer, model, *_):
            setattr(model, name, 0.1 / (1 + model.updates))
            trainer.optimizers[0].param_groups[0]["lr"] = model.learning_rate

        return {"callbacks": [LambdaCallback(on_train_batch_start=change)]}

    monkeypatch.setattr(learner, "RETRACES", 1)
    assert not both(trainer=partial(trainer, "max_grad_norm"))[1]
    assert both(trainer=partial(trainer, "learning_rate"))[1]


def test_a_callback_between_updates_sees_the_gradients():
    def gradients(compile):
        seen = []
        look = lambda _, model, *args: model.updates and seen.append(model.q.output.weight.grad)  # noqa: E731
        return seen, run(DQN, {"callbacks": [LambdaCallback(on_train_batch_end=look)]}, compile=compile, **TINY)[1]

    (seen, traced), (expected, _) = gradients("auto"), gradients(False)
    assert traced
    torch.testing.assert_close(seen, expected)


def test_a_users_algorithm_may_change_its_own_attributes():
    class Annealed(DQN):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._weight = 1.0

        def on_env_step(self, step):
            self._weight = 1.0 if self.env_steps < 8 else -1.0

        def q_loss(self, batch):
            return self._weight * super().q_loss(batch)["loss"]

    (model, traced), (eager, _) = (run(Annealed, compile=value, **TINY) for value in (True, False))
    assert traced
    assert_same_training(model, eager)


def test_a_patched_class_is_not_traced(monkeypatch):
    model = small(DQN)
    assert compilation.may_trace(model, "auto")
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x)
    assert not compilation.may_trace(model, "auto")


@pytest.mark.parametrize(
    "change",
    [
        lambda q: setattr(q.output.bias, "data", torch.tensor([5.0, 7.0])),
        lambda q: setattr(q.output, "bias", nn.Parameter(torch.tensor([5.0, 7.0]))),
        lambda q: setattr(q.trunk.hidden[0].weight, "data", q.trunk.hidden[0].weight.data.t()),
        lambda q: q.output.bias.share_memory_().detach().add_(1),
        lambda q: setattr(q.trunk.hidden[1], "alpha", 9.0),
        lambda q: q.trunk.hidden.append(nn.Tanh()),
        lambda q: q.output.register_forward_hook(lambda module, args, result: -result),
        lambda q: parametrizations.spectral_norm(q.output).eval(),
    ],
)
def test_acting_follows_a_change_outside_a_fit(change):
    model = small(DQN, compile="auto", activation="elu", hidden_sizes=[4])
    before = model.infer(model.q, OBS)
    assert model.inference.get(model, model.q).graph is not None
    change(model.q)
    expected = model.q(torch.from_numpy(OBS[0])).detach().numpy()
    assert model.infer(model.q, OBS) == pytest.approx(expected, abs=1e-5)
    assert before != pytest.approx(expected, abs=1e-3)


def test_an_evaluation_plays_the_weights_that_a_callback_has_just_put_in(monkeypatch):
    def prefer(trainer, model):
        model.q.output.bias.data = 100 * torch.eye(2)[trainer.current_epoch % 2]

    def spy(model, obs, memory=None):
        actions = greedy(model, obs, memory)
        played.update((model.current_epoch, action) for action in actions if model.eval_envs.playing)
        return actions

    played, greedy = set(), DQN.greedy
    monkeypatch.setattr(DQN, "greedy", partialmethod(spy))
    callbacks = [LambdaCallback(on_validation_start=prefer)]
    assert run(DQN, {"callbacks": callbacks}, eval_episodes=1, eval_interval=6, **TINY)[1]
    assert played == {(0, 0), (1, 1)}


def test_each_function_gets_its_own_output_and_only_methods_are_kept():
    model = small(DQN, compile="auto")
    model.q_target.output.bias += 1
    online = model.infer(model.q.forward, OBS)
    assert model.infer(model.q_target.forward, OBS) == pytest.approx(online + 1, abs=1e-5)
    for shift in range(3):
        assert model.infer(lambda obs: model.q(obs) + shift, OBS) == pytest.approx(online + shift, abs=1e-5)  # noqa: B023
    assert len(model.inference._known) == 2


def test_acting_stops_tracing_what_keeps_changing(monkeypatch):
    monkeypatch.setattr(inference, "RETRACES", 1)
    model = small(DQN, compile="auto")
    for best in (0, 1, 0):
        model.q.output.bias.data = 100 * torch.eye(2)[best]
        assert set(model.greedy(OBS)) == {best}
    assert model.inference.get(model, model.act).graph is None


def convolutions(space, layout=torch.channels_last):
    layers = nn.Sequential(nn.Linear(4, 18), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 3, 2), nn.Flatten())
    return layers.to(memory_format=layout)


@pytest.mark.parametrize("strategy", [lambda: "auto", lambda: "ddp", HogwildStrategy])
def test_channels_last_weights_learn_as_contiguous_ones(strategy):
    settings = TINY | {"optimizer": partial(torch.optim.Adam, eps=1e-3, fused=True)}
    plain = partial(convolutions, layout=torch.contiguous_format)
    expected, traced = run(DQN, {"strategy": strategy(), "devices": 1}, encoder=plain, **settings)
    model, _ = run(DQN, {"strategy": strategy(), "devices": 1}, encoder=convolutions, **settings)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    assert traced
    assert_same_training(model, expected)


def test_a_state_of_another_layout_is_stepped_rightly():
    def step(layout):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(3, 2, 2, 2))
        optimizer, moment = make_optimizer(torch.optim.Adam, [weight], 0.1), torch.rand(3, 2, 2, 2)
        state = {name: moment.clone(memory_format=layout) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state | {"step": torch.tensor(1.0)}}})
        weight.grad = torch.randn_like(weight)
        optimizer.step()
        return weight

    torch.testing.assert_close(step(torch.channels_last), step(torch.contiguous_format))


def test_a_fused_optimizer_clips_unscaled_gradients():
    def moments(fused):
        scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
        settings = TINY | {"optimizer": partial(torch.optim.Adam, fused=fused), "max_grad_norm": 0.1}
        return run(DQN, {"plugins": [scaler], "max_steps": 1}, **settings)[0].trainer.optimizers[0].state.values()

    norm = torch.cat([state["exp_avg"].flatten() for state in moments(fused=True)]).norm()
    assert norm.item() == pytest.approx(0.1 * 0.1)  # a tenth of the first gradient


@pytest.mark.parametrize(("device", "fused"), [("cpu", True), ("meta", None)])
def test_torch_chooses_adams_loop_off_the_cpu(device, fused):
    optimizer = make_optimizer(torch.optim.Adam, [nn.Parameter(torch.ones(2, device=device))], 0.1)
    assert optimizer.param_groups[0]["fused"] is fused


def test_a_processor_may_have_no_name(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert not processor.is_amd()


@pytest.mark.parametrize("compile", [False, "auto"])
def test_a_frozen_backbone_stays_frozen(compile):
    build = encoder(lambda: nn.BatchNorm1d(16).eval(), lambda: nn.BatchNorm1d(16), lambda: nn.BatchNorm1d(16))
    model = small(DQN, encoder=build, compile=compile, **TINY)
    model.q.trunk.encoder.module[2].eval()
    fit(model.train().eval().train())
    loaded = load_policy(saved(model), encoder=build).module
    for network in (model.q, model.q_target, loaded.q):
        assert [bool(norm.running_mean.any()) for norm in network.trunk.encoder.module[1:]] == [False, False, True]
    assert not any(part.training for part in loaded.modules())
    for network in (loaded.train().q, loaded.q_target):
        assert [norm.training for norm in network.trunk.encoder.module[1:]] == [False, True, True]
    model.q.trunk.encoder.module[1].train()
    assert model.eval().train().q.trunk.encoder.module[1].training


@pytest.mark.parametrize("build", [None, encoder()])
def test_a_network_takes_a_bare_tensor_or_says_what_it_takes(build):
    q, obs = small(DQN, encoder=build).q, torch.randn(5, 4)
    assert q(obs).shape == (5, 2)
    assert torch.equal(q(obs), q((obs,)))
    for wrong in (obs.t(), obs.numpy(), {"obs": obs}):
        with pytest.raises(ConfigError, match=r"tensors whose shapes end in \[4\]"):
            q(wrong)
