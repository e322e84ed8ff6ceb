"""A benchmark of your own: a softplus kernel, checked and then timed in turn with torch's.

Run it from the root of the clone:

    hwbench run --benchmark examples/benchmark.py
"""

import hwbench


@hwbench.benchmark(
    # Every combination of these values is a case. Cases that differ only in `impl` are compared.
    axes={"size": [1 << 20, 1 << 24], "impl": ["mine", "torch"]},
    # Each number that the check returns needs a unit, and the direction that is better.
    metrics={"max_error": hwbench.MetricSpec("", "lower", heading="max error", format=".1e")},
    # A peer is someone else's code. Speed-ups are against it, and its failure is not yours.
    peers=["torch"],
    # `hwbench plot` and the page draw this, with a line for each `impl`.
    charts=[hwbench.ChartSpec(x="size", y="gb_per_s")],
)
def softplus(case: hwbench.Case) -> hwbench.Timed:
    """Softplus over one tensor."""
    # This function runs in the worker. Importing torch here keeps planning the run fast.
    import torch

    # Both implementations get the same buffer, so neither has luckier pages than the other.
    x = case.shared("x", lambda: torch.randn(case["size"], device=case.device))

    def run() -> torch.Tensor:
        return x.exp().log1p() if case["impl"] == "mine" else torch.nn.functional.softplus(x)

    def check() -> dict[str, float]:
        # An AssertionError marks the case `wrong`, and a wrong case is never timed.
        result, exact = run(), x.double().exp().log1p()
        torch.testing.assert_close(result, exact.float())
        return {"max_error": float((result - exact).abs().max())}

    # Declare the work that one call needs, a read and a write, and hwbench derives GB/s.
    return hwbench.Timed(run=run, check=check, bytes_moved=2 * x.nbytes)
