"""The numbers behind the figures."""

import math
from collections.abc import Sequence

import pandas as pd

from hwbench.analysis.latest import DeviceResults

_AXES = ("shapes", "dtype", "impl", "baseline")
_FLAGS = ("peer", "sweep", "disturbed")
_METRICS = (
    *("params", "gb_per_s", "ceiling_gb_per_s", "ceiling_pct"),
    *("speedup", "speedup_low", "speedup_high"),
)


def optimizer_steps(devices: Sequence[DeviceResults]) -> pd.DataFrame:
    """Measured, cold-cache steps. `sweep` marks the size sweep's single tensors."""
    rows = [
        {
            **{name: result.values.get(name) for name in (*_AXES, *_METRICS)},
            "device": device.name,
            "state": result.state_dtype,
            "peer": result.record.peer,
            "disturbed": result.disturbed,
            "sweep": str(result.values.get("shapes")).startswith("flat-"),
        }
        for device in devices
        for result in device.results
        if (result.record.benchmark, result.record.status) == ("optimizer", "ok")
        and (result.values["provenance"], result.values.get("cache", "cold"))
        == ("measured", "cold")
    ]
    frame = pd.DataFrame(rows, columns=[*_AXES, *_METRICS, "device", "state", *_FLAGS])
    frame = frame.astype(dict.fromkeys(_METRICS, float) | dict.fromkeys(_FLAGS, bool))
    frame = frame.replace([math.inf, -math.inf], math.nan)
    # For fp32 weights, "param" and "fp32" state are the same thing.
    return frame.drop_duplicates(["device", "shapes", "dtype", "state", "impl"])
