"""hwoptim inside Lightning, against torch's AdamW inside it."""

import os
from functools import partial
from unittest.mock import patch

import pytest
import torch

import hwoptim
from tests.stacks import job

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def fit(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self, make_optimizer):
            super().__init__()
            self.network, self.make_optimizer = job.network(), make_optimizer

        def training_step(self, batch):
            return job.loss_of(self.network, **batch)

        def configure_optimizers(self):
            optimizer = self.make_optimizer(self.parameters(), **job.SETTINGS)
            return [optimizer], [{"scheduler": job.schedule(optimizer), "interval": "step"}]

    def fit(make_optimizer, precision, *, epochs=2, resume=False, clip=job.CLIP):
        # Lightning makes a scaler only on a GPU.
        scaler = job.scaler() if precision == "16-mixed" else None
        trainer = lightning.Trainer(
            accelerator="cpu",
            plugins=[lightning.plugins.MixedPrecision(precision, "cpu", scaler)],
            gradient_clip_val=clip,
            max_epochs=epochs,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module, saved = Module(make_optimizer), tmp_path / "last.ckpt"
        loader = torch.utils.data.DataLoader(job.batches(overflow=bool(scaler)), batch_size=None)
        trainer.fit(module, loader, ckpt_path=saved if resume else None)
        trainer.save_checkpoint(saved)
        return job.outcome(module, trainer.optimizers[0])

    with patch.dict(os.environ):
        yield fit


@pytest.mark.parametrize(
    ("precision", "options", "steps"),
    [("16-mixed", {}, 10), ("bf16-mixed", {}, 12), ("bf16-mixed", {"fused": False}, 12)],
)
def test_it_clips_skips_schedules_and_resumes(fit, precision, options, steps):
    ours, theirs = (partial(kind, **options) for kind in job.CLASSES)
    unbroken = fit(ours, precision)
    job.assert_alike(unbroken, fit(theirs, precision), steps=steps)
    fit(ours, precision, epochs=1)
    torch.testing.assert_close(fit(ours, precision, resume=True), unbroken, rtol=0, atol=0)


def test_our_own_clipping_takes_the_place_of_lightnings(fit):
    ours = fit(partial(hwoptim.AdamW, max_grad_norm=job.CLIP), "16-mixed", clip=None)
    job.assert_alike(ours, fit(torch.optim.AdamW, "16-mixed"), steps=10)


def test_it_still_clips_bf16_weights(fit):
    def in_bf16(kind):
        def make(params, **settings):
            params = list(params)
            for param in params:
                param.data = param.data.bfloat16()
            return kind(params, **settings)

        return fit(make, "bf16-mixed", epochs=1)["weights"]

    torch.testing.assert_close(*map(in_bf16, job.CLASSES), rtol=0, atol=0.02)
