//! Makes the module call its own copy of the C interface, even in a process that has another.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
