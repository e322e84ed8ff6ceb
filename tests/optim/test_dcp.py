"""No load drops state in silence, whoever saved it and whoever loads it."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

import hwoptim
from hwoptim import checkpoints
from hwoptim.dcp import LoadPlanner
from tests.optim.helpers import assert_same, take_steps, through_a_file
from tests.test_docs import example_under

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SAVE, RESUME = (example_under("hwoptim.md", heading) for heading in ("Save", "Resume"))
PARTIALLY = RESUME.replace("LoadPlanner()", "dcp.DefaultLoadPlanner(allow_partial_load=True)")
INT8 = {"state_dtype": "int8"}
RULES = {"AdamW": {}, "SGD": {"momentum": 0.9, "weight_decay": 0.1}, "Muon": {}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(name, options, *, makers=hwoptim, dtype=torch.float32, steps=0):
    model = torch.nn.Linear(64, 64, bias=False).to(dtype)
    optimizer = getattr(makers, name)(model.parameters(), lr=0.01, **RULES[name], **options)
    take_steps(steps, optimizer)
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def assert_goes_on_alike(first, second):
    start = first["model"].weight.detach().clone()
    take_steps(2, first["optimizer"], second["optimizer"])
    found, wanted = (own["model"].weight.detach() - start for own in (second, first))
    assert (found - wanted).norm() < 0.05 * wanted.norm()


@pytest.fixture(params=["this release", "0.2.0"])
def save(request, monkeypatch):
    def save(names):
        with monkeypatch.context() as patch:
            if request.param == "0.2.0":
                patch.setattr(checkpoints, "marked", lambda states, **_: states)
            exec(SAVE, dict(names))

    return save


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("saved", "loading"), [(INT8, {}), ({}, INT8)])
def test_8_bit_state_on_one_side_resumes_or_is_refused(save, name, saved, loading):
    save(first := job(name, saved, steps=3))
    for steps in (0, 2):
        with pytest.raises((ValueError, dcp.CheckpointException), match=r"another form|metadata"):
            exec(PARTIALLY, job(name, loading, steps=steps))
    exec(RESUME, second := job(name, loading))
    assert_goes_on_alike(first, second)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
@pytest.mark.parametrize(("saved", "loading"), [(INT8, {}), ({}, INT8)])
@pytest.mark.parametrize("how", ["full_state_dict", "cpu_offload"])
def test_nor_do_torchs_options_hide_a_partial_load(save, name, saved, loading, how):
    save(job(name, saved, steps=3))
    names = job(name, loading) | {"how": dcp_state.StateDictOptions(**{how: True})}
    lines = re.sub(r"(et_state_dict\(model.*)\)", r"\1, options=how)", PARTIALLY)
    with pytest.raises((ValueError, dcp.CheckpointException), match=r"another form|metadata"):
        exec(lines, names)


@pytest.mark.parametrize("lines", [RESUME, PARTIALLY, RESUME.replace("LoadPlanner()", "None")])
def test_8_bit_state_on_both_sides_resumes_with_any_planner(save, lines):
    save(first := job("AdamW", INT8, steps=3))
    exec(lines, second := job("AdamW", INT8))
    take_steps(2, first["optimizer"], second["optimizer"])
    assert_same(second["model"].weight, first["model"].weight)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_update": "master", "amsgrad": True},
        {"weight_update": "nearest", "state_dtype": torch.bfloat16},
        {"weight_update": "master24", "seed": 3, **INT8},
    ],
    ids=str,
)
def test_the_planner_brings_the_options_and_the_state_that_the_new_optimizer_lacks(options):
    exec(SAVE, first := job("AdamW", options, dtype=torch.bfloat16, steps=3))
    exec(RESUME, second := job("AdamW", {}, dtype=torch.bfloat16))
    take_steps(2, first["optimizer"], second["optimizer"])
    assert_same(second["model"].weight, first["model"].weight)
    assert_same(*(own["optimizer"].state_dict()["state"] for own in (second, first)))


def test_the_planner_refuses_flattened_keys_that_it_would_drop():
    flat = dcp_state.StateDictOptions(flatten_optimizer_state_dict=True)
    state_of = partial(dcp_state.get_optimizer_state_dict, options=flat)
    first = job("AdamW", {"weight_update": "kahan"}, dtype=torch.bfloat16, steps=1)
    dcp.save(state_of(*first.values()), checkpoint_id="flat")
    template = state_of(*job("AdamW", {}, dtype=torch.bfloat16).values())
    with pytest.raises(dcp.CheckpointException, match="compensation would be dropped"):
        dcp.load(template, checkpoint_id="flat", planner=LoadPlanner())


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("how", ["file", RESUME, PARTIALLY], ids=["file", "planner", "partially"])
def test_torch_never_takes_8_bit_state_for_a_first_step(name, how):
    first, theirs = job(name, INT8, steps=1), job(name, {}, makers=torch.optim)
    if how == "file":
        theirs["optimizer"].load_state_dict(through_a_file(first["optimizer"]))
    else:
        exec(SAVE, first)
        exec(how, theirs)
    with pytest.raises((KeyError, AttributeError, TypeError, RuntimeError)):
        take_steps(1, theirs["optimizer"])


@pytest.mark.parametrize("name", RULES)
def test_a_checkpoint_that_is_edited_by_hand_is_no_partial_load(name):
    optimizer = job(name, {}, steps=1)["optimizer"]
    checkpoint = optimizer.state_dict()
    group = checkpoint["param_groups"][0]
    group |= {key: 0.5 for key in ("lr", "momentum", "weight_decay", "eps") if key in group}
    checkpoint["state"][0].get("step", torch.ones(())).zero_()
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_sgds_first_gradient_is_not_dampened_after_a_skipped_step_and_a_resume():
    weight = torch.zeros(4, requires_grad=True)
    make = partial(hwoptim.SGD, [weight], lr=1, momentum=0.9, dampening=0.5, fused=True)
    first, scaler = make(), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(first)
    (second := make()).load_state_dict(copy.deepcopy(first.state_dict()))
    weight.grad = torch.ones(4)
    second.step()
    assert weight.tolist() == [-1] * 4
