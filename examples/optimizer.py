r"""An optimizer of your own: AdamW in plain torch, checked and timed beside the fused ones.

Run it from the root of the clone:

    hwbench run optimizers --optimizer examples.optimizer:PlainAdamW \
        --select optimizer=adamw --select shapes=many-small --select dtype=fp32

The name says that the class follows AdamW's rule, so its first steps are checked against that
rule in float64. Delete the line that decays the weights, and the case is `wrong` and gets no time.
"""

from collections.abc import Iterable

import torch


class PlainAdamW(torch.optim.Optimizer):
    # hwbench passes these four settings by name.
    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for param in group["params"]:
                if param.grad is None:
                    continue
                # The check looks only at the weights, so the state may have any keys.
                state = self.state[param]
                if not state:
                    state.update(t=0, m=torch.zeros_like(param), v=torch.zeros_like(param))
                state["t"] += 1
                m = state["m"].lerp_(param.grad, 1 - beta1)
                v = state["v"].lerp_(param.grad.square(), 1 - beta2)
                divisor = (v / (1 - beta2 ** state["t"])).sqrt_().add_(group["eps"])
                param.mul_(1 - lr * group["weight_decay"])
                param.addcdiv_(m, divisor, value=-lr / (1 - beta1 ** state["t"]))
