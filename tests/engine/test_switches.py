import pytest
import torch

from hwbench.running.switches import current_switches, switched_to

MATMUL = torch.backends.cuda.matmul


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(MATMUL, "allow_tf32", True),
        lambda: setattr(MATMUL, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(MATMUL, "allow_fp16_reduced_precision_reduction", (False, False)),
        lambda: setattr(torch.backends.mkldnn, "enabled", False),
        lambda: torch.set_default_dtype(torch.float64),
    ],
)
def test_a_cases_switches_come_back_for_it_and_for_nobody_else(change):
    found = current_switches()
    with switched_to(found):
        change()
        own = current_switches()
    assert current_switches() == found != own
    with switched_to(own):
        assert current_switches() == own
    assert (torch.get_float32_matmul_precision(), MATMUL.allow_tf32) == ("highest", False)
