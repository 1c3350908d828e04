import pytest
import torch
from simulated_gpu import simulate_gpu

from weatherproof.runtime.cuda_graph import WARM_UP_CALLS, GraphedStep


@pytest.fixture
def values():
    with simulate_gpu():
        yield torch.arange(3.0).cuda()


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.exp() + torch.ones(3),
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.numpy(),
        lambda x: x.long() @ x.long(),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_operation_that_cuda_rejects_raises(values, operation):
    with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        operation(values)


def test_transfers_and_scalars_are_accepted(values):
    result = torch.nn.Linear(3, 1).cuda()(values[[2, 1, 0]] * torch.tensor(2.0))
    assert (result.device, result.cpu().device) == (torch.device("cuda:0"), torch.device("cpu"))


@pytest.mark.parametrize("operation", [float, lambda x: x[x > 0], lambda x: x.new_tensor(1).cpu()])
def test_capture_rejects_synchronisation(values, operation):
    step = GraphedStep(lambda: operation(values[1:2]))
    for _ in range(WARM_UP_CALLS):
        step()
    with pytest.raises(RuntimeError, match="synchronises"):
        step()


def test_replay_reads_new_tensors_but_keeps_python_values(values):
    factors = iter(range(1, 9))
    step = GraphedStep(lambda x: next(factors) * x.sum(), values)
    assert [step(values + 1).item() for _ in range(4)] == [6, 12, 18, 24]
    assert step(values).item() == 4 * 3
