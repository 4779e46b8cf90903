//! Gets between the program and the driver. `exports` and `stream_exports` list every function of
//! the driver that is replaced.

mod children;
mod dlsym;
mod exports;
mod hook;
mod jump;
mod stream_exports;
