"""What SGD does that the other rules do not. `test_contract.py` has what they share."""

import pytest
import torch

from hwoptim import SGD
from tests.optim.helpers import parameter, take_steps, through_a_file, twins


@pytest.mark.parametrize(("momentum", "keys"), [(0, []), (0.9, ["momentum_buffer"])])
def test_it_keeps_torchs_state_and_no_more(momentum, keys):
    optimizer = SGD([parameter(5)], momentum=momentum)
    optimizer.step()
    assert [key for state in optimizer.state_dict()["state"].values() for key in state] == keys


def test_a_buffer_starts_as_the_undamped_gradient_whenever_momentum_is_turned_on(device):
    ours = [parameter(40, device=device)]
    theirs, options = twins(ours), {"lr": 0.1, "dampening": 0.5}
    optimizers = SGD(ours, **options), torch.optim.SGD(theirs, **options)
    for momentum in (0, 0.9, 0, 0.5):
        for optimizer in optimizers:
            optimizer.param_groups[0]["momentum"] = momentum
        take_steps(2, *optimizers)
        torch.testing.assert_close(ours, theirs)


def test_a_checkpoint_with_no_buffer_yet_loads():
    """Older releases of torch stored None in its place."""
    ours = [parameter(40)]
    theirs, options = twins(ours), {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    optimizers = SGD(ours), torch.optim.SGD(theirs, **options)
    saved = through_a_file(optimizers[1]) | {"state": {0: {"momentum_buffer": None}}}
    optimizers[0].load_state_dict(saved)
    take_steps(2, *optimizers)
    torch.testing.assert_close(ours, theirs)


def test_a_checkpoint_with_torchs_sparse_buffer_loads():
    theirs = [parameter(6, 4)]
    theirs[0].grad = (theirs[0].grad * torch.arange(6)[:, None]).to_sparse(1)
    peer = torch.optim.SGD(theirs, lr=0.1, momentum=0.9)
    peer.step()
    ours = [theirs[0].detach().clone().requires_grad_()]
    ours[0].grad = theirs[0].grad.clone()
    optimizer = SGD(ours)
    optimizer.load_state_dict(through_a_file(peer))
    optimizer.step()
    peer.step()
    torch.testing.assert_close(ours, theirs)
