//! How memory comes back: to its stream's free list, to other streams, and to the driver.

mod frees;
mod share;
mod trim;
