"""A regression gate: commit a kernel to a throw-away repository, slow it down, and get caught.

Run it with git on the path, in an environment that has hwbench:

    python examples/gate.py

It prints the gate's report, and ends with the gate's exit status: 1, for a regression.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

KERNEL = """
def total(values):
    return sum(values)
"""

# It gives the same result, so only a benchmark can tell that it is worse.
SLOWER_KERNEL = """
def total(values):
    return sum(int(str(value)) for value in values)
"""

# The benchmark imports the kernel as usual. hwbench gives each side its own version of it.
BENCHMARK = """
import hwbench
import kernel

@hwbench.benchmark(axes={"size": [10_000]})
def total(case):
    values = [1] * case["size"]

    def check():
        assert kernel.total(values) == case["size"]

    return hwbench.Timed(run=lambda: kernel.total(values), check=check)
"""


def git(repository: Path, *arguments: str) -> None:
    author = ["-c", "user.name=Example", "-c", "user.email=example@example.com"]
    subprocess.run(["git", *author, *arguments], cwd=repository, check=True)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder)
        (repository / "kernel.py").write_text(KERNEL)
        (repository / "bench.py").write_text(BENCHMARK)
        git(repository, "init", "--quiet")
        git(repository, "add", ".")
        git(repository, "commit", "--quiet", "--no-gpg-sign", "--message", "Add a kernel")

        # The change need not be committed: the gate sets the working tree against a revision.
        (repository / "kernel.py").write_text(SLOWER_KERNEL)
        gate = ["hwbench", "run", "--benchmark", "bench", "--against", "HEAD", "--device", "cpu"]
        status = subprocess.run([sys.executable, "-m", *gate], cwd=repository).returncode

    print(f"The gate exited with {status}: 0 is a pass, 1 a regression, and 2 could not judge.")
    return status


if __name__ == "__main__":
    sys.exit(main())
