import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

from hwoptim import AdamW, Lion, RowwiseAdagrad
from tests.optim.helpers import (
    SENSITIVE,
    assert_same,
    assert_states_close,
    parameter,
    take_steps,
    through_a_file,
    twins,
)
from tests.test_docs import example_under


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fp32_state_of_16_bit_weights_survives_bit_for_bit(device, dtype):
    unbroken = [parameter(70, dtype=dtype, device=device)]
    first = AdamW(unbroken, state_dtype=torch.float32, amsgrad=True, mode="huggingface")
    take_steps(3, first)
    resumed = twins(unbroken)
    second = AdamW(resumed)
    second.load_state_dict(through_a_file(first))
    take_steps(3, first, second)
    assert_same(resumed, unbroken)
    assert_same(second.state_dict()["state"], first.state_dict()["state"])


@pytest.mark.parametrize("optimizer_class", [AdamW, Lion])
@pytest.mark.parametrize(
    ("before", "after"),
    [(torch.float32, torch.float16), (torch.bfloat16, torch.float32)],
)
def test_the_state_of_a_model_that_was_cast_survives_bit_for_bit(optimizer_class, before, after):
    model = torch.nn.Linear(70, 2).to(before)
    first = optimizer_class(model.parameters())
    take_steps(1, first)
    model.to(after)
    take_steps(1, first)
    resumed = twins(list(model.parameters()))
    second = optimizer_class(resumed)
    second.load_state_dict(through_a_file(first))
    take_steps(3, first, second)
    assert_same(resumed, list(model.parameters()))
    assert_same(second.state_dict()["state"], first.state_dict()["state"])
    assert second.param_groups[0].keys() == first.param_groups[0].keys()


@pytest.mark.parametrize("saver", [AdamW, torch.optim.AdamW])
def test_an_fp32_models_state_is_cast_for_a_bf16_model_as_in_torch(saver):
    first, narrow = saver([parameter(5)]), parameter(5, dtype=torch.bfloat16)
    first.step()
    second = AdamW([narrow])
    second.load_state_dict(through_a_file(first))
    assert second.state[narrow]["exp_avg"].dtype == torch.bfloat16


def test_an_earlier_checkpoint_replaces_the_live_state(device):
    params = [parameter(70, device=device)]
    optimizer = AdamW(params, **SENSITIVE)
    take_steps(1, optimizer)
    earlier, copies = through_a_file(optimizer), twins(params)
    reference = torch.optim.AdamW(copies)
    reference.load_state_dict(copy.deepcopy(earlier))
    take_steps(2, optimizer)
    params[0].data.copy_(copies[0])
    optimizer.load_state_dict(earlier)
    take_steps(1, optimizer, reference)
    torch.testing.assert_close(params, copies)
    assert_states_close(optimizer, reference)


@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(
    ("saver", "loader"), list(itertools.permutations((AdamW, torch.optim.AdamW)))
)
def test_checkpoints_load_in_both_directions(device, saver, loader, flags):
    params = [parameter(70, device=device), parameter(3, 5, device=device)]
    first = saver(params, amsgrad=True, **SENSITIVE, **flags)
    take_steps(3, first)
    copies = twins(params)
    second = loader(copies)
    second.load_state_dict(through_a_file(first))
    take_steps(3, first, second)
    torch.testing.assert_close(copies, params)
    assert_states_close(second, first)


def test_a_torch_checkpoint_leaves_our_own_options_as_they_were():
    params = [parameter(5, dtype=torch.bfloat16)]
    theirs = torch.optim.AdamW(params, lr=0.25)
    theirs.step()
    own = {"mode": "huggingface", "correct_bias": False, "state_dtype": torch.float32}
    ours = AdamW([{"params": params, **own}])
    checkpoint = through_a_file(theirs)
    ours.load_state_dict(checkpoint)
    assert ours.param_groups[0].items() >= (own | {"lr": 0.25}).items()
    assert_same(ours.state[params[0]]["exp_avg"], theirs.state[params[0]]["exp_avg"].float())
    assert "mode" not in checkpoint["param_groups"][0]


@pytest.mark.parametrize("step", [4, torch.tensor(4), torch.tensor(4.0, dtype=torch.float64)])
def test_step_counts_of_older_checkpoints(device, step):
    optimizer = AdamW([parameter(5, device=device)])
    optimizer.step()
    checkpoint = through_a_file(optimizer)
    checkpoint["state"][0]["step"] = copy.deepcopy(step)
    optimizer.load_state_dict(checkpoint)
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 5


def test_load_hooks_see_and_make_what_is_loaded():
    params = [parameter(5, dtype=torch.bfloat16)]
    optimizer = AdamW(params, state_dtype=torch.float32)
    optimizer.step()
    third, seen = torch.full((5,), 1 / 3), []
    optimizer.register_load_state_dict_pre_hook(
        lambda _, checkpoint: checkpoint["state"][0].update(exp_avg=third)
    )
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(o.state[params[0]]["exp_avg"])
    )
    optimizer.load_state_dict(through_a_file(optimizer))
    assert_same(seen, [third])


