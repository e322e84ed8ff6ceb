"""Steps that prepare a model for a recipe. A run executes the very lines that the advice prints."""

import json
from collections.abc import Sequence
from typing import NamedTuple


class SetUpStep(NamedTuple):
    """Lines of Python that change `model`, after its cast and before its optimizer is made."""

    lines: tuple[str, ...]
    # What the recipe's name gains.
    words: str = ""
    # The modules that the lines need, beside torch.
    imports: tuple[str, ...] = ()
    # It has Inductor replace torch's kernels, so their products cannot be emulated or widened.
    makes_kernels: bool = False

    def apply(self, model: object) -> None:
        imports = (f"import {name}" for name in ("torch", *self.imports))
        exec("\n".join([*imports, *self.lines]), {"model": model})


def keeping_in_fp32(patterns: Sequence[str], device_type: str) -> SetUpStep:
    """Take the modules whose names match out of autocast."""
    names = json.dumps(list(patterns), ensure_ascii=False)
    lines = (
        "def widened(module, args):",
        '    return tuple(x.float() if getattr(x, "dtype", 0) == torch.half else x for x in args)',
        "for name, module in model.named_modules():",
        f"    if any(fnmatch.fnmatch(name, kept) for kept in {names}):",
        f'        module.forward = torch.autocast("{device_type}", enabled=False)(module.forward)',
        "        module.register_forward_pre_hook(widened)",
    )
    return SetUpStep(lines, imports=("fnmatch",))
