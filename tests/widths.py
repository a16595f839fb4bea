"""Running compiled kernels at every width of vector."""

import platform
from functools import cache

import pytest
import torch

from ponder.models.compiled import library

HAS_PRODUCTS = torch.cpu._is_avx2_supported() and not torch.cpu._is_amx_tile_supported()
HAS_BFLOAT16 = HAS_PRODUCTS and torch.cpu._is_avx512_bf16_supported()
needs_products = pytest.mark.skipif(not HAS_PRODUCTS, reason="needs a CPU with AVX2 and no AMX")
needs_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="needs a CPU with AVX-512 bfloat16 and no AMX")
needs_avx2 = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs AVX2")
NARROWER = ["-march=x86-64", "-mavx2 -mfma"] if platform.machine() == "x86_64" else []
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "vocab_size": 320, "initializer_range": 0.1}
KINDS = [*((t, torch.float32) for t in ["", *NARROWER]), pytest.param(("", torch.bfloat16), marks=needs_bfloat16)]
LIBRARIES = {}


@pytest.fixture(
    name="dtype", params=[(t, d) for t in ["", *NARROWER] for d in library.DTYPES], ids=lambda p: f"{p[0]} {p[1]}"
)
def each_width(request, monkeypatch):
    target, dtype = request.param
    if "avx2" in target and not torch.cpu._is_avx2_supported():
        pytest.skip("needs AVX2")
    if target:
        monkeypatch.setattr(library, "TARGET", target.split())
        monkeypatch.setattr(library, "_library", LIBRARIES.setdefault(target, cache(library._library.__wrapped__)))
    assert library.suits(torch.empty(0, dtype=dtype))
    torch.manual_seed(0)
    return dtype


def assert_rounded(got, want, roundings=1):
    """bfloat16 allows its rounding of the result and no more."""
    assert (got - want).norm() <= (roundings * 2.2e-3 if got.dtype == torch.bfloat16 else 2e-6) * want.norm()