def test_a_checkpoint_of_another_model_is_refused():
    optimizer = AdamW([{"params": [parameter(1)]}, {"params": [parameter(1)]}])
    with pytest.raises(ValueError, match="different number of parameter groups"):
        optimizer.load_state_dict(AdamW([parameter(1)]).state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    ("saver", "options"), [(torch.optim.AdamW, {}), (AdamW, {"state_dtype": torch.float32})]
)
def test_torchs_distributed_checkpoints(tmp_path, saver, options, flatten):
    models = [torch.nn.Linear(3, 2).bfloat16() for _ in range(2)]
    first = saver(models[0].parameters(), **options)
    second = AdamW(models[1].parameters(), **options)
    take_steps(2, first)
    how = dcp_state.StateDictOptions(cpu_offload=True, flatten_optimizer_state_dict=flatten)
    saved = dcp_state.get_optimizer_state_dict(models[0], first, options=how)
    dcp.save(saved, checkpoint_id=tmp_path)
    loaded = dcp_state.get_optimizer_state_dict(models[1], second, options=how)
    dcp.load(loaded, checkpoint_id=tmp_path)
    dcp_state.set_optimizer_state_dict(models[1], second, loaded, options=how)
    assert_states_close(second, first, rtol=0, atol=0)
    assert second.param_groups[0].get("state_dtype") == options.get("state_dtype")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", [{}, {"flatten_optimizer_state_dict": True}])
@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        (AdamW, {"weight_update": "master", "state_dtype": torch.float32, "max_grad_norm": 1.0}),
        (AdamW, {"offload": True}),
        (Lion, {"weight_update": "kahan"}),
        (RowwiseAdagrad, {"weight_decay": 0.1}),
    ],
)
def test_every_optimizer_resumes_through_torchs_helpers(tmp_path, optimizer_class, options, how):
    models = [torch.nn.Linear(3, 2).bfloat16() for _ in range(2)]
    first, second = (optimizer_class(model.parameters(), lr=0.01, **options) for model in models)
    take_steps(2, first)
    how = dcp_state.StateDictOptions(**how)
    saved, loaded = (
        dict(zip(("model", "optim"), dcp_state.get_state_dict(*pair, options=how), strict=True))
        for pair in zip(models, (first, second), strict=True)
    )
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    dcp_state.set_optimizer_state_dict(models[1], second, loaded["optim"], options=how)
    take_steps(2, first, second)
    assert_same(models[1].state_dict(), models[0].state_dict())
    assert_states_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"weight_decay": 0.5}, {"eps": 0}])
def test_asking_for_a_new_adagrads_state_changes_nothing_as_in_torch(options):
    model = torch.nn.Linear(1, 3)
    twin = copy.deepcopy(model)
    ours = RowwiseAdagrad(model.parameters(), **options)
    theirs = torch.optim.Adagrad(twin.parameters(), **options)
    for pair in ((model, ours), (twin, theirs)):
        assert len(dcp_state.get_optimizer_state_dict(*pair)["state"]) == 2
    take_steps(1, ours, theirs)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert ours.state[model.bias]["step"] == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["master", "kahan"])
def test_the_manuals_lines_load_torchs_checkpoint_into_our_options(tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    trained, model = (torch.nn.Linear(3, 2).bfloat16() for _ in range(2))
    theirs = torch.optim.AdamW(trained.parameters(), lr=0.25)
    take_steps(2, theirs)
    theirs.zero_grad()
    exec(example_under("hwoptim.md", "Save"), {"model": trained, "optimizer": theirs})

    options = {"weight_update": how, "state_dtype": torch.float32, "max_grad_norm": 50.0}
    ours = AdamW(model.parameters(), **options)
    exec(example_under("hwoptim.md", "Resume"), {"model": model, "optimizer": ours})
    assert ours.param_groups[0].items() >= (options | {"lr": 0.25}).items()
    assert_same(ours.state[model.bias]["exp_avg"], theirs.state[trained.bias]["exp_avg"].float())
    take_steps(1, theirs, ours)
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0.02, atol=0.01)


def test_8_bit_state_is_coded_again_bit_for_bit_from_the_values_that_it_stands_for(device):
    """A checkpoint of shards holds those values, and resumes exactly only if this is so."""
    param = parameter(1500, 128, device=device)
    sizes = torch.logspace(-36, 15, len(param), device=device)[:, None]
    first = AdamW([param], state_dtype="int8")
    for _ in range(2):
        param.grad = sizes * torch.randn_like(param) ** 3
        first.step()
    second = AdamW([param], state_dtype="int8")
    second.load_state_dict(first.torch_state_dict())
    assert_same(second.state[param], first.state[param])
