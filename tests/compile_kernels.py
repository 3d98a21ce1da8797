"""Compile the decoding kernels for GPUs, which needs none. Run apart, since the tests switch on the interpreter."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rewardline.sampling import kernels

TYPES = {"READERS": "*i64", "TABLE": "*i64", "LENGTHS": "*i64", "PARTIAL": "*fp32", "LOG_TOTAL": "*fp32"}
TYPES |= {"scale": "fp32", "table_width": "i32"}
QWEN3 = {"GROUP": 8, "HEADS": 8, "REPEAT": 2, "DIM": 128, "WIDE": 128, "QUERIES": 16, "PAGE": kernels.PAGE}

for capability, dtype in (90, "bf16"), (80, "bf16"), (75, "fp32"):
    for kernel, options in (kernels._prompt_kernel, {}), (kernels._row_kernel, {"num_warps": 2, "num_stages": 3}):
        sizes = {name: size for name, size in QWEN3.items() if name in kernel.arg_names}
        signature = {name: "constexpr" if name in sizes else TYPES.get(name, f"*{dtype}") for name in kernel.arg_names}
        # Torch's tensors are aligned. Triton then loads pages ahead, which is what takes shared memory.
        aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"}
        built = triton.compile(ASTSource(kernel, signature, sizes, aligned), GPUTarget("cuda", capability, 32), options)
        print(len(built.asm["cubin"]), built.metadata.shared)
