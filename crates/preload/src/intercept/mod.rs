//! Gets between the program and the driver. `exports` lists every function that is replaced.

mod dlsym;
mod exports;
mod hook;
