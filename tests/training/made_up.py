"""Made-up training runs and timed steps. None of these numbers was measured."""

import math

from tests.synthetic import made_up

RATES = (3e-3, 3e-4)


def runs(recipe, speedup, excesses=(0, 0.1, -0.1), *, outcome=None, rates=RATES, **changes):
    """A record for each rate and seed. Without a speed-up, they are emulations."""
    axes = {"workload": "gru", "size": "small", "steps": "usual", "optimizer": "adamw"}
    axes |= {
        "recipe": recipe,
        "impl": changes.get("impl", "hwoptim"),
        "mode": changes.get("mode", "strict"),
        "eps": 1e-8,
    }
    records = []
    for lr in rates:
        for seed, excess in enumerate(excesses, changes.get("first_seed", 0)):
            died = math.isnan(excess)
            loss = 1 + excess / 100
            metrics = {"final_loss": loss, "control_loss": 1, "trivial_loss": 3, "margin_pct": 1}
            metrics |= {"loss_excess_pct": excess, "nonfinite": died, "steps_planned": 200}
            metrics |= {"largest_weight": 4000} | changes.get("metrics", {})
            found = "non-finite" if died else "matches" if abs(excess) <= 1 else "degraded"
            details = {"outcome": outcome or found, "data_digest": changes.get("digest", "abc")}
            if died:
                metrics |= {"nan_step": 7, "loss_nan_step": 90}
                details |= {
                    "nan_cause": "overflow",
                    "nan_phase": "forward",
                    "nan_tensor": "mm in a",
                }
            if speedup:
                metrics |= {"speedup": speedup, "samples_per_s": speedup, "seconds_to_target": 2}
                details["baseline"] = f"fp32 {changes.get('base', 'hwoptim')} strict 1e-08"
            curves = {"step": [0, 200][: 2 - died], "held_out_loss": [4, loss][: 2 - died]}
            provenance = "measured" if speedup else "emulated"
            own = axes | {"lr": lr, "seed": seed}
            records.append(
                made_up("convergence", own, metrics, provenance, details=details, curves=curves)
            )
    return records


FP32 = runs("fp32", 1.0, (0, 0, 0))


def wide_step(recipe, speedup, impl="torch-fused", memory=100e6, spread=0.03):
    """One GPT-2 block, against fp32 with torch's fused step."""
    axes = {"network": "gpt2-block", "optimizer": "adamw", "recipe": recipe, "impl": impl}
    low, high = speedup * (1 - spread), speedup * (1 + spread)
    metrics = {"speedup": speedup, "speedup_low": low, "speedup_high": high}
    metrics |= {"median_ms": 200 / speedup, "tokens": 512, "peak_memory_bytes": memory}
    details = {"baseline": "fp32 torch-fused strict", "weights": 7.58e6, "layers": 1, "width": 768}
    return made_up("training_step", axes | {"mode": "strict"}, metrics, details=details)


def tried(recipe, speedup, impl="torch-fused", excesses=(0, 0.1, -0.1), **step):
    """A recipe's runs on a toy model, where every step takes as long, and its wide step."""
    trained = runs(recipe, 1.0, excesses, impl=impl, base="torch-fused")
    return [*trained, wide_step(recipe, speedup, impl, **step)]
