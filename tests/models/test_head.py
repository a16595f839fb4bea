import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ponder.core.records import Sampling
from ponder.models import memory
from ponder.models.head import Head, log_probs


@pytest.mark.parametrize("top_k", [0, 1, 7, 999])
@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.05])
def test_filters_match_transformers(top_k, top_p):
    logits = torch.randn(20, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = logits
    for warper in (TemperatureLogitsWarper(0.6), TopKLogitsWarper(top_k or 50), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    torch.testing.assert_close(log_probs(logits, Sampling(1, 0.6, top_p, top_k)), expected.log_softmax(-1))


@pytest.mark.parametrize("top_k", [0, 256, 257, 5000])
@pytest.mark.parametrize("top_p", [0.3, 0.95, 0.9999])
def test_so_do_sharp_and_flat_rows_of_a_large_vocabulary(top_k, top_p):
    logits = torch.randn(40, 9000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    logits = logits * torch.logspace(-2, 1.5, 40)[:, None] - 800
    logits[::3, 100:200] = -torch.inf
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 9000)(None, logits))
    torch.testing.assert_close(log_probs(logits, Sampling(1, 1, top_p, top_k)), expected.log_softmax(-1))


def test_flat_rows_are_sorted_in_the_room_that_is_planned_for_logits():
    logits = torch.randn(32, 20_000, generator=torch.Generator().manual_seed(0)) / 10
    taken = logits.nbytes + memory.peak_of(lambda: log_probs(logits, Sampling(1, 0.7, top_p=0.95)))
    assert 3 * logits.nbytes < taken < 3.5 * logits.nbytes


def test_a_drawn_token_is_never_filtered_out():
    values = log_probs(torch.tensor([[3.0, 2.0, 1.0]]), Sampling(1, top_k=1), keep=torch.tensor([2]))
    assert values.isfinite().tolist() == [[True, False, True]]


@pytest.mark.parametrize("sampling", [Sampling(1), Sampling(1, 0.6, top_p=0.8), Sampling(1, 1.7, top_k=5)], ids=str)
def test_the_gradient_made_in_place_is_autograds(sampling):
    torch.manual_seed(0)
    logits = torch.randn(20, 50, dtype=torch.float64, requires_grad=True)
    tokens, upstream = torch.randint(50, [20]), torch.randn(20, dtype=torch.float64)
    plain = log_probs(logits, sampling, tokens).gather(1, tokens[:, None])[:, 0]
    ours = Head(lambda x: x).chosen(logits, tokens, sampling)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(values, logits, upstream) for values in (ours, plain)))
