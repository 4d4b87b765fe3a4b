"""Writing packed checkpoints, and beside each a plain one of the values that it stands for.

A writer takes a weight, and returns its tensors by name and its values. The FP8 and
compressed-tensors ones are those formats' own tools.
"""

import json
import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file


def fp8(scale_dtype=torch.float32):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config()
    tool = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def write(weight):
        found = tool.convert({"w.weight": [weight]})
        codes, scales = found["w.weight"], found["w.weight_scale_inv"].to(scale_dtype)
        values = codes.float() * torch.kron(scales.float(), torch.ones(128, 128))
        return {"weight": codes, "weight_scale_inv": scales}, values

    return json.loads(config.to_json_string(use_diff=False)), write


def compressed_tensors(**settings):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import PackedQuantizationCompressor as tool
    from compressed_tensors.quantization.utils import calculate_qparams

    args = quantization.QuantizationArgs(num_bits=4, **settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, format="pack-quantized")

    def write(weight):
        groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        tensors = tool.compress(state, scheme)
        return tensors, tool.decompress(tensors, scheme)["weight"]

    return config.model_dump(mode="json"), write


def words(nibbles, order=range(8)):
    """Eight values of the last dimension in each, from the lowest bits up."""
    eights = nibbles.long().unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def _in_groups(weight, group_size, least_zero, most_zero):
    """Codes, scales, zero points and values. The zero points are random."""
    groups = weight.float().unflatten(1, (-1, weight.shape[1] if group_size < 0 else group_size))
    scales = (groups.abs().amax(2, keepdim=True) / 7).half()
    zeros = torch.randint(least_zero, most_zero + 1, scales.shape)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    return codes.flatten(1), scales[..., 0], zeros[..., 0], ((codes - zeros) * scales).flatten(1)


AWQ_ORDER = 0, 2, 4, 6, 1, 3, 5, 7


def awq(group_size=128):
    def write(weight):
        codes, scales, zeros, values = _in_groups(weight, group_size, 0, 15)
        packed = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(zeros.T, AWQ_ORDER)}
        return packed | {"scales": scales.T}, values

    settings = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return {"quant_method": "awq", **settings}, write


def gptq(group_size=128, layout="gptq", by_gptqmodel=False):
    less = int(layout == "gptq")

    def write(weight):
        least = 0 if by_gptqmodel else less
        codes, scales, zeros, values = _in_groups(weight, group_size, least, least + 15)
        stored = words(zeros.T) - less * 0x11111111 if by_gptqmodel else words(zeros.T - less)
        order = torch.arange(scales.shape[1]).repeat_interleave(codes.shape[1] // scales.shape[1])
        tensors = {"qweight": words(codes).T, "qzeros": stored, "scales": scales.T}
        return tensors | {"g_idx": order.int()}, values

    settings = {"bits": 4, "group_size": group_size, "sym": False, "desc_act": False}
    meta = {"quantizer": ["gptqmodel:7.7.0"]} if by_gptqmodel else {}
    return {"quant_method": "gptq", "checkpoint_format": layout, "meta": meta, **settings}, write


def write_checkpoints(model, folder, format, is_packed=lambda name: name.endswith("_proj")):
    """Returns the packed folder, whose files cut through each weight's tensors, and the plain."""
    (settings, write), packed, plain = format, folder / "packed", folder / "plain"
    model.save_pretrained(plain)
    shutil.copytree(plain, packed, ignore=shutil.ignore_patterns("*.safetensors"))
    values, tensors = load_file(plain / "model.safetensors"), {}
    for name, weight in values.items():
        if name.endswith(".weight") and is_packed(prefix := name.removesuffix(".weight")):
            parts, exact = write(weight)
            values[name] = exact.to(weight.dtype)
            tensors |= {f"{prefix}.{part}": tensor for part, tensor in parts.items()}
        else:
            tensors[name] = weight
    write_shards(packed, tensors)
    save_file({n: t.clone() for n, t in values.items()}, plain / "model.safetensors")
    edit_config(packed, lambda config: config.update(quantization_config=settings))
    return packed, plain


def write_shards(folder, tensors):
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    shards = {file: {} for file in files.values()}
    for name, file in files.items():
        shards[file][name] = tensors[name].clone(memory_format=torch.contiguous_format)
    for file, shard in shards.items():
        save_file(shard, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def edit_tensors(folder, change):
    tensors = {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}
    change(tensors)
    (folder / "model.safetensors").unlink(missing_ok=True)
    write_shards(folder, tensors)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
