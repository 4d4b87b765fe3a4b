import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# It compiles for each new length, which would take most of the time of transformers' generate.
torch.backends.cuda.enable_cudnn_sdp(False)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield "cuda"
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
