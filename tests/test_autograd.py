"""In every mode of autograd, a derivative is right or raises. Needs no transformers."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from . import reference
from .helpers import randn
from .package import qk

WIDTH = 16

# Ours and the definition, as functions of rows x, a vector w and a square matrix b.
DIFFERENTIABLE = {
    "rmsnorm": (
        lambda x, w, b: qk.rmsnorm(x, w),
        lambda x, w, b: reference.rmsnorm(x, w)[0],
    ),
    "add_rmsnorm": (
        lambda x, w, b: torch.mul(*qk.add_rmsnorm(x, b[:3], w)),
        lambda x, w, b: reference.rmsnorm(x + b[:3], w)[0] * (x + b[:3]),
    ),
    "gemm": (lambda x, w, b: qk.gemm(x, b, w), lambda x, w, b: x @ b.T + w),
    "gemm_add": (lambda x, w, b: qk.gemm_add(x, b, x, w), lambda x, w, b: x + x @ b.T + w),
    "gemm_qkv": (
        lambda x, w, b: torch.cat(qk.gemm_qkv(x, *b.split([8, 4, 4]), w), -1),
        lambda x, w, b: x @ b.T + w,
    ),
    "gemm_swiglu": (
        lambda x, w, b: qk.gemm_swiglu(x, b, b.T),
        lambda x, w, b: F.silu(x @ b.T) * (x @ b),
    ),
}


def arguments(device):
    shapes = (3, WIDTH), (WIDTH,), (WIDTH, WIDTH)
    return tuple(randn(*shape, dtype=torch.float32, device=device) / 2 for shape in shapes)


def leaves(tensors):
    return tuple(t.detach().requires_grad_() for t in tensors)


def gradients(value, tensors, **options):
    return torch.autograd.grad(value.sin().sum(), tensors, materialize_grads=True, **options)


def backward(f, args):
    return gradients(f(*(args := leaves(args))), args)


def backward_to_each_alone(f, args):
    def to(i):
        (leaf,) = leaves([args[i]])
        return gradients(f(*args[:i], leaf, *args[i + 1 :]) + 0 * leaf.sum(), [leaf])

    return [to(i) for i in range(len(args))]


def backward_twice(f, args):
    first = gradients(f(*(args := leaves(args))), args, create_graph=True)
    return gradients(torch.cat([grad.flatten() for grad in first]) / 16, args)


def checkpointed(f, args):
    def nested(*args):
        return checkpoint(f, *args, use_reentrant=False)

    checkpoint(nested, *(args := leaves(args)), use_reentrant=True).sin().sum().backward()
    return [torch.zeros_like(arg) if arg.grad is None else arg.grad for arg in args]


def batched_backward(f, args):
    return torch.autograd.functional.jacobian(f, args, vectorize=True)


def dual_tensors(f, args):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*(forward_ad.make_dual(a, a.cos()) for a in args))).tangent


def jvp(f, args):
    return func.jvp(f, args, tuple(arg.cos() for arg in args))[1]


def mapped(f):
    return lambda x, w, b: func.vmap(f, (0, None, None))(torch.stack([x, x.cos()]), w, b)


def grad_of(f):
    return func.grad(lambda *args: f(*args).sin().sum(), (0, 1, 2))


def exported(f, args):
    class Module(torch.nn.Module):
        def forward(self, x, w, b):
            return f(x, w, b)

    return torch.export.export(Module(), args).module()


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager")


SUPPORTED = [backward, backward_to_each_alone, backward_twice, checkpointed, batched_backward]
OTHER_MODES = {
    "dual tensors": dual_tensors,
    "dual tensors under no_grad": torch.no_grad()(dual_tensors),
    "dual leaves": lambda f, args: dual_tensors(f, leaves(args)),
    "jvp": jvp,
    "jvp of vmap": lambda f, args: jvp(mapped(f), args),
    "jacfwd": lambda f, args: func.jacfwd(f)(*args),
    "grad": lambda f, args: grad_of(f)(*args),
    "grad of vmap": lambda f, args: grad_of(mapped(f))(*args),
    "vmap of grad": lambda f, args: mapped(grad_of(f))(*args),
    "backward through vmap": lambda f, args: backward(mapped(f), args),
    "backward through functionalize": lambda f, args: backward(func.functionalize(f), args),
}
TRACED_MODES = {
    "backward through an export": lambda f, args: backward(exported(f, args), args),
    "jvp of an export": lambda f, args: jvp(exported(f, args), args),
    "compiled jvp": lambda f, args: compiled(jvp)(f, args),
    "compiled grad": lambda f, args: compiled(grad_of(f))(*args),
    "compiled vmap": lambda f, args: backward(compiled(mapped(f)), args),
}
# Our own words, and torch's for an autograd.Function or an operation that a transform cannot take.
NO_DERIVATIVE = (
    "has no gradient",
    "no forward-mode derivative",
    "out must be None",
    "jvp",
    "setup_context",
    "Batching rule",
    "vmap support",
    "unctionaliz",
)


def assert_right(mode, name, device):
    (ours, definition), args = DIFFERENTIABLE[name], arguments(device)
    actual, exact = mode(ours, args), mode(definition, tuple(arg.double() for arg in args))
    torch.testing.assert_close(actual, exact, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("mode", SUPPORTED)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_reverse_mode_is_right(device, name, mode):
    assert_right(mode, name, device)


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, mode) for name in DIFFERENTIABLE for mode in OTHER_MODES]
    + [(name, mode) for name in ("rmsnorm", "gemm") for mode in TRACED_MODES],
)
def test_every_other_mode_is_right_or_raises(device, name, mode):
    try:
        assert_right((OTHER_MODES | TRACED_MODES)[mode], name, device)
    except RuntimeError as error:
        assert any(words in str(error) for words in NO_DERIVATIVE), error


def indices(x, *values):
    return torch.tensor(values, device=x.device)


def append(x, w, caches):
    q, pages, slots = x[:, None], indices(x, 1, 0, 1), indices(x, 0, 1, 2)
    return qk.qk_norm_rope(q, q, q, w, w, x, x, *caches, slots, pages=pages)


def raw_rmsnorm(x, w, b):
    qk.ops.rmsnorm(out := torch.empty_like(x), x, w, 1e-6)
    return out


WITHOUT_DERIVATIVE = {
    "ops.rmsnorm": raw_rmsnorm,
    "rmsnorm into out": lambda x, w, b: qk.rmsnorm(x, w, out=torch.empty_like(x)),
    "gemm into out": lambda x, w, b: qk.gemm(x, b, out=torch.empty_like(x)),
    "qk_norm_rope": lambda x, w, b: append(x, w, x.new_zeros(2, 2, 1, 16, WIDTH)),
    "attention": lambda x, w, b: qk.attention(
        x[:, None], *b.expand(2, 1, 1, -1, -1), indices(x, 9), query_starts=indices(x, 0, 3)
    ),
    "decode_attention": lambda x, w, b: qk.decode_attention(
        x[:, None], *b.expand(2, 3, 1, -1, -1), indices(x, 4, 5, 6)
    ),
    "sample": lambda x, w, b: qk.sample(x, seeds=indices(x, 1, 2, 3), return_logprob=True)[1],
}


@pytest.mark.parametrize("mode", ["backward", *OTHER_MODES])
@pytest.mark.parametrize("name", WITHOUT_DERIVATIVE)
def test_what_has_no_derivative_raises(device, name, mode):
    f, args = WITHOUT_DERIVATIVE[name], arguments(device)
    assert f(*args).isfinite().all()
    with pytest.raises(RuntimeError, match="|".join(NO_DERIVATIVE)):
        OTHER_MODES.get(mode, backward)(f, args)


WRITES = {
    "ops.rmsnorm": lambda x, w, b, kv: qk.ops.rmsnorm(kv[0, 0, 0, :3], x, w, 1e-6),
    "rmsnorm": lambda x, w, b, kv: qk.rmsnorm(x, w, out=kv[0, 0, 0, :3]),
    "gemm": lambda x, w, b, kv: qk.gemm(x, b, out=kv[0, 0, 0, :3]),
    "keys": lambda x, w, b, kv: append(x, w, (kv[0], kv[1].clone())),
    "values": lambda x, w, b, kv: append(x, w, (kv[0].clone(), kv[1])),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_into_a_tensor_that_a_backward_needs_is_noticed(device, name):
    x, w, b = arguments(device)
    kv = x.new_ones(2, 2, 1, 16, WIDTH)
    loss = (kv * leaves([w])[0]).sum()
    WRITES[name](x, w, b, kv)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *WITHOUT_DERIVATIVE])
def test_the_meta_device_holds_all_arguments_or_none(device, name):
    f, args = WITHOUT_DERIVATIVE.get(name) or DIFFERENTIABLE[name][0], arguments(device)
    metas = [arg.to("meta") for arg in args]
    assert f(*metas).is_meta and f(*metas).shape == f(*args).shape
    if name != "sample":
        with pytest.raises(RuntimeError, match=r"must hold data|not on the expected device"):
            f(args[0], *metas[1:])
    else:
        with pytest.raises(RuntimeError, match="seeds must hold data"):
            qk.sample(args[0], seeds=indices(metas[0], 1, 2, 3))
