"""The manual's examples run."""

import re

import hwsuites
from hwbench.planning.cases import make_plan
from hwbench.planning.discovery import load_benchmarks
from hwbench.planning.suite_file import read_suite
from tests.processes import CHECKOUT

load_benchmarks(hwsuites.MODULES)


def example(page, language):
    text = (CHECKOUT / "docs" / page).read_text(encoding="utf-8")
    (code,) = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    return code


def example_under(page, heading):
    """The first Python example below a heading."""
    text = (CHECKOUT / "docs" / page).read_text(encoding="utf-8")
    return re.search(rf"# {re.escape(heading)}\n.*?```python\n(.*?)```", text, re.DOTALL)[1]


def test_no_example_is_left_out():
    """Run a new one here. tests/optim and tests/stacks run the three that need a trained model."""
    found = {
        page.name: count
        for page in [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]
        if (count := len(re.findall("```(?:python|toml)", page.read_text(encoding="utf-8"))))
    }
    assert found == {"devices.md": 2, "hwoptim.md": 7, "reference.md": 1}


def test_the_suite_file(tmp_path):
    (tmp_path / "suite.toml").write_text(example("reference.md", "toml"))
    plan = make_plan(read_suite(tmp_path / "suite.toml"))
    assert len(plan.cases) == 4
    assert plan.thresholds == {"optimizer": {"median_ms": 8, "rel_error": 25}}


def test_the_lean_optimizer():
    names = {}
    exec(example_under("hwoptim.md", "8-bit state"), names)
    state = names["optimizer"].state
    assert ["exp_avg_codes" in state[p] for p in names["model"].parameters()] == [
        False,
        True,
        False,
    ]
    assert all("exp_avg" in own for own in names["for_torch"]["state"].values())


def test_the_training_step():
    names = {}
    exec(example_under("hwoptim.md", "hwoptim"), names)
    assert [state["step"] for state in names["optimizer"].state.values()] == [1, 1]


def test_muon():
    names = {}
    exec(example_under("hwoptim.md", "Muon"), names)
    keys = [sorted(state) for state in names["optimizer"].state.values()]
    assert keys == [["momentum_buffer"], *[["exp_avg", "exp_avg_sq", "step"]] * 3]


def test_the_tensor_cores():
    names = {}
    exec(example("devices.md", "python"), names)
    exact = names["a"].double() @ names["b"].double()
    assert 0 < (names["on_an_h100"] - exact).norm() / exact.norm() < 1e-5
    assert names["layer"].weight.grad.isfinite().all()


def test_the_gemm_suite_file(tmp_path):
    (tmp_path / "suite.toml").write_text(example("devices.md", "toml"))
    assert len(make_plan(read_suite(tmp_path / "suite.toml")).cases) == 6


def test_the_row_updates():
    names = {}
    exec(example_under("hwoptim.md", "Row-wise Adagrad"), names)
    assert names["state"].nonzero().flatten().tolist() == [3, 5]
