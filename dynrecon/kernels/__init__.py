"""numba and Triton kernels. Each is tested against its torch definition in a higher layer."""
