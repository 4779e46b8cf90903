//! The CUDA driver calls that vmpool uses, loaded at run time.
