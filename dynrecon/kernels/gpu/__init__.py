"""Triton kernels. They are imported on first use, since only the CUDA builds of torch install Triton."""
