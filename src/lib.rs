//! A GPU memory pool on CUDA's virtual memory calls.
