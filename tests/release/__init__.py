from pathlib import Path

import pytest

if not (Path(__file__).parents[2] / "builder").is_dir():
    pytest.skip("Nix copies these without the checkout that they test", allow_module_level=True)
