"""How often each token is drawn. Seeds are fixed, so a pass is repeatable."""

import pytest
import torch
from scipy import stats

from . import reference
from .package import qk

SIGNIFICANCE = 1e-4


@pytest.fixture
def draws(device):
    return 2_000_000 if device == "cuda" else 900_000


def p_value(ids, probs):
    """Of a chi-square test. A token of no probability must not be drawn at all."""
    counts, probs = ids.bincount(minlength=len(probs)).cpu().double(), probs.cpu().double()
    assert counts[probs == 0].sum() == 0
    expected = probs[probs > 0] / probs.sum() * len(ids)
    return stats.chisquare(counts[probs > 0], expected).pvalue


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "min_p": 0.1},
    ],
    ids=str,
)
def test_frequencies_and_that_a_two_percent_bias_would_show(device, draws, filters):
    logits = torch.linspace(0, 3, 24)[torch.randperm(24)].to(device)
    probs = reference.distribution(logits, **filters)
    ids = qk.sample(logits.expand(draws, -1), **filters)
    assert p_value(ids, probs) > SIGNIFICANCE

    # A sampler that favours every other survivor by 2%.
    biased = probs.clone()
    biased[probs.argsort(descending=True)[::2]] *= 1.02
    assert (
        p_value(qk.top_k_sampling_from_probs(biased.float().expand(draws, -1), 0), probs)
        < SIGNIFICANCE
    )


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"top_p": 0.95}, {"min_p": 0.1}], ids=str)
@pytest.mark.parametrize("best", [1e7, -1e7])
def test_frequencies_of_large_logits(device, best, filters):
    logits = torch.tensor([best, best - 2, best - 50], device=device)
    ids = qk.sample(logits.expand(50_000, -1), **filters)
    assert p_value(ids, torch.tensor([0.8808, 0.1192, 0])) > SIGNIFICANCE


def test_frequencies_from_probabilities(device, draws):
    probs = torch.rand(40, device=device) * 5
    ids = qk.top_k_sampling_from_probs(probs.expand(draws, -1), 25)
    assert p_value(ids, reference.distribution(probs.log(), top_k=25)) > SIGNIFICANCE


@pytest.mark.parametrize("filters", [{}, {"top_k": 1000}, {"top_p": 0.5}], ids=str)
def test_frequencies_over_a_long_row(device, filters):
    vocabulary, draws = (151936, 200_000) if device == "cuda" else (4096, 20_000)
    logits = torch.randn(vocabulary, device=device)
    probs = reference.distribution(logits, **filters)
    ids = qk.sample(logits.expand(draws, -1), **filters)
    assert (probs[ids] > 0).all()
    by_rank = probs.argsort(descending=True).argsort() * 100 // (probs > 0).sum()
    by_id = torch.arange(vocabulary, device=device)
    for bins in (by_rank, by_id % 64, by_id * 64 // vocabulary):
        assert p_value(bins[ids], bins.bincount(probs)) > SIGNIFICANCE


@pytest.mark.parametrize("batch", [1, 7, 20_000])
def test_ties_go_to_the_lower_ids_evenly(device, batch):
    rows = torch.ones(batch, 1000, device=device)
    ids = torch.cat([qk.top_k_sampling_from_probs(rows, 5) for _ in range(1 + 1000 // batch)])
    assert p_value(ids, torch.arange(1000) < 5) > SIGNIFICANCE


@pytest.mark.parametrize(
    "varied", ["rows", "seeds", "high bits of seeds", "offsets", "calls", "seed against offset"]
)
def test_neighbouring_draws_are_independent(device, draws, varied):
    logits, steps = (
        torch.zeros(8, device=device).expand(draws, -1),
        torch.arange(draws, device=device),
    )
    if varied == "calls":
        first, second = qk.sample(logits), qk.sample(logits)
    elif varied == "seed against offset":
        first, second = (
            qk.sample(logits, seeds=steps + 1),
            qk.sample(logits, seeds=steps, offsets=1),
        )
    else:
        arguments = {
            "rows": {},
            "seeds": {"seeds": steps},
            "high bits of seeds": {"seeds": steps << 32},
            "offsets": {"seeds": torch.full_like(steps, 3), "offsets": steps},
        }[varied]
        first, second = qk.sample(logits, **arguments).view(-1, 2).T
    assert p_value(first * 8 + second, torch.ones(64)) > SIGNIFICANCE
