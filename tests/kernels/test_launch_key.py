"""Two launches share a compiled kernel only if Triton's own binder would let them."""

import itertools
from collections import defaultdict

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from megatron_xent.kernels.gpu.launch_key import Role, reader_for

HALVES, FLOATS = torch.zeros(64, 64, dtype=torch.bfloat16), torch.zeros(64, 64)
TENSORS = [HALVES, HALVES[1], HALVES[0, 1:], HALVES[0, 8:], FLOATS, FLOATS[0, 2:], FLOATS.long()]
NUMBERS = [0, 1, 2, 16, 17, 48, -1, -16, 2**31 - 1, 2**31, 2**31 + 1, -(2**31), -(2**31) - 1]
SCALARS = [*NUMBERS, True, False, None, 1.0, 2.5]
TUPLES = [*itertools.product([*TENSORS[:3], FLOATS, None], [1, 16, 17, 2**31, None, 0.5])]
SIZES = [*itertools.product([1, 16, 17, 2**31], repeat=2)]
DESCRIPTORS = [
    TensorDescriptor.from_tensor(matrix, block)
    for matrix in (HALVES, HALVES[:32], FLOATS)
    for block in ([16, 16], [32, 16])
]


def anything(argument):
    pass


def constant(argument: tl.constexpr):
    pass


def triton_key(role, value):
    loose = ["argument"] if role is Role.LOOSE else []
    function = triton.JITFunction(constant if role is Role.CONSTANT else anything, None, loose)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    binder = create_function_from_signature(function.signature, function.params, backend)
    return repr(binder(value)[1])


@pytest.mark.parametrize(
    ("role", "values"),
    [
        (Role.LOOSE, [*TENSORS, *SCALARS]),
        (Role.SPECIALIZED, [*TENSORS, *SCALARS, *DESCRIPTORS]),
        (Role.SPECIALIZED, TUPLES),
        (Role.SPECIALIZED, SIZES),
        (Role.CONSTANT, [*SCALARS, "ieee", "tf32", tl.bfloat16, tl.float16]),
    ],
)
def test_a_key_stands_for_one_variant(role, values):
    readers, variants = {}, defaultdict(set)
    for value in values:
        read = readers.setdefault(type(value), reader_for([role], [value]))
        variants[read, read(value)[0]].add(triton_key(role, value))
    assert len(set.union(*variants.values())) > 3
    assert [found for found in variants.values() if len(found) > 1] == []


def test_the_number_of_tokens_and_an_address_make_no_new_key():
    read = reader_for([Role.LOOSE, Role.LOOSE], [HALVES, 1])
    launches = [(HALVES[0, tokens:], tokens) for tokens in (1, 2, 16, 17)]
    keys, passed = zip(*[read(*arguments) for arguments in launches], strict=True)
    assert len(set(keys)) == 1
    assert list(passed) == [(tensor.data_ptr(), tokens) for tensor, tokens in launches]
