"""`from_pretrained`, and models with packed weights."""

import copy
import pickle
import threading

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

from . import checkpoints
from .checkpoints import edit_config, edit_tensors, words, write_checkpoints
from .helpers import assert_same_bits, peak_bytes
from .models import DETAILED, prompts, small_moe, small_qwen3, with_lora
from .package import qk
from .test_patch import assert_forward_has_the_rollouts_bits, assert_near, gradients, labelled

pytestmark = pytest.mark.filterwarnings("error:qwen3-kernels")

FORMATS = {
    "fp8": checkpoints.fp8,
    "fp8 with bf16 scales": lambda: checkpoints.fp8(torch.bfloat16),
    "awq": checkpoints.awq,
    "awq in groups of 32": lambda: checkpoints.awq(32),
    "gptq": checkpoints.gptq,
    "gptq_v2 in groups of 64": lambda: checkpoints.gptq(64, "gptq_v2"),
    "gptq in whole rows": lambda: checkpoints.gptq(-1),
    "gptq as gptqmodel writes it": lambda: checkpoints.gptq(by_gptqmodel=True),
    "compressed-tensors": lambda: checkpoints.compressed_tensors(group_size=128),
    "asymmetric": lambda: checkpoints.compressed_tensors(group_size=64, symmetric=False),
    "channels": lambda: checkpoints.compressed_tensors(strategy="channel"),
}
SIZES = {"head_dim": 64, "intermediate_size": 384}
Q_PROJ, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.2.mlp.experts.5.up_proj"


def written(folder, format, dtype=torch.bfloat16, make=small_moe, **options):
    return write_checkpoints(make("cpu", dtype, **SIZES), folder, FORMATS[format](), **options)


def assert_same_logits(model, expected_model):
    inputs = prompts([21, 4], model.device)
    actual, expected = (
        torch.stack(qk.generate(m, **inputs, max_new_tokens=3, **DETAILED).logits)
        for m in (model, expected_model)
    )
    assert_same_bits(actual, expected)


def weight_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize("format", FORMATS)
def test_it_stays_packed_and_has_the_bits_of_its_values(device, tmp_path, format):
    dtype = torch.float16 if format.startswith(("awq", "gptq")) else torch.bfloat16
    packed, plain = written(tmp_path, format, dtype)
    model = qk.from_pretrained(packed, device_map=device)
    assert model.dtype == dtype and model.device.type == device
    assert weight_bytes(model) < 1.1 * sum(f.stat().st_size for f in packed.glob("*.safetensors"))
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(plain).to(device))


