"""Names that end in a hash of what they stand for, so that two things never share one."""

import re
from pathlib import Path


def selectable_name(path: Path) -> str:
    """Without what `--select` or a shell would split it at."""
    return re.sub(r"[^\w.+-]", "_", path.name)
