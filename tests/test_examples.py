import os
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

from .models import small_qwen3, word_tokenizer
from .package import ROOT, qk


def run_on_a_local_model(program, folder, *arguments, text=""):
    word_tokenizer(pad_token="w0", eos_token="w3").save_pretrained(folder)
    small_qwen3("cpu").save_pretrained(folder)
    (folder / "qwen3_kernels").symlink_to(Path(qk.__file__).parent)
    result = subprocess.run(
        [sys.executable, "-W", "error:qwen3-kernels", ROOT / program, folder, *arguments],
        input=text,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_chat_of_two_turns(tmp_path):
    printed = run_on_a_local_model("chat.py", tmp_path, "--max-new-tokens", "5", text="w7 w8\nw9\n")
    assert [len(reply.split()) for reply in printed.split("> ")[1:3]] == [5, 5]


def test_rl(tmp_path):
    run_on_a_local_model("rl.py", tmp_path, "--steps", "1", "--save", tmp_path / "trained")
    before, after = (load_file(f / "model.safetensors") for f in (tmp_path, tmp_path / "trained"))
    assert before.keys() == after.keys() and not before["lm_head.weight"].equal(
        after["lm_head.weight"]
    )
