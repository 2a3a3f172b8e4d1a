"""JIT compilation with numba, and SIMD intrinsics. Nothing here is specific to SVMs."""
