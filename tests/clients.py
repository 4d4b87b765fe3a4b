"""What the tests with real trainers and harnesses share. As a program, it is one rank of two."""

import collections
import contextlib
import sys
import warnings
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from .models import prompts, small_qwen3, word_tokenizer
from .package import qk


def tokenizer():
    return word_tokenizer(pad_token="w0", eos_token="w3", padding_side="left")


@contextlib.contextmanager
def counting_our_steps(may_fall_back=False):
    """Counts calls of our generation loop and of our forward pass."""
    counts = collections.Counter()

    def counted(owner, name):
        function = getattr(owner, name)

        def call(*args):
            counts[name] += 1
            return function(*args)

        return mock.patch.object(owner, name, call)

    with (
        counted(qk._engine.loop, "generate"),
        counted(qk._engine.forward.Forward, "states"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore" if may_fall_back else "error", "qwen3-kernels")
        yield counts


def train_with_grpo(model, folder, peft_config=None, **settings):
    """Two steps that reward even tokens. Returns the trainer, and whether its weights moved."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def evenness(completion_ids, **rest):
        return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

    short = {"max_steps": 2, "max_completion_length": 12, "learning_rate": 1e-2}
    trainer = GRPOTrainer(
        model,
        evenness,
        GRPOConfig(folder, use_cpu=model.device.type == "cpu", report_to=[], **short, **settings),
        Dataset.from_dict({"prompt": ["w5 w6 w7", "w8", "w9 w10", "w11 w12 w13 w14"] * 2}),
        processing_class=tokenizer(),
        peft_config=peft_config,
    )
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = [weight.detach().clone() for weight in trained]
    trainer.train()
    assert all(weight.isfinite().all() for weight in trained)
    return trainer, not any(map(torch.equal, before, trained))


def data_parallel(folder):
    model = qk.patch(small_qwen3("cpu"))
    with counting_our_steps() as counts:
        trainer, moved = train_with_grpo(model, folder, ddp_backend="gloo")
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert moved and counts["generate"] == 2 and counts["states"] >= 2
    own = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    both = [torch.empty_like(own) for _ in range(2)]
    torch.distributed.all_gather(both, own)
    assert torch.equal(*both)


def check_sharded(model):
    single, inputs = small_qwen3("cpu"), prompts([7, 7], "cpu")
    labels = inputs["input_ids"]
    assert hasattr(model.model.layers[0].mlp.up_proj.weight, "device_mesh")
    with counting_our_steps(may_fall_back=True):
        text = model.generate(**inputs, max_new_tokens=5)
        loss = model(**inputs, labels=labels).loss
    assert torch.equal(text, single.generate(**inputs, max_new_tokens=5))
    for each in (loss, expected := single(**inputs, labels=labels).loss):
        each.backward()
    torch.testing.assert_close(loss, expected)
    for weight, reference in zip(model.parameters(), single.parameters(), strict=True):
        grad = weight.grad.full_tensor() if hasattr(weight.grad, "device_mesh") else weight.grad
        torch.testing.assert_close(grad, reference.grad, atol=1e-5, rtol=1e-3)


def fully_sharded():
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    model = qk.patch(small_qwen3("cpu"))
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    register_fsdp_forward_method(model, "generate")
    check_sharded(model)


def tensor_parallel(folder):
    from transformers.distributed import DistributedConfig

    small_qwen3("cpu").save_pretrained(folder)
    torch.distributed.barrier()
    plan = DistributedConfig(tp_plan="auto")
    check_sharded(qk.patch(AutoModelForCausalLM.from_pretrained(folder, distributed_config=plan)))


if __name__ == "__main__":
    data_parallel(f"{sys.argv[1]}/trained")
    fully_sharded()
    tensor_parallel(f"{sys.argv[1]}/saved")
    torch.distributed.destroy_process_group()
    print("rank passed")
