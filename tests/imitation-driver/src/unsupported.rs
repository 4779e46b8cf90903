//! Functions that callers look up, and that no test on this driver needs to work.

use vmpool_sys::CUresult;

/// They name no parameters, since in C's calling convention a function may ignore its arguments.
macro_rules! unsupported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> CUresult {
            CUresult::NOT_SUPPORTED
        }
    )*};
}

unsupported! {
    cuGetErrorName cuGetErrorString cuFuncGetAttribute
    // The function from before CUDA 3.2, with 32-bit addresses.
    cuMemAlloc
}