@pytest.mark.parametrize("format", ["fp8", "awq"])
def test_loading_and_generating_take_the_checkpoints_size(cuda, tmp_path, format):
    """The sizes are Qwen3-0.6B's."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936, "head_dim": 128}
    counts = {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    model = small_qwen3("cpu", torch.bfloat16, tie_word_embeddings=True, **sizes, **counts)
    packed, _ = write_checkpoints(model, tmp_path, FORMATS[format]())
    options = {**prompts([20], cuda), "max_new_tokens": 8}
    peak = peak_bytes(lambda: qk.from_pretrained(packed, device_map=cuda).generate(**options))
    size = sum(file.stat().st_size for file in packed.glob("*.safetensors"))
    print(f"{format}: {peak / size:.2f} times the checkpoint, with the cache")
    assert peak < 1.1 * size + (16 << 20)


def test_fp8_is_what_transformers_unpacks(tmp_path):
    packed, _ = written(tmp_path, "fp8")
    unpacking = FineGrainedFP8Config(dequantize=True)
    theirs = qk.from_pretrained(packed, quantization_config=unpacking)
    assert theirs.model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
    assert_same_logits(qk.from_pretrained(packed), theirs)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2", "llama"])
def test_any_mix_of_packed_and_plain_projections(device, tmp_path, model_type):
    model = small_qwen3("cpu", torch.bfloat16, model_type, **SIZES)
    chosen = "0.self_attn.k_proj", "1.self_attn.q_proj", "o_proj", "gate_proj", "lm_head"
    packed, plain = write_checkpoints(
        model, tmp_path, checkpoints.awq(), lambda name: name.endswith(chosen)
    )
    model = qk.from_pretrained(packed, fp32_logits=True, dtype=torch.float32).to(device)
    inputs = prompts([9], device)
    theirs = qk.unpatch(copy.deepcopy(model))(**inputs).logits
    assert_near(model(**inputs).logits, theirs)
    expected = AutoModelForCausalLM.from_pretrained(plain).to(device).float()(**inputs).logits
    torch.testing.assert_close(theirs, expected, rtol=0, atol=0.1)  # its values are in bf16
    model = qk.from_pretrained(packed, fp32_logits=True).to(device)
    assert assert_forward_has_the_rollouts_bits(model, inputs).dtype == torch.float32


@pytest.mark.parametrize(
    ("format", "code", "zero", "scales", "expected"),
    [
        (checkpoints.gptq(), 9, 7, [0.5], 0.5 * 128),
        (checkpoints.gptq(layout="gptq_v2"), 9, 7, [0.5], 1.0 * 128),
        (checkpoints.awq(), 3, 0, [1], 3 * 128),
        (checkpoints.awq(64), 1, 0, [1, 3], 256),
    ],
)
def test_worked_examples(device, tmp_path, format, code, zero, scales, expected):
    packed, _ = write_checkpoints(small_qwen3("cpu", torch.float16), tmp_path, format)

    def fill(tensors):
        for name, value in [(f"{Q_PROJ}.qweight", code), (f"{Q_PROJ}.qzeros", zero)]:
            tensors[name] = words(torch.full((8,), value)).expand_as(tensors[name])
        tensors[f"{Q_PROJ}.scales"] = torch.tensor(scales).half()[:, None].expand(-1, 128)

    edit_tensors(packed, fill)
    linear = qk.from_pretrained(packed).to(device).get_submodule(Q_PROJ)
    assert linear(torch.ones(128, dtype=torch.float16, device=device)).tolist() == [expected] * 128


@pytest.mark.parametrize("format", ["fp8", "gptq"])
def test_lora_trains_over_packed_weights(device, tmp_path, format):
    packed, plain = written(tmp_path, format, torch.float32)
    targets = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    models = []
    for load, folder in [
        (qk.from_pretrained, packed),
        (AutoModelForCausalLM.from_pretrained, plain),
    ]:
        model = load(folder)
        torch.manual_seed(0)
        models.append(with_lora(model, **targets).to(device).train())
    inputs = labelled([20, 7], device)
    assert_near(*(gradients(model, **inputs) for model in models))
    model = with_lora(qk.from_pretrained(packed, dtype=torch.bfloat16), **targets).to(device)
    assert_forward_has_the_rollouts_bits(model, prompts([20, 7], device))
    models[0].save_pretrained(tmp_path / "adapter")
    assert_same_logits(qk.from_pretrained(tmp_path / "adapter").to(device), models[0])
    with pytest.raises(RuntimeError, match="size"):
        model.merge_and_unload(safe_merge=True)


def test_a_change_of_dtype_leaves_the_packed_weights_whole(tmp_path):
    packed, _ = written(tmp_path, "fp8")
    model = qk.from_pretrained(packed, dtype=torch.float32)
    expected = qk.from_pretrained(packed)
    frequencies = model.model.rotary_emb.inv_freq
    model.to(torch.bfloat16).model.rotary_emb.inv_freq = frequencies
    assert_same_logits(model, expected)


def as_transformers_loads_fp8(packed, **settings):
    """Its own modules, which it makes only where there is a recent GPU."""
    ours = qk.from_pretrained(packed)
    model = AutoModelForCausalLM.from_config(ours.config)
    model.config.quantization_config = config = FineGrainedFP8Config(**settings)
    replace_with_fp8_linear(model, ["lm_head"], config, pre_quantized=True)
    state = {}
    for name, tensor in ours.state_dict().items():
        stem = name.removesuffix("_scales")
        stem += "_proj" * stem.endswith(("gate_up", "down"))
        if name.endswith("_scales"):
            state[f"{stem}_scale_inv"] = tensor.view(torch.float32)
        elif tensor.dtype == torch.uint8:
            state[stem] = tensor.view(torch.float8_e4m3fn).view(model.get_parameter(stem).shape)
        else:
            state[stem] = tensor
    model.load_state_dict(state, assign=True, strict=not settings)
    return model.eval()


def test_an_fp8_model_that_transformers_holds(device, tmp_path):
    packed, plain = written(tmp_path, "fp8")
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        model = AutoModelForCausalLM.from_pretrained(packed, device_map=device)
    else:
        model = as_transformers_loads_fp8(packed).to(device)
    assert type(model.get_submodule(Q_PROJ)).__name__ == "FP8Linear"
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(plain).to(device))
    assert_forward_has_the_rollouts_bits(qk.patch(model), prompts([9, 2], device)).sum().backward()
    static = as_transformers_loads_fp8(packed, activation_scheme="static")
    with pytest.raises(NotImplementedError, match="static activation scales"):
        qk.generate(static, **prompts([3], "cpu"))


def in_group(**changes):
    return lambda settings: settings["config_groups"]["all"]["weights"].update(changes)


REFUSED = [
    ("fp8", {"activation_scheme": "static"}, "static activation scales"),
    ("fp8", {"weight_block_size": None}, "other blocks"),
    ("fp8", {"fmt": "e5m2"}, "fmt='e5m2'"),
    ("awq", {"bits": 8}, "bits=8"),
    ("awq", {"version": "GEMV"}, "version='gemv'"),
    ("awq", {"group_size": 16}, "group_size=16"),
    ("gptq", {"bits": 3}, "bits=3"),
    ("gptq", {"dynamic": {".*down_proj": {"bits": 8}}}, "bits=8"),
    ("gptq", {"desc_act": True}, "activation reordering"),
    ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
    ("channels", in_group(num_bits=8), "num_bits=8"),
    ("channels", in_group(type="float"), "type='float'"),
    ("channels", in_group(actorder="group"), "activation reordering"),
    ("channels", {"kv_cache_scheme": {"num_bits": 8}}, "KV cache"),
    ("channels", {"transform_config": {"config_groups": {"u": {}}}}, "rotated"),
    (
        "channels",
        lambda s: s["config_groups"]["all"].update(input_activations={"dynamic": False}),
        "static activation scales",
    ),
]


@pytest.mark.parametrize(("format", "change", "message"), REFUSED)
def test_what_cannot_run_exactly_is_refused_by_name(tmp_path, format, change, message):
    packed, _ = written(tmp_path, format, make=small_qwen3)
    apply = change if callable(change) else lambda settings: settings.update(change)
    edit_config(packed, lambda config: apply(config["quantization_config"]))
    with pytest.raises(NotImplementedError, match=message):
        qk.from_pretrained(packed)


def test_reordering_is_refused_whatever_the_config_says(tmp_path):
    packed, _ = written(tmp_path, "gptq_v2 in groups of 64")
    name = f"{EXPERT}.g_idx"
    edit_tensors(packed, lambda tensors: tensors.update({name: tensors[name].flip(0)}))
    with pytest.raises(NotImplementedError, match=f"reordering.*{name}"):
        qk.from_pretrained(packed)


@pytest.mark.parametrize("fault", ["missing", "misshapen"])
@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("fp8", f"{Q_PROJ}.weight_scale_inv"),
        ("fp8", f"{EXPERT}.weight"),
        ("awq", f"{Q_PROJ}.qweight"),
        ("awq", "model.norm.weight"),
        ("gptq", f"{EXPERT}.qzeros"),
        ("gptq", "model.layers.0.mlp.gate.weight"),
        ("asymmetric", f"{Q_PROJ}.weight_zero_point"),
        ("plain", f"{Q_PROJ}.weight"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, format, name, fault):
    folder = written(tmp_path, format.replace("plain", "awq"))[format == "plain"]

    def spoil(tensors):
        tensor = tensors.pop(name)
        if fault == "misshapen":
            tensors[name] = torch.cat([tensor, tensor])

    edit_tensors(folder, spoil)
    with pytest.raises(ValueError, match=name):
        qk.from_pretrained(folder)


def test_a_cut_off_file_is_named(tmp_path):
    file = written(tmp_path, "awq")[0] / "model-1.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=file.name):
        qk.from_pretrained(file.parent)


def test_a_packed_model_is_pickled_whole(tmp_path):
    model = qk.from_pretrained(written(tmp_path, "gptq")[0])
    assert_same_logits(pickle.loads(pickle.dumps(model)), model)


def test_saving_is_refused_before_anything_is_written(tmp_path):
    model = qk.from_pretrained(written(tmp_path, "awq")[0])
    for part in (model, model.model):
        with pytest.raises(ValueError, match="not serializable"):
            part.save_pretrained(tmp_path / "saved")
        assert not (tmp_path / "saved").exists()


def test_other_checkpoints_load_as_usual(tmp_path):
    original = small_moe("cpu", torch.bfloat16)
    original.save_pretrained(tmp_path / "first")
    model, report = qk.from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not report["missing_keys"]
    assert model.generate(**prompts([3], "cpu"), max_new_tokens=1, seeds=[1]).shape == (1, 4)
    model.save_pretrained(tmp_path / "second")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "second"), original)
    small_qwen3("cpu", model_type="gemma").save_pretrained(tmp_path / "gemma")
    with pytest.warns(match="Gemma.*runs in transformers"):
        assert type(qk.from_pretrained(tmp_path / "gemma")).__name__ == "GemmaForCausalLM"


def test_other_loads_are_left_to_transformers(tmp_path, monkeypatch):
    packed, _ = written(tmp_path, "fp8", make=small_qwen3)
    found = []

    def read_config():
        auto = transformers.quantizers.AutoQuantizationConfig
        found.append(type(auto.from_dict({"quant_method": "fp8"})))

    def interrupted(*args, **kwargs):
        (thread := threading.Thread(target=read_config)).start()
        thread.join()
        raise KeyboardInterrupt

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", interrupted)
    with pytest.raises(KeyboardInterrupt):
        qk.from_pretrained(packed)
    read_config()
    assert found == [FineGrainedFP8Config] * 2
