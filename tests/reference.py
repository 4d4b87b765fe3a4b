"""Each operation in fp64. Those with real results return them with the slack that fp32 needs."""

import torch
import torch.nn.functional as F

from .helpers import with_rounding


def rmsnorm(x, weight, eps=1e-6):
    x = x.double()
    exact = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.double()
    return exact, exact.abs() * 2**-19


def gemm(a, b, *addends):
    exact, size = a.double() @ b.double().T, a.double().abs() @ b.double().abs().T
    for addend in addends:
        if addend is not None:
            exact, size = exact + addend.double(), size + addend.double().abs()
    return exact, size * 2**-18


def swiglu(a, gate_weight, up_weight):
    (gate, gate_slack), (up, up_slack) = gemm(a, gate_weight), gemm(a, up_weight)
    exact = F.silu(gate) * up
    # The slope of silu is at most 1.1.
    return exact, 1.1 * gate_slack * (up.abs() + up_slack) + F.silu(gate).abs() * up_slack


def route(logits, top_k, normalize=True):
    ids = logits.double().argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    weights = logits.double().softmax(-1).gather(-1, ids)
    return ids, weights / weights.sum(-1, keepdim=True) if normalize else weights


def experts(x, gate_up, down, ids, weights):
    """The gated values and each expert's output are stored in x's dtype, which the slack covers."""
    total, total_slack = (x.new_zeros(x.shape, dtype=torch.float64) for _ in range(2))
    for expert in ids.unique().tolist():
        tokens, places = (ids == expert).nonzero(as_tuple=True)
        gated, gated_slack = swiglu(x[tokens], *gate_up[expert].chunk(2))
        output, slack = gemm(gated, down[expert])
        slack = slack + with_rounding(gated, gated_slack, x.dtype) @ down[expert].double().abs().T
        slack = with_rounding(output, slack, x.dtype)
        shares = weights[tokens, places, None].double()
        total = total.index_add(0, tokens, shares * output)
        total_slack = total_slack.index_add(0, tokens, shares.abs() * slack)
    return total, total_slack.detach()


def norm_rope(x, weight, cos, sin, eps=1e-6):
    normed = x.double() if weight is None else rmsnorm(x, weight, eps)[0]
    first, second = normed.chunk(2, -1)
    terms = normed * cos[:, None], torch.cat([-second, first], -1) * sin[:, None]
    return terms[0] + terms[1], (terms[0].abs() + terms[1].abs()) * 2**-19


def attention(q, keys, values, scale):
    """Of one sequence, whose last tokens `q` belongs to. `keys` is [kv_heads, tokens, head_dim]."""
    rows, length = len(q), keys.shape[1]
    grouped = q.double().unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3)
    keys, values = keys.double()[:, None], values.double()[:, None]
    seen = torch.ones(rows, length, dtype=torch.bool, device=q.device).tril(length - rows)
    weights = (grouped @ keys.mT * scale).where(seen, -torch.inf).softmax(-1)
    slack = weights * 2**-14
    if q.is_cuda and q.dtype != torch.float32:  # the tensor cores take the weights in q's dtype
        info = torch.finfo(q.dtype)
        slack += info.eps / 2 * weights.maximum(info.tiny * weights.amax(-1, keepdim=True)) * seen
    return tuple(
        t.permute(2, 0, 1, 3).flatten(1, 2) for t in (weights @ values, slack @ values.abs())
    )


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The probabilities that one row is drawn from."""
    if temperature == 0:
        temperature, top_k = 1, 1
    ranked, order = (logits.double() / temperature).sort(descending=True, stable=True)
    if top_k > 0:
        ranked[top_k:] = -torch.inf
    probs = ranked.softmax(0)
    if top_p < 1:
        probs[1:][probs.cumsum(0)[:-1] >= top_p - 1e-9] = 0  # equal sums count as equal
    probs[probs < min_p * probs[0]] = 0
    return torch.zeros_like(probs).scatter(0, order, probs / probs.sum())


def arrival_times(seed, offset, vocabulary):
    """The random stream, as docs/sampling.md defines it."""
    mask = 2**32 - 1
    key, words = [seed & mask, seed >> 32 & mask], [offset & mask, offset >> 32 & mask, 0, 0]
    for _ in range(10):
        p, q = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [q >> 32 ^ words[1] ^ key[0], q & mask, p >> 32 ^ words[3] ^ key[1], p & mask]
        key = [key[0] + 0x9E3779B9 & mask, key[1] + 0xBB67AE85 & mask]
    x = torch.arange(vocabulary) * 0x9E3779B9 + words[0] & mask
    x = (x ^ x >> 16 ^ words[1]) * 0xBB67AE85 & mask
    x = (x ^ x >> 16 ^ words[2]) * 0xA54FF53B + words[3] & mask
    return -torch.log1p(-(x.double() + 0.5) / 2**32)


def draw(probs, seed, offset=0):
    return int((probs.cpu() / arrival_times(seed, offset, len(probs))).argmax())
