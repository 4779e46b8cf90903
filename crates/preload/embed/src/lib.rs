//! Puts the preloaded library inside the command, since `cargo install` installs only programs.
//!
//! Stable cargo builds a dependency's shared library, but has no way to say where it is. It does
//! tell the compiler where the rlib is, and the compiler writes the two side by side. So this reads
//! the compiler's arguments. It takes no second build, and assumes no layout of cargo's folders.

use std::{env, fs, path};

use proc_macro::TokenStream;

/// The bytes of `libvmpool_preload.so`, in a program that depends on that crate. There are none
/// where the library is not built: in `cargo check`, and on a target that it does not support.
#[proc_macro]
pub fn preload_library(_: TokenStream) -> TokenStream {
    let library = compiler_arguments().find_map(|argument| {
        let stem = argument.strip_prefix("vmpool_preload=")?.strip_suffix(".rlib")?;
        path::absolute(format!("{stem}.so")).ok()
    });
    let code = library.map_or("b\"\"".to_owned(), |path| format!("include_bytes!({path:?})"));
    code.parse().expect("both are expressions")
}

/// Cargo moves a very long list to a file, and passes `@FILE`.
fn compiler_arguments() -> impl Iterator<Item = String> {
    env::args().flat_map(|argument| match argument.strip_prefix('@').map(fs::read_to_string) {
        Some(Ok(list)) => list.lines().map(String::from).collect(),
        _ => vec![argument],
    })
}
