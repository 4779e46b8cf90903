//! `vmpool top`, `vmpool trim` and `vmpool limit`, which reach the pools of running processes.

pub mod orders;
mod survey;
pub mod top;
