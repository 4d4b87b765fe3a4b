"""Run by CMake: lays a built library out as the variant folder that get_kernel loads."""

import base64
import hashlib
import json
import shutil
import sys
from pathlib import Path

from . import manifest

# The Hub requires a folder with the package's name that exports what the variant does.
_ALIAS = """from pathlib import Path

__path__ = [str(Path(__file__).parent.parent)]

from .__init__ import *
from .__init__ import __all__, __doc__
"""


def _sha256(path: Path) -> str:
    return base64.b64encode(hashlib.sha256(path.read_bytes()).digest()).decode()


def lay_out(library: Path, metadata_file: Path, variant: Path) -> None:
    metadata = json.loads(metadata_file.read_text())
    shutil.rmtree(variant, ignore_errors=True)
    variant.mkdir(parents=True)
    shutil.copyfile(library, variant / library.name)
    for path in manifest.package_files():
        target = variant / path.relative_to(manifest.PACKAGE_FOLDER)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    # kernel-builder generates a module of this name, which loads the library.
    (variant / "_ops.py").write_text(f"from . import {metadata['id']}  # noqa: F401\n")
    (variant / manifest.PACKAGE).mkdir()
    (variant / manifest.PACKAGE / "__init__.py").write_text(_ALIAS)
    paths = sorted(filter(Path.is_file, variant.rglob("*")))
    files = {str(path.relative_to(variant)): _sha256(path) for path in paths}
    metadata["digest"] = {"algorithm": "sha256", "files": files}
    (variant / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")
    print(f"Laid out {variant} for get_kernel")


if __name__ == "__main__":
    lay_out(*map(Path, sys.argv[1:]))
