//! A GPU memory pool on CUDA's virtual memory calls.

pub mod plan;
