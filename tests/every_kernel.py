"""Takes each GPU kernel down each of its paths, at small sizes, for compute-sanitizer to watch."""

import sys

import torch

from . import every_gemm
from .helpers import randn, shifted
from .package import qk
from .test_attention import Ragged


def new(*shape, dtype=torch.bfloat16):
    return randn(*shape, dtype=dtype, device="cpu").cuda()


def rmsnorm():
    for width in (8, 127, 128, 2560, 20480, 40001):
        x, weight = new(5, width), new(width)
        qk.rmsnorm(x, weight.float(), out=x)
        qk.add_rmsnorm(x, x, weight)
        qk.add_rmsnorm(shifted(x), x, weight)


def gemm():
    every_gemm.exercise()
    qk.gemm(shifted(new(3, 129)), new(65, 129))


def sampling():
    for vocabulary in (3, 5001, 40003):
        logits = new(3, vocabulary, dtype=torch.float32)
        logits[1], logits[2, 0] = 0, torch.nan
        qk.sample(logits)
        qk.sample(logits, top_p=0.9)
        qk.top_k_sampling_from_probs(logits.abs().half(), torch.tensor([5, 0, 1]))
        for top_k, top_p in [(0, 1), (0, 0.9), (20, 0.9), (1000, 0.9), (30000, 0.9)]:
            qk.sample(logits, top_k=top_k, top_p=top_p, return_logprob=True)


def attention():
    for heads, head_dim in [(4, 128), (20, 48)]:
        q, k, weight, cos = (
            new(2, heads, head_dim),
            new(2, 2, head_dim),
            new(head_dim),
            new(2, head_dim),
        )
        caches = new(2, 2, 1100, head_dim), new(2, 2, 1100, head_dim)
        slots = torch.tensor([17, 1099]).cuda()
        q = qk.qk_norm_rope(q, k, k, weight, weight, cos, cos, *caches, slots)
        qk.decode_attention(q, *caches, slots + 1, slots // 9)

    for heads, head_dim, dtype in [
        ((4, 2), 128, torch.bfloat16),
        ((5, 1), 48, torch.float16),
        ((2, 1), 128, torch.float16),
        ((2, 2), 64, torch.bfloat16),
        ((2, 1), 10, torch.float32),
    ]:
        for sizes in ([(1, 1030), (1, 7)], [(70, 600), (0, 3), (9, 9)]):
            batch = Ragged(sizes, heads, head_dim, dtype, device="cuda")
            batch.attend()
            batch.table[0, 1] = -1
            batch.attend()
    Ragged([(3, 3)] * 9 + [(9, 9)], (16, 16), 64, device="cuda").attend()  # more work than blocks
    # A block takes several pieces, and then shares its multiprocessor.
    for rows, dtype in [(16, torch.float16), (18, torch.bfloat16), (18, torch.float16)]:
        Ragged([(1, 1600)] + [(1, 9)] * (rows - 1), (8, 8), 128, dtype, 256, device="cuda").attend()


def packed():
    for format in ("fp8", "int4"):
        for n, k in [(136, 256), (9, 75)]:
            weight = qk.quantize(new(n, k), format)
            for m in (1, 17, 40, 130):
                qk.gemm_add(new(m, k), weight, new(m, n), new(n))
                qk.gemm_qkv(new(m, k), weight, weight, weight)
                qk.gemm_swiglu(new(m, k), weight, weight)
        weight, x = qk.quantize(new(72, 512), format), new(3, 512)
        packing = [weight.codes], [weight.scales], weight.block
        qk.ops.gemm_normed(new(3, 72), new(3, 512), x, x[0], 1e-6, *packing, False, None)


def experts():
    for hidden, width, dtype in [
        (256, 256, torch.bfloat16),
        (67, 21, torch.bfloat16),
        (256, 256, torch.float16),
    ]:
        plain = new(8, 2 * width, hidden, dtype=dtype), new(8, hidden, width, dtype=dtype)
        for stacks in plain, *([qk.quantize(w, f) for w in plain] for f in ("fp8", "int4")):
            for tokens in (1, 9, 90, 200, 700):
                ids, weights = qk.route(new(tokens, 8), 2, normalize=tokens > 9)
                ids[tokens // 2 :: 50, 0] = -1
                qk.experts(new(tokens, hidden, dtype=dtype), *stacks, ids, weights)


def generate():
    from .models import prompts, small_moe, small_qwen3, with_lora  # slow to import in a sanitizer

    options = {"do_sample": True, "min_new_tokens": 2, "presence_penalty": 1.0}
    model, inputs = small_qwen3("cuda", torch.bfloat16), prompts([30, 7], "cuda")
    ends = {"max_new_tokens": 6, "eos_token_id": list(range(1, 200))}
    qk.generate(model, **inputs, **options, **ends, num_return_sequences=2)
    # Rows that are split among blocks, with those alone on their multiprocessors and not.
    wide = small_qwen3("cuda", torch.bfloat16, hidden_size=256, head_dim=128)
    for lengths in ([1100], [600] + [3] * 70):
        qk.generate(wide, **prompts(lengths, "cuda"), max_new_tokens=3)
    qk.generate(small_moe("cuda", torch.bfloat16), **inputs, max_new_tokens=3)
    for sizes in ({}, {"intermediate_size": 75}):
        adapted = qk.patch(with_lora(small_qwen3("cuda", torch.float16, **sizes)))
        adapted.generate(**inputs, max_new_tokens=2)
        adapted(**inputs)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    torch.cuda.synchronize()
