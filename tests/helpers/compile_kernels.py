"""Compile each Triton kernel at bert-base's size, which needs no GPU, and print its shared memory in bytes."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from simcse_st.kernels import triton_adamw, triton_attention, triton_layer_norm

# Every other argument is a compile-time constant or a pointer to half-precision values.
ARGUMENT_TYPES = {
    **dict.fromkeys(("seed_ptr", "table_ptr"), "*i64"),
    **dict.fromkeys(("dropout_threshold", "token_count"), "i32"),
    **dict.fromkeys(("scale", "keep_scale", "eps"), "fp32"),
    **dict.fromkeys(("rstd_ptr", "learning_rate_ptr", "grad_scale_ptr", "skip_update_ptr"), "*fp32"),
}
ATTENTION_CONSTANTS = {"HEAD_COUNT": 12, "WIDTH": 64, "HEAD_DIM": 64}
LAYER_NORM_CONSTANTS = {"HIDDEN_SIZE": 768, "BLOCK_ROWS": triton_layer_norm.BLOCK_ROWS, "BLOCK_COLUMNS": 1024}
ADAMW_CONSTANTS = {
    "BETA1": 0.9,
    "BETA2": 0.999,
    "EPS": 1e-8,
    "WEIGHT_DECAY": 0.0,
    "ALIGNMENT": 16,
    "BLOCK_SIZE": triton_adamw.BLOCK_SIZE,
}


def compile_kernel(kernel, constants, compute_capability, half_dtype):
    argument_types = ARGUMENT_TYPES | dict.fromkeys(constants, "constexpr")
    signature = {name: argument_types.get(name, f"*{half_dtype}") for name in kernel.arg_names}
    target = GPUTarget("cuda", compute_capability, 32)
    return triton.compile(ASTSource(kernel, signature, constants), target, {"enable_fp_fusion": True})


def main():
    for compute_capability, half_dtype in ((86, tl.bfloat16), (90, tl.float16)):
        for kernel, constants in (
            (triton_attention._attention_forward_kernel, ATTENTION_CONSTANTS),
            (triton_attention._attention_backward_kernel, ATTENTION_CONSTANTS),
            (triton_layer_norm._layer_norm_forward_kernel, LAYER_NORM_CONSTANTS),
            (triton_layer_norm._layer_norm_backward_kernel, LAYER_NORM_CONSTANTS),
            (triton_adamw._adamw_kernel, ADAMW_CONSTANTS | {"GRADIENT_DTYPE": half_dtype, "HALF_DTYPE": half_dtype}),
        ):
            print(compile_kernel(kernel, constants, compute_capability, half_dtype).metadata.shared)


if __name__ == "__main__":
    main()
