"""`python -m hwbench`, which also works in a checkout that is not installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    checkout = Path(__file__).resolve().parent.parent
    if (checkout / "suites" / "hwsuites").is_dir():
        sys.path[1:1] = [str(checkout / root) for root in ("optimizers", "suites", "dashboards")]

    from hwbench.cli.app import main

    main()
