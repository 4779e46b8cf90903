//! Keeps the library's symbols and the program's apart.

fn main() {
    // The C interface inside must not replace a `libvmpool_c.so` that the program has.
    println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
    // A hook's address must be this library's function, whoever else has one of that name.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
