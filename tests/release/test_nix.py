"""What can be checked of the flake and its workflow without the internet."""

import re

from .tools import ROOT, copy_checkout, run

STAND_IN = """{
  outputs = _: {
    lib.genKernelFlakeOutputs = { self, path }: {
      name = (builtins.fromTOML (builtins.readFile (path + "/build.toml"))).general.name;
    };
  };
}"""


def test_the_flake_hands_this_project_to_kernel_builder(tmp_path):
    project, builder = copy_checkout(tmp_path / "project"), tmp_path / "builder"
    builder.mkdir()
    (builder / "flake.nix").write_text(STAND_IN)
    nix = (
        "nix",
        "--extra-experimental-features",
        "nix-command flakes",
        "--store",
        tmp_path / "store",
        "--offline",
    )
    stand_in = "--no-write-lock-file", "--override-input", "kernel-builder", f"path:{builder}"
    assert '"qwen3-kernels"' in run(*nix, "eval", *stand_in, f"path:{project}#name")


def test_the_workflow():
    workflow = ROOT / ".github" / "workflows" / "release.yml"
    run("actionlint", workflow, cwd=ROOT)
    assert (
        re.search(r"github:huggingface/kernels/\w{40}", (ROOT / "flake.nix").read_text())[0]
        in workflow.read_text()
    )
