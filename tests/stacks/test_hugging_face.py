"""hwoptim inside accelerate and Trainer, against torch's AdamW inside them."""

import os
from unittest.mock import patch

import pytest
import torch

import hwoptim
from tests.stacks import job
from tests.test_docs import example_under


@pytest.fixture
def accelerate():
    with patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        package = pytest.importorskip("accelerate")
        yield package
    package.state.AcceleratorState._reset_state(reset_partial_state=True)


def with_a_scaler(accelerator):
    """accelerate makes one only on a GPU. This is what it then sets."""
    accelerator.scaler, accelerator.native_amp = job.scaler(), True
    accelerator.state._mixed_precision = "fp16"
    return accelerator


def train_with_accelerate(accelerate, optimizer_class, folder, *, resume=False):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = with_a_scaler(accelerate.Accelerator(cpu=True)), job.network()
    optimizer = optimizer_class(model.parameters(), **job.SETTINGS)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, job.schedule(optimizer))
    if resume:
        accelerator.load_state(folder)
    for step, batch in list(enumerate(job.batches(overflow=True)))[job.SAVED_AFTER * resume :]:
        accelerator.backward(job.loss_of(model, **batch))
        accelerator.clip_grad_norm_(model.parameters(), job.CLIP)
        optimizer.step()
        assert accelerator.optimizer_step_was_skipped == (step == job.OVERFLOWING_STEP)
        schedule.step()
        optimizer.zero_grad()
        if step + 1 == job.SAVED_AFTER:
            accelerator.save_state(folder)
    return job.outcome(model, optimizer)


def test_accelerate_clips_skips_schedules_and_resumes(accelerate, tmp_path):
    def train(kind, **options):
        return train_with_accelerate(accelerate, kind, tmp_path / kind.__module__, **options)

    ours, theirs = map(train, job.CLASSES)
    job.assert_alike(ours, theirs, steps=job.STEPS - 1)
    # The schedule waits for a step that was skipped.
    assert ours["lr"] == pytest.approx(0.1 * 0.8 ** (job.STEPS - 1))
    torch.testing.assert_close(train(hwoptim.AdamW, resume=True), ours, rtol=0, atol=0)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = job.network()

    def forward(self, inputs, size):
        return {"loss": job.loss_of(self.network, inputs[0], size[0])}


@pytest.fixture
def train_with_trainer(accelerate):
    transformers = pytest.importorskip("transformers")

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return None

    def train(folder, model, *, resume=False, clip=job.CLIP, scaled=True, **how):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        arguments = transformers.TrainingArguments(
            str(folder),
            use_cpu=True,
            per_device_train_batch_size=1,
            max_steps=job.STEPS,
            max_grad_norm=clip,
            logging_steps=1,
            lr_scheduler_type="linear",
            save_steps=job.SAVED_AFTER,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = InOrder(model, arguments, train_dataset=job.batches(overflow=scaled), **how)
        if scaled:
            with_a_scaler(trainer.accelerator)
        trainer.train(f"{folder}/checkpoint-{job.SAVED_AFTER}" if resume else None)
        train.norms = [own["grad_norm"] for own in trainer.state.log_history[:-1]]
        return job.outcome(model, trainer.optimizer)

    return train


def test_trainer_clips_skips_schedules_and_resumes(train_with_trainer, tmp_path):
    def train(kind, **options):
        chosen = {"optimizer_cls_and_kwargs": (kind, dict(job.SETTINGS))}
        return train_with_trainer(tmp_path / kind.__module__, Model(), **chosen, **options)

    ours, theirs = map(train, job.CLASSES)
    job.assert_alike(ours, theirs, steps=job.STEPS - 1)
    assert ours["lr"] == pytest.approx(0.1 / job.STEPS)
    torch.testing.assert_close(train(hwoptim.AdamW, resume=True), ours, rtol=0, atol=0)


def test_the_manuals_settings_train_fp16_weights_in_trainer(train_with_trainer, tmp_path):
    def train(**options):
        names = {"model": Model()}
        exec(example_under("hwoptim.md", "fp16 weights"), names)
        names["optimizer"].param_groups[0].update(job.SETTINGS)
        chosen = {"optimizers": (names["optimizer"], None)}
        return train_with_trainer(tmp_path / "ours", names["model"], **chosen, **options)

    ours, in_fp32 = train(), Model()
    # Fused, so that the schedule does not wait for its skipped step either.
    oracle = torch.optim.AdamW(in_fp32.parameters(), **job.SETTINGS, fused=True)
    theirs = train_with_trainer(tmp_path / "theirs", in_fp32, optimizers=(oracle, None))
    assert {weight.dtype for weight in ours["weights"]} == {torch.float16}
    assert {int(state["step"]) for state in ours["state"].values()} == {job.STEPS - 1}
    masters = [state["master_param"] for state in ours["state"].values()]
    torch.testing.assert_close(masters, theirs["weights"], rtol=0, atol=5e-4)
    torch.testing.assert_close(train(resume=True), ours, rtol=0, atol=0)


def test_release_refuses_trainers_clipping_and_without_it_logs_the_true_norm(
    train_with_trainer, tmp_path
):
    def train(kind, clip, **options):
        chosen = {"optimizer_cls_and_kwargs": (kind, job.SETTINGS | options)}
        outcome = train_with_trainer(tmp_path, Model(), clip=clip, scaled=False, **chosen)
        return outcome["weights"], train_with_trainer.norms

    with pytest.raises(RuntimeError, match=r"With release_gradients.*max_grad_norm=0"):
        train(hwoptim.AdamW, 1.0, release_gradients=True)
    ours = train(hwoptim.AdamW, 0, release_gradients=True)
    torch.testing.assert_close(ours, train(torch.optim.AdamW, 0), rtol=1e-5, atol=1e-5)
