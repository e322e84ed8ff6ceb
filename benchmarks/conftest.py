import pytest
import torch

from hwbench.hardware.device import available_devices

_FINDINGS = pytest.StashKey[list[str]]()


@pytest.fixture(scope="session")
def device():
    """The first GPU if there is one, with the thread count that `hwbench run` would use."""
    chosen = available_devices()[:2][-1]
    torch.set_num_threads(chosen.threads)
    return chosen


@pytest.fixture
def report(request, benchmark, device):
    """Keep figures that compare with a peer, for the JSON and the summary."""

    def keep(**figures):
        benchmark.extra_info.update(figures, device=device.device_class)
        listed = ", ".join(f"{name} {value:.2f}" for name, value in figures.items())
        findings = request.config.stash.setdefault(_FINDINGS, [device.device_class])
        findings.append(f"{request.node.name}: {listed}")

    return keep


def pytest_terminal_summary(terminalreporter, config):
    if findings := config.stash.get(_FINDINGS, None):
        terminalreporter.section("against torch, interleaved")
        terminalreporter.line("\n".join(findings))
