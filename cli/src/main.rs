//! The `vmpool` command.

fn main() {}
