"""`release_gradients=True`. Its checks on several ranks are in `tests/stacks`."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import hwoptim
from hwoptim import shards
from tests.optim.helpers import assert_same, is_freed, through_a_file
from tests.optim.rules import PLAIN


def network(dtype=torch.float32, device="cpu"):
    """The first layer is used twice, and so has two gradients to add up."""
    torch.manual_seed(0)
    shared = nn.Linear(70, 70)
    return nn.Sequential(shared, nn.Tanh(), shared, nn.Linear(70, 3)).to(device, dtype)


def loss_of(model, seed=0):
    inputs = torch.randn(5, 70, generator=torch.Generator().manual_seed(seed))
    return model(inputs.to(model[0].weight)).square().mean()


def train(model, optimizer, seeds=(0, 1, 2)):
    for seed in seeds:
        for group in optimizer.param_groups:
            group["lr"] = 0.01 / (1 + seed)
        loss_of(model, seed).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters()), optimizer.state_dict()["state"]


def muon(params, **options):
    params = list(params)
    return hwoptim.Muon(
        [{"params": params[::2]}, {"params": params[1::2], "use_muon": False}], **options
    )


def assert_trains_as_without_release(make, dtype, device, **options):
    usual, releasing = network(dtype, device), network(dtype, device)
    assert_same(
        train(releasing, make(releasing.parameters(), release_gradients=True, **options)),
        train(usual, make(usual.parameters(), **options)),
    )


@pytest.mark.parametrize("make", [*(s.ours for s in PLAIN), muon], ids=[*map(str, PLAIN), "muon"])
def test_every_optimizer_gives_the_bits_of_an_ordinary_step(make):
    assert_trains_as_without_release(make, torch.float32, "cpu", maximize=True)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_update": "master24", "state_dtype": "int8", "seed": 4},
        pytest.param({"weight_update": "stochastic"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_draws_the_same_random_numbers_on_every_back_end(device, options):
    assert_trains_as_without_release(hwoptim.AdamW, torch.bfloat16, device, **options)


def test_each_gradient_is_freed_before_the_next_layers_arrives():
    model, seen, alive = network(), [], []

    def note(param):
        alive.append(sum(ref() is not None for ref in seen))
        seen.append(weakref.ref(param.grad))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    optimizer = hwoptim.AdamW(model.parameters(), release_gradients=True)
    loss_of(model).backward()
    assert alive == [0, 0, 0, 0]
    assert [float(optimizer.state[p]["step"]) for p in model.parameters()] == [1] * 4
    assert all(is_freed(param) for param in model.parameters())
    optimizer.step()
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize("how", ["checkpoint", "deep copy"])
def test_it_survives(how):
    model = network()
    optimizer = hwoptim.AdamW(model.parameters(), release_gradients=True)
    train(model, optimizer)
    other, resumed = copy.deepcopy((model, optimizer))
    if how == "checkpoint":
        resumed = hwoptim.AdamW(other.parameters(), release_gradients=True)
        resumed.load_state_dict(through_a_file(optimizer))
    assert_same(train(other, resumed), train(model, optimizer))
    loss_of(other).backward()
    assert is_freed(other[0].weight)


def test_a_checkpoint_neither_turns_it_on_nor_half_loads():
    model = network()
    releasing = hwoptim.AdamW(model.parameters(), release_gradients=True)
    _, before = copy.deepcopy(train(model, releasing))
    other = network()
    clipping = hwoptim.AdamW(other.parameters(), max_grad_norm=1)
    clipping.load_state_dict(through_a_file(releasing))
    loss_of(other).backward()
    assert not is_freed(other[0].weight)
    with pytest.raises(ValueError, match="cannot go with max_grad_norm"):
        releasing.load_state_dict(through_a_file(clipping))
    assert_same(releasing.state_dict()["state"], before)


def test_parameters_that_share_memory_are_refused():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight.data = first.weight.data
    with pytest.raises(ValueError, match="tie them as one Parameter"):
        hwoptim.AdamW([first.weight, second.weight], release_gradients=True)


def test_a_group_may_keep_its_gradients_and_a_thawed_weight_is_stepped():
    def run(**options):
        model = network()
        model[0].bias.requires_grad_(False)
        groups = [{"params": model[0].parameters(), **options}, {"params": model[3].parameters()}]
        optimizer = hwoptim.AdamW(groups)
        loss_of(model).backward()
        assert (is_freed(model[0].weight), is_freed(model[3].weight)) == (bool(options), False)
        optimizer.step()
        optimizer.zero_grad()
        model[0].bias.requires_grad_()
        return train(model, optimizer)

    assert_same(run(release_gradients=True), run())


def test_it_ends_with_its_optimizer_or_its_option_and_a_newer_optimizer_takes_over():
    model = network()
    old = hwoptim.AdamW(model.parameters(), release_gradients=True)
    new = hwoptim.AdamW(model.parameters(), release_gradients=True)
    loss_of(model).backward()
    new.step()
    assert (len(old.state), len(new.state)) == (0, 4)

    new.param_groups[0]["release_gradients"] = False
    loss_of(model).backward()
    assert not is_freed(model[0].weight)

    gone = weakref.ref(hwoptim.AdamW(model.parameters(), release_gradients=True))
    gc.collect(0)
    assert gone() is None
    assert not model[0].weight._post_accumulate_grad_hooks


def test_activation_checkpointing_recomputes_with_the_old_weights():
    def weights(**options):
        model = network()
        optimizer = hwoptim.SGD(model.parameters(), lr=0.5, momentum=0.9, **options)
        checkpoint(loss_of, model, use_reentrant=False).backward()
        optimizer.step()
        return list(model.parameters())

    assert_same(weights(release_gradients=True), weights())


@pytest.mark.parametrize("other", [{"max_grad_norm": 1}, {"offload": True}, {"differentiable": 1}])
def test_options_that_cannot_work_with_it_are_refused_in_any_group(other):
    model = network()
    with pytest.raises(ValueError, match=f"cannot go with {next(iter(other))}"):
        hwoptim.AdamW(model.parameters(), release_gradients=True, **other)
    optimizer = hwoptim.AdamW(model[0].parameters(), **other)
    with pytest.raises(ValueError, match="cannot go with"):
        optimizer.add_param_group({"params": model[3].parameters(), "release_gradients": True})


def test_clipping_that_is_turned_on_later_is_refused_before_a_weight_moves():
    model = network()
    optimizer = hwoptim.AdamW(model.parameters(), release_gradients=True)
    optimizer.param_groups[0]["max_grad_norm"] = 1
    with pytest.raises(ValueError, match="cannot go with max_grad_norm"):
        loss_of(model).backward()
    assert_same(model.state_dict(), network().state_dict())


def test_accumulation_is_refused_before_a_weight_moves_again():
    model = network()
    optimizer = hwoptim.AdamW(model.parameters(), release_gradients=True)
    loss_of(model).backward()
    once = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="cannot be accumulated"):
        loss_of(model).backward()
    assert_same(model.state_dict(), once)
    assert len(optimizer.state) == 4


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_graph_of_the_gradients_and_a_loss_scaler_are_refused():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = hwoptim.AdamW(model.parameters(), release_gradients=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        loss_of(model).backward(create_graph=True)
    optimizer.zero_grad()
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match="cannot go with GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize(
    "use",
    [
        lambda params: nn.utils.clip_grad_norm_(params, 1e9),
        lambda params: nn.utils.clip_grad_norm_(params, 1.0, norm_type=float("inf")),
        lambda params: nn.utils.clip_grad_norm_(params, 1.0, foreach=True),
        lambda params: nn.utils.clip_grad_value_(params, 1.0),
        lambda params: params[0].grad.data.div_(2),
        lambda params: params[0].grad.isfinite().all(),
    ],
)
def test_a_freed_gradient_cannot_be_clipped_changed_or_read(use):
    model = network()
    optimizer = hwoptim.AdamW(model.parameters(), release_gradients=True)
    loss_of(model).backward()
    with pytest.raises(RuntimeError, match="With release_gradients"):
        use(list(model.parameters()))
    optimizer.step()


def test_the_norm_that_a_loop_logs_is_the_true_one():
    def norms(**options):
        model = network()
        optimizer = hwoptim.AdamW(model.parameters(), **options)
        loss_of(model).backward()
        by_hand = [param.grad.detach().data.norm(2) for param in model.parameters()]
        total = nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        return by_hand, total, list(model.parameters())

    assert_same(norms(release_gradients=True), norms())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda group: group.update(lr=torch.tensor(0.25)), "at the rate"),
        (lambda group: group["lr"].mul_(2), "at the rate"),
        (lambda group: group.update(betas=(0.5, 0.999)), "at the rate"),
        (lambda group: setattr(group["params"][0], "grad", None), "dropped or replaced"),
    ],
)
def test_a_change_between_backward_and_step_is_refused(change, cause):
    model = network()
    optimizer = hwoptim.AdamW(model.parameters(), lr=torch.tensor(0.5), release_gradients=True)
    loss_of(model).backward()
    optimizer.param_groups[0]["lr"].fill_(0.5)
    optimizer.step()
    loss_of(model).backward()
    change(optimizer.param_groups[0])
    with pytest.raises(RuntimeError, match=f"With release_gradients.*{cause}"):
        optimizer.step()


def test_a_compiled_training_step_gives_the_same_weights():
    def weights(wrap, **options):
        model, inputs = network(), torch.ones(5, 70)
        optimizer = hwoptim.AdamW(model.parameters(), **options)

        @wrap
        def step():
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(3):
            step()
        return list(model.parameters())

    compiled = weights(torch.compile(backend="aot_eager"), release_gradients=True)
    torch.testing.assert_close(compiled, weights(lambda step: step))


@pytest.mark.parametrize("make", [*(s.ours for s in PLAIN), muon], ids=[*map(str, PLAIN), "muon"])
def test_it_ends_with_its_last_reference(make):
    model = network()
    gc.disable()
    try:
        optimizer = make(model.parameters(), release_gradients=True)
        train(model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        loss_of(model).backward()
        del optimizer
        before = copy.deepcopy(model.state_dict())
        loss_of(model).backward()
    finally:
        gc.enable()
    assert_same(model.state_dict(), before)
    assert not any(map(is_freed, model.parameters()))


def test_an_optimizer_without_it_takes_over_from_one_that_is_still_held():
    model, twin = network(), network()
    old = hwoptim.AdamW(model.parameters(), release_gradients=True)
    assert_same(*(train(own, hwoptim.SGD(own.parameters())) for own in (model, twin)))
    assert not old.state


def test_it_follows_the_parameters_that_train():
    model = network().requires_grad_(False)
    model[3].bias.requires_grad_()
    optimizer = hwoptim.AdamW([model[3].bias, model[3].weight], release_gradients=True)
    train(model, optimizer, seeds=[0])
    model.requires_grad_()
    optimizer.param_groups[0]["params"].append(model[0].weight)
    for wanted in ([True, False], [True, True]):
        loss_of(model).backward()
        assert [is_freed(model[3].weight), is_freed(model[0].weight)] == wanted
        optimizer.step()
        optimizer.zero_grad()
    assert [int(state["step"]) for state in optimizer.state.values()] == [3, 2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("detach", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_checkpointed_region_is_never_computed_again_from_a_stepped_weight(detach, reentrant):
    first, last = nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer = hwoptim.SGD([*first.parameters(), last.weight], release_gradients=True)

    def region(x):
        return (first(x).type_as(last.weight) @ detach(last.weight)).tanh()

    hidden = checkpoint(region, torch.ones(2, 4, requires_grad=True), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="a checkpointed region uses detached"):
        last(hidden).sum().backward()
    del optimizer


def test_a_bias_that_is_stepped_before_its_region_is_computed_again_is_no_fault():
    def weights(**options):
        torch.manual_seed(0)
        layer, inputs = nn.Linear(4, 4), torch.randn(3, 2, 4).transpose(0, 1)
        optimizer = hwoptim.SGD(layer.parameters(), lr=0.5, **options)
        with set_checkpoint_early_stop(False):
            checkpoint(layer, inputs, use_reentrant=False).square().sum().backward()
        assert type(layer.bias) is nn.Parameter
        optimizer.step()
        return list(layer.parameters())

    assert_same(weights(release_gradients=True), weights())


def test_an_offloaded_shards_gradient_is_awaited_before_it_is_read(monkeypatch):
    """On torch 2.11 its copy to the host is only queued when FSDP2 calls the hook."""
    param = nn.Parameter(torch.ones(4))
    param._local_tensor, param.device_mesh = param.detach(), SimpleNamespace(device_type="cuda")
    optimizer = hwoptim.SGD([param], lr=0.25, release_gradients=True)
    stream = SimpleNamespace(synchronize=lambda: param.grad.fill_(2))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(shards, "is_sharded", lambda tensor: tensor is param)
    monkeypatch.setattr(
        shards, "ShardedPlan", lambda kind, *args, **options: kind(*args, **options)
    )
    param.sum().backward()
    optimizer.step()
    assert param.tolist() == [0.5] * 4
