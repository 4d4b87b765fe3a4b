"""One rank of test_layers.py's tensor-parallel run. Takes the folder of a saved model."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from .swapping import on_every_module, run_counting_our_ops, swap


def load(**options):
    return AutoModelForCausalLM.from_pretrained(sys.argv[1], **options)


def check(model, ids, expected):
    assert hasattr(model.model.layers[0].mlp.up_proj.weight, "device_mesh")
    with torch.no_grad():
        logits, ops = run_counting_our_ops(lambda: model(ids).logits)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert (ops["rmsnorm_new"], ops["gemm"]) == (9, 0), ops
    logits = model(ids).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    return logits.square().mean()


if __name__ == "__main__":
    ids, single = torch.arange(1, 15).view(2, 7), load()
    expected = single(ids).logits
    expected.square().mean().backward()

    model = swap(load(distributed_config=DistributedConfig(tp_plan="auto")))
    check(model, ids, expected).backward()
    for (name, weight), reference in zip(
        model.named_parameters(), single.parameters(), strict=True
    ):
        grad = weight.grad.full_tensor() if hasattr(weight.grad, "device_mesh") else weight.grad
        torch.testing.assert_close(grad, reference.grad, atol=1e-5, rtol=1e-3, msg=name)

    model = load(distributed_config=DistributedConfig(tp_plan="auto"))
    swap(model, on_every_module)
    with pytest.raises(RuntimeError, match="Replaceable"):
        model(ids)
    torch.distributed.destroy_process_group()
    print("rank passed")
