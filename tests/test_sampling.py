"""Which token is drawn. test_sampling_statistics.py covers how often."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from . import reference
from .helpers import FLOATS, assert_same_bits, captured, randn, require_gpu_memory, shifted, spaced
from .launches import kernels_run
from .package import qk

VOCABULARY = 151936
QWEN3 = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
FILTERS = [
    {},
    {"temperature": 0},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 300},
    {"top_k": 1000, "top_p": 0.9},
    {"top_k": 1024},
    {"top_k": 1025},
    {"top_k": 100_000},
    {"top_k": 30_000, "top_p": 0.8, "min_p": 0.001},
    {"top_p": 0.95},
    {"top_p": 0.3, "temperature": 2.0},
    {"min_p": 0.05},
    QWEN3,
]


def seeds_for(rows, device, start=0):
    return torch.arange(start, start + rows, device=device)


def row_of(kind, vocabulary=VOCABULARY):
    row = torch.randn(vocabulary)
    return {
        "flat": row,
        "peaked": 4 * row,
        "ascending": row.sort().values,
        "descending": row.sort(descending=True).values,
        "equal": torch.full_like(row, -3.0),
        "few values": row.round(),
        "masked": row.where(torch.rand(vocabulary) < 0.005, -torch.inf).index_fill(
            0, torch.tensor([vocabulary - 1]), 0
        ),
        "plateau": torch.zeros_like(row).index_fill(0, torch.tensor([vocabulary // 2]), 1),
    }[kind]


KINDS = ["flat", "peaked", "ascending", "descending", "equal", "few values", "masked", "plateau"]


def assert_matches_fp64(row, rows, filters, offset=0):
    """Both the tokens and their log-probabilities, for `rows` seeds."""
    probs = reference.distribution(row, **filters)
    arguments = {"seeds": seeds_for(rows, row.device), "offsets": offset, **filters}
    ids, logprobs = qk.sample(row.expand(rows, -1), return_logprob=True, **arguments)
    assert ids.dtype == torch.int64 and logprobs.dtype == torch.float32
    assert ids[:3].tolist() == [reference.draw(probs, seed, offset) for seed in range(min(rows, 3))]
    torch.testing.assert_close(logprobs.double(), probs[ids].log(), atol=2e-5, rtol=1e-6)
    assert_same_bits(qk.sample(row.expand(rows, -1), **arguments), ids)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_match_fp64(device, kind, dtype):
    row = row_of(kind).to(device, dtype)
    for filters in FILTERS:
        for rows in (2, 30, 140) if device == "cuda" else (2,):
            assert_matches_fp64(row, rows, filters)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_probabilities_match_fp64(device, kind, dtype):
    probs = (37 * row_of(kind).softmax(0)).to(device, dtype)
    top_k = torch.tensor([0, 1, 5, 50, 1000, 100_000])
    ids = qk.top_k_sampling_from_probs(probs.expand(6, -1), top_k, seeds=seeds_for(6, device))
    for seed, k in enumerate(top_k.tolist()):
        assert ids[seed] == reference.draw(
            reference.distribution(probs.double().log(), top_k=k), seed
        )
    assert qk.top_k_sampling_from_probs(probs, 0, seeds=seeds_for(1, device)) == ids[0]


@given(
    vocabulary=st.integers(1, 300) | st.integers(300, 400_000),
    kind=st.sampled_from(KINDS),
    dtype=st.sampled_from(FLOATS),
    filters=st.sampled_from(FILTERS),
    shift=st.integers(0, 7),
    offset=st.integers(-(2**63), 2**63 - 1),
)
def test_any_vocabulary_and_alignment(device, vocabulary, kind, dtype, filters, shift, offset):
    torch.manual_seed(vocabulary)
    row = shifted(row_of(kind, vocabulary).to(device, dtype), shift)
    assert_matches_fp64(row, 2, filters, offset)


@pytest.mark.parametrize("kind", ["flat", "few values", "ascending", "equal"])
def test_exactly_k_survive(device, kind):
    top_k = torch.tensor([1, 2, 63, 64, 65, 128, 129, 256, 257, 1024, 1025, 4097, 50_000, 100_000])
    row = row_of(kind).to(device)
    # So hot that all survivors are equally likely, and the log-probability counts them.
    _, logprobs = qk.sample(
        row.expand(len(top_k), -1), temperature=1e12, top_k=top_k, return_logprob=True
    )
    assert (-logprobs.double()).exp().round().tolist() == top_k.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_among_the_last_tokens_of_an_unaligned_row(device, dtype):
    """Rows of 1,281 end just past a piece that the GPU reads, whose last tokens spill over."""
    row = shifted(torch.zeros(1281, dtype=dtype, device=device))
    kept = torch.arange(1272, 1281)
    _, logprobs = qk.sample(row.expand(9, -1), top_k=kept, return_logprob=True)
    assert (-logprobs.double()).exp().round().tolist() == kept.tolist()
    rows = row.expand(20_000 if device == "cuda" else 10, -1)
    for count in kept.tolist():
        assert qk.sample(rows, top_p=(count - 0.5) / 1281).max() < count


@given(
    vocabulary=st.integers(1, 200),
    temperature=st.floats(0.5, 4),
    top_k=st.integers(0, 60),
    top_p=st.just(1.0) | st.floats(0, 1),
    min_p=st.just(0.0) | st.floats(0, 1),
)
def test_survivors_are_those_of_transformers(device, vocabulary, temperature, top_k, top_p, min_p):
    torch.manual_seed(vocabulary)
    logits = torch.randperm(vocabulary).div(vocabulary)[None]  # no ties, and no rare token
    scores = TemperatureLogitsWarper(temperature)(None, logits.double())
    for warper in (
        TopKLogitsWarper(top_k or vocabulary),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    ids, logprobs = qk.sample(
        logits.to(device).expand(10_000, -1),
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        return_logprob=True,
    )
    assert ids.unique().tolist() == scores[0].isfinite().nonzero()[:, 0].tolist()
    expected = scores[0].log_softmax(0)[ids.cpu()]
    torch.testing.assert_close(logprobs.cpu().double(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("filters", [{}, QWEN3, {"top_p": 0.9}, {"temperature": 0}])
@pytest.mark.parametrize("vocabulary", [100, VOCABULARY])
def test_a_bad_row_returns_minus_one_and_affects_no_other(device, filters, vocabulary):
    logits, seeds = torch.randn(8, vocabulary, device=device), seeds_for(8, device)
    expected = qk.sample(logits, seeds=seeds, **filters)
    logits[1, -1], logits[2], logits[4, 7], logits[6, 0] = (
        torch.nan,
        -torch.inf,
        torch.inf,
        -torch.nan,
    )
    expected[[1, 2, 4, 6]] = -1
    assert_same_bits(qk.sample(logits, seeds=seeds, **filters), expected)
    _, logprobs = qk.sample(logits, return_logprob=True, **filters)
    assert torch.equal(logprobs.isnan(), expected == -1)


@pytest.mark.parametrize("top_k", [0, 50])
def test_bad_probabilities(device, top_k):
    probs = torch.rand(7, 5000, device=device)
    probs[0, 3], probs[1, 3], probs[2, -1], probs[3] = torch.nan, torch.inf, -1e-9, 0
    probs[4], probs[5] = -0.0, 0
    probs[4, 11], probs[5, 12] = 1e30, 1e-44
    ids = qk.top_k_sampling_from_probs(probs, top_k).tolist()
    assert ids[:6] == [-1, -1, -1, -1, 11, 12] and ids[6] >= 0


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("temperature", 1, [-1, math.nan, math.inf]),
        ("top_p", 0.5, [-0.1, 1.1, math.nan]),
        ("min_p", 0.5, [-0.1, 1.1, math.nan]),
        ("top_k", 3, [2.5, math.nan, math.inf]),
        ("offsets", 3, [2.5, math.nan, 1e30]),
    ],
)
def test_a_bad_value_spoils_its_row_and_a_bad_number_raises(device, name, good, bad):
    logits, seeds = torch.randn(4, 100, device=device), seeds_for(4, device)
    expected = qk.sample(logits, seeds=seeds, **{name: good})[0].item()
    ids = qk.sample(logits, seeds=seeds, **{name: torch.tensor([good, *bad])})
    assert ids.tolist() == [expected, -1, -1, -1]
    for value in bad:
        with pytest.raises(RuntimeError, match=f"{name} must be"):
            qk.sample(logits, **{name: value})


@pytest.mark.parametrize("filters", [{}, {"top_k": 50}, {"top_k": 9000}, {"top_p": 0.5}])
def test_a_single_finite_logit(device, filters):
    logits = torch.full((3, VOCABULARY), -torch.inf, device=device)
    ids = torch.tensor([0, 77_777, VOCABULARY - 1], device=device)
    logits[[0, 1, 2], ids] = torch.tensor([-3e38, 0, 3e38], device=device)
    assert_same_bits(qk.sample(logits, **filters), ids)


@pytest.mark.parametrize("temperature", [1e-45, 1e-30, 1e-6])
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.9}, {"top_k": 5, "min_p": 0.1}])
def test_a_tiny_temperature_draws_among_the_best(device, temperature, filters):
    logits = torch.tensor([30.0, 31, 2, 31, -9], device=device).expand(200, -1)
    assert qk.sample(logits, temperature=temperature, **filters).unique().tolist() == [1, 3]


@pytest.mark.parametrize(
    ("base", "step"), [(1e7, 1), (-1e7, 1), (30, 2**-19), (2.0**100, 2.0**77), (0, 2**-90)]
)
@pytest.mark.parametrize("vocabulary", [6, 40_000])
def test_only_differences_over_the_temperature_matter(device, base, step, vocabulary):
    """Logits that are neighbours in fp32, at a temperature as small as the step between them."""
    steps = -torch.randint(8, (vocabulary,), device=device).double()
    moved = (base + step * steps).float()
    assert torch.equal((moved.double() - base) / step, steps)
    seeds = seeds_for(200 if vocabulary < 100 else 3, device)
    for filters in [*FILTERS, {"min_p": 0.2}, {"top_k": 4, "min_p": 0.5}]:
        probs = reference.distribution(steps, **filters)
        expected = qk.sample(steps.float().expand(len(seeds), -1), seeds=seeds, **filters)
        assert expected[0] == reference.draw(probs, seed=0)
        scaled = {**filters, "temperature": step * filters.get("temperature", 1), "seeds": seeds}
        rows = moved.expand(len(seeds), -1)
        assert_same_bits(qk.sample(rows, **scaled), expected)
        ids, logprobs = qk.sample(rows, return_logprob=True, **scaled)
        assert_same_bits(ids, expected)
        torch.testing.assert_close(logprobs.double(), probs[ids].log(), atol=2e-5, rtol=1e-6)


def test_top_k_that_filters_nothing(device):
    logits, seeds = torch.randn(4, 3000, device=device), seeds_for(4, device)
    expected = qk.sample(logits, seeds=seeds)
    values = [0, -1, 3001, 2**30]
    for top_k in (*values, *(torch.tensor(values, dtype=d) for d in (torch.int32, torch.int64))):
        assert_same_bits(qk.sample(logits, top_k=top_k, seeds=seeds), expected)


@pytest.mark.parametrize(
    "dtype",
    [*FLOATS, torch.float64, torch.int8, torch.uint8, torch.int16, torch.uint32, torch.uint64],
)
def test_parameters_in_any_dtype_layout_and_place(device, dtype):
    logits, seeds = torch.randn(20, 30, 64, device=device), seeds_for(600, device).view(20, 30)
    values = torch.randint(1, 9, (20, 30))

    def draw(values, seeds=seeds):
        return qk.sample(logits, temperature=values, top_k=values, offsets=values, seeds=seeds)

    expected = sum(draw(v) * (values == v).to(device) for v in range(1, 9))
    for place in {"cpu", device}:
        typed = values.to(place, dtype)
        strided = values.flatten().repeat_interleave(2).to(place, dtype)[::2]
        for form in (typed, typed[..., None], strided, values.T.contiguous().to(place, dtype).T):
            assert_same_bits(draw(form, seeds.to(place, torch.int32)), expected)
        assert_same_bits(draw(typed[0, 0]), draw(values[0, 0].item()))


def test_top_p_follows_top_k(device):
    logits = torch.tensor([0.5, 0.3, 0.2], device=device).log().expand(2000, -1)
    assert (qk.sample(logits, top_k=2, top_p=0.6) == 0).all()


@pytest.mark.parametrize("top_p", [0.1, 0.3, 0.5, 0.7, 0.8, 0.9])
def test_top_p_that_is_met_exactly(device, top_p):
    ids = qk.sample(torch.zeros(1000, 10, device=device), top_p=top_p)
    assert ids.unique().tolist() == list(range(round(10 * top_p)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("vocabulary", [12, 3001, VOCABULARY])
def test_top_p_draws_the_same_with_and_without_log_probabilities(device, kind, vocabulary):
    """A GPU finds the exact cut only for log-probabilities. Many draws bring some close to it."""
    rows = 4000 if device == "cuda" else 3
    top_p, temperature = torch.rand(rows), 0.2 + 2 * torch.rand(rows)
    top_p[::2] = torch.randint(12, (len(top_p[::2]),)) / 12  # met exactly by equal logits
    for dtype in (torch.float32, torch.bfloat16):
        row = shifted(row_of(kind, vocabulary).to(device, dtype), 3)

        def draw(part, row=row, **keywords):
            seeds = seeds_for(rows, device)[part]
            filters = {"top_p": top_p[part], "temperature": temperature[part]}
            return qk.sample(row.expand(len(seeds), -1), seeds=seeds, **filters, **keywords)

        expected, _ = draw(slice(None), return_logprob=True)
        assert_same_bits(draw(slice(None)), expected)
        for start in range(0, min(rows, 200), 10):
            assert_same_bits(draw(slice(start, start + 10)), expected[start : start + 10])


def test_top_p_that_only_just_keeps_or_drops_the_first_to_arrive(device):
    row, seeds = row_of("few values", 20_000).to(device), seeds_for(8, device)
    probs = reference.distribution(row)
    ranked, order = probs.sort(descending=True, stable=True)
    before = torch.zeros_like(probs).scatter(0, order, ranked.cumsum(0) - ranked)
    first = qk.sample(row.expand(8, -1), seeds=seeds)
    for change in (-1e-3, -3e-5, -1e-6, 1e-6, 3e-5, 1e-3):
        ids = qk.sample(row.expand(8, -1), top_p=(before[first] + change).clamp(0, 1), seeds=seeds)
        assert (ids == first).tolist() == [change > 0] * 8


def test_zero_temperature_among_sampled_rows(device):
    logits = randn(16, VOCABULARY, device=device)
    ids = qk.sample(logits, temperature=torch.arange(16) % 2, top_p=0.9)
    assert torch.equal(ids[::2], logits[::2].argmax(-1))
    assert not torch.equal(ids[1::2], logits[1::2].argmax(-1))


def test_zeros_of_either_sign_tie(device):
    assert qk.sample(torch.tensor([-1, -0.0, 0.0], device=device), temperature=0) == 1


@pytest.mark.parametrize("filters", [{}, QWEN3, {"top_p": 0.9}])
def test_views(device, filters):
    logits, seeds = randn(2, 3, VOCABULARY, device=device), seeds_for(6, device)
    for view in (logits[..., :151669], logits[..., 3:], logits.transpose(0, 1), spaced(logits)):
        expected = qk.sample(view.contiguous(), seeds=seeds, **filters)
        assert expected.shape == view.shape[:-1]
        assert_same_bits(qk.sample(view, seeds=seeds, **filters), expected)


def test_no_rows(device):
    ids, logprobs = qk.sample(torch.empty(2, 0, 9, device=device), return_logprob=True)
    assert ids.shape == logprobs.shape == (2, 0)


def test_logits_that_require_grad(device):
    logits = torch.randn(2, 9, device=device, requires_grad=True)
    ids, logprobs = qk.sample(logits, top_k=1, return_logprob=True)
    assert torch.equal(ids, logits.argmax(-1))
    with pytest.raises(RuntimeError, match="no gradient"):
        logprobs.sum().backward()


@pytest.mark.parametrize(
    "filters", [{}, QWEN3, {"top_k": 1000}, {"top_p": 0.95}, {"top_k": 100_000}]
)
def test_a_token_depends_on_neither_batch_nor_device(device, filters):
    rows = 200 if device == "cuda" else 12
    logits, seeds = 2 * torch.randn(rows, VOCABULARY), torch.randint(2**62, (rows,))
    on_cpu = qk.sample(logits, seeds=seeds, **filters)
    logits = logits.to(device)
    ids, logprobs = qk.sample(logits, seeds=seeds, return_logprob=True, **filters)
    assert torch.equal(ids.cpu(), on_cpu)
    for count in (1, 8, 17, 20, 24, 32, 40, 64, 128):
        part = qk.sample(logits[-count:], seeds=seeds[-count:], return_logprob=True, **filters)
        assert_same_bits(part[0], ids[-count:])
        assert_same_bits(part[1], logprobs[-count:])


@pytest.mark.parametrize("vocabulary", [50_257, 300_001])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_row_depends_on_neither_alignment_nor_neighbours_filters(device, vocabulary, dtype):
    row, seeds = row_of("peaked", vocabulary).to(device, dtype), seeds_for(9, device)
    top_k, top_p = [0, 20, 0, 0, 0, 5000, 0, 0, 0], [1, 0.9, 1, 0.9, 1, 1, 1, 0.5, 1]
    rows = row.repeat(9, 1)  # an odd vocabulary gives these every alignment
    arguments = {"top_k": torch.tensor(top_k), "top_p": torch.tensor(top_p), "seeds": seeds}
    together = qk.sample(rows, return_logprob=True, **arguments)
    assert_same_bits(qk.sample(rows, **arguments), together[0])
    for i in range(9):
        alone = qk.sample(row, top_k=top_k[i], top_p=top_p[i], seeds=seeds[i], return_logprob=True)
        assert_same_bits(alone[0], together[0][i])
        assert_same_bits(alone[1], together[1][i])


def test_torch_generators(device):
    logits = torch.zeros(64, 1000, device=device)
    torch.manual_seed(5)
    first, second = qk.sample(logits), qk.sample(logits)
    assert (first == second).sum() < 4 and len(first.unique()) > 50
    torch.manual_seed(5)
    assert torch.equal(qk.sample(logits), first)
    for place in {"cpu", device}:
        draws = [
            qk.sample(logits, generator=torch.Generator(place).manual_seed(s)) for s in (1, 1, 2)
        ]
        assert torch.equal(draws[0], draws[1]) and (draws[0] == draws[2]).sum() < 4


REFUSED = {
    "logits must be float16, bfloat16 or float32, got int64": lambda x: qk.sample(x.long()),
    r"probs must have shape \[\.\.\., vocabulary\]": lambda x: qk.top_k_sampling_from_probs(
        x[0, 0], 1
    ),
    "logits must have at least one token": lambda x: qk.sample(x[:, :0]),
    "vocabulary must be at most 134217728": lambda x: qk.sample(x[0, :1].expand(2**27 + 1)),
    r"top_k must have one value for each row of logits, shape \[4\], got \[3\]": lambda x: (
        qk.sample(x, top_k=torch.ones(3))
    ),
    "top_p must have an integer or floating-point dtype": lambda x: qk.sample(x, top_p=x[:, 0] > 0),
    "top_p must be a number or a tensor, got None": lambda x: qk.sample(x, top_p=None),
    "seeds must have one value for each row": lambda x: qk.sample(x, seeds=torch.tensor(1)),
    "seeds must have an integer dtype, got float32": lambda x: qk.sample(x, seeds=x[:, 0]),
    "seeds must be a tensor": lambda x: qk.sample(x, seeds=1),
    "generator must be None": lambda x: qk.sample(
        x, seeds=torch.arange(4), generator=torch.Generator()
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(device, message):
    logits = torch.randn(4, 9, device=device)
    with pytest.raises(RuntimeError, match=message):
        REFUSED[message](logits)
    assert torch.equal(qk.sample(logits, top_k=1), logits.argmax(-1))


def test_each_replay_of_a_graph_draws_afresh(cuda):
    logits, top_k = torch.zeros(64, 5000, device=cuda), torch.full((64,), 1000)
    graph, ids = captured(lambda: qk.sample(logits, top_k=top_k))
    graph.replay()
    first = ids.clone()
    graph.replay()
    assert (first == ids).sum() < 4 and ids.min() >= 0 and ids.max() < 1000


@pytest.mark.parametrize("return_logprob", [False, True])
@pytest.mark.parametrize("filters", [{}, QWEN3, {"top_p": 0.9}])
def test_a_seeded_call_is_one_launch_and_allocates_only_its_results(cuda, filters, return_logprob):
    logits, seeds = torch.randn(3, 50_257, device=cuda), seeds_for(3, cuda)

    def count_allocations():
        return torch.cuda.memory_stats()["allocation.all.allocated"]

    before = count_allocations()
    (name,) = kernels_run(
        lambda: qk.sample(
            logits, seeds=seeds, offsets=seeds, return_logprob=return_logprob, **filters
        )
    )
    assert "qk::sampling" in name and count_allocations() - before == 1 + return_logprob


def test_two_streams_under_load(cuda):
    logits, seeds = torch.randn(2, 24, VOCABULARY, device=cuda), seeds_for(24, cuda)
    filters = [QWEN3, {"top_p": 0.9}]
    expected = [qk.sample(logits[i], seeds=seeds, **filters[i]) for i in range(2)]
    load, streams, results = (
        randn(4096, 4096, device=cuda),
        [torch.cuda.Stream() for _ in range(2)],
        [],
    )
    torch.cuda.synchronize()
    for turn in range(200):
        load @ load
        with torch.cuda.stream(streams[turn % 2]):
            results.append(qk.sample(logits[turn % 2], seeds=seeds, **filters[turn % 2]))
    torch.cuda.synchronize()
    assert all(torch.equal(ids, expected[turn % 2]) for turn, ids in enumerate(results))


def test_more_than_2_to_the_31_logits_and_no_scratch(cuda):
    require_gpu_memory(6)
    logits = torch.empty(14200, VOCABULARY, dtype=torch.bfloat16, device=cuda).normal_()
    torch.cuda.reset_peak_memory_stats()
    ids = qk.sample(logits, top_k=1)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
    assert torch.equal(ids[-100:], logits[-100:].argmax(-1))
