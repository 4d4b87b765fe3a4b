"""What can be checked of the flake, Nix's rules and the workflow without the internet.

The rules are those of nix-builder/ in huggingface/kernels, at the revision that the flake pins.
"""

import ast
import json
import re
import sys
from pathlib import Path

from builder import manifest

from .tools import ROOT, copy_checkout, run

STAND_IN = """{
  outputs = _: {
    lib.genKernelFlakeOutputs = { self, path, pythonCheckInputs }: {
      seen.name = (builtins.fromTOML (builtins.readFile (path + "/build.toml"))).general.name;
      seen.packages = pythonCheckInputs { %s };
    };
  };
}"""
PACKAGE_SOURCES = sorted(manifest.PACKAGE_FOLDER.rglob("*.py"))
TEST_SOURCES = sorted(set(ROOT.glob("tests/**/*.py")) - set(ROOT.glob("tests/release/*.py")))


def parse(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def outside_imports(nodes):
    """The packages that these statements import, but for the standard library and their own."""
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_no_back_end_is_taken_for_python_only():
    """For a back end without a section, Nix runs a command that our generated project lacks."""
    with_a_section = {table["backend"] for table in manifest.KERNELS.values()}
    assert set(manifest.GENERAL["backends"]) == with_a_section


def test_cuda_builds_lose_no_cpu_code():
    """They leave out the CPU's sections."""
    sections = [table for table in manifest.KERNELS.values() if table["backend"] == "cpu"]
    assert {Path(name).suffix for table in sections for name in table["src"]} == {".h"}


def test_the_package_imports_only_torch():
    """But for the folder that serves transformers' models, whose callers have these loaded."""
    for path in PACKAGE_SOURCES:
        allowed = {"torch", *(("transformers", "safetensors") * ("_transformers" in path.parts))}
        assert outside_imports(ast.walk(parse(path))) <= allowed, path


def test_no_decorator_names_an_operation():
    """Nix refuses these anywhere in its source, tests included, unless the name comes from a
    function that only kernel-builder's own builds have. Call them without the @."""
    refused = r"\b(custom_op|triton_op|register_(kernel|fake|vmap|torch_dispatch))\("
    found = [
        f"{path}:{decorator.lineno}"
        for path in [*PACKAGE_SOURCES, *ROOT.glob("tests/**/*.py")]
        for node in parse(path).body
        for decorator in getattr(node, "decorator_list", [])
        if re.search(refused, ast.unparse(decorator))
    ]
    assert not found


def test_the_flake_hands_over_this_project_and_what_its_tests_import(tmp_path):
    """`nix run .#ci-test` runs few tests, but pytest imports every file to find them."""
    imported = outside_imports(node for path in TEST_SOURCES for node in parse(path).body)
    needed = imported - {"pytest", "torch"}
    project, builder = copy_checkout(tmp_path / "project"), tmp_path / "builder"
    builder.mkdir()
    names = re.findall(r"pkgs\.([\w-]+)", (ROOT / "flake.nix").read_text())
    packages = " ".join(f'{name} = "{name}";' for name in names)
    (builder / "flake.nix").write_text(STAND_IN % packages)
    features = "--extra-experimental-features", "nix-command flakes"
    nix = "nix", *features, "--store", tmp_path / "store", "--offline"
    stand_in = "--no-write-lock-file", "--override-input", "kernel-builder", f"path:{builder}"
    output = run(*nix, "eval", "--json", *stand_in, f"path:{project}#seen")
    seen = json.loads(output.splitlines()[-1])
    assert seen["name"] == "qwen3-kernels" and needed <= set(seen["packages"])


def test_the_workflow():
    workflow = ROOT / ".github" / "workflows" / "release.yml"
    run("actionlint", workflow, cwd=ROOT)
    assert (
        re.search(r"github:huggingface/kernels/\w{40}", (ROOT / "flake.nix").read_text())[0]
        in workflow.read_text()
    )
