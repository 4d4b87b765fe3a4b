import os
import subprocess
import sys
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from .models import small_qwen3
from .package import ROOT, qk


def test_two_turns_with_a_local_model(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} w2 {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        tmp_path
    )
    small_qwen3("cpu").save_pretrained(tmp_path)
    (tmp_path / "qwen3_kernels").symlink_to(Path(qk.__file__).parent)

    result = subprocess.run(
        [sys.executable, ROOT / "chat.py", tmp_path, "--max-new-tokens", "5"],
        input="w7 w8\nw9\n",
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert [len(reply.split()) for reply in result.stdout.split("> ")[1:3]] == [5, 5]
