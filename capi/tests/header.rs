//! The header matches the code, and keeps all that programs may have been compiled against.
//!
//! `UPDATE_HEADER=1` writes the header again, and adds its new items to `abi.txt`. It takes no line
//! out of that file: only a deliberate break does, by hand.

use std::collections::BTreeSet;
use std::{env, fs};

const UPDATE: &str = "run `UPDATE_HEADER=1 cargo test -p vmpool-capi`";

#[rustfmt::skip]
const VERSION_MACROS: &str = concat!(
    "\n// The release that this header is from.",
    "\n#define VMPOOL_VERSION_MAJOR ", env!("CARGO_PKG_VERSION_MAJOR"),
    "\n#define VMPOOL_VERSION_MINOR ", env!("CARGO_PKG_VERSION_MINOR"),
    "\n#define VMPOOL_VERSION_PATCH ", env!("CARGO_PKG_VERSION_PATCH"),
    "\n#define VMPOOL_VERSION_STRING \"", env!("CARGO_PKG_VERSION"), "\"",
);

fn generate() -> String {
    let mut config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    config.after_includes = Some(VERSION_MACROS.to_owned());
    let bindings = cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate();
    let mut header = Vec::new();
    bindings.unwrap().write(&mut header);
    String::from_utf8(header).unwrap()
}

fn assert_is_current(path: &str, text: &str) {
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(path, text).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == text, "{path} is out of date: {UPDATE}");
}

/// A line for each status with its value, each field with its position, and each function with the
/// types of its parameters.
fn abi_of(header: &str) -> BTreeSet<String> {
    let (declarations, _macros) = header.split_once("/* VMPOOL_H */").unwrap();
    let lines = declarations.lines().map(str::trim);
    let code = lines.filter(|line| !line.starts_with(['/', '#']) && !line.starts_with("extern"));
    let code = code.collect::<Vec<_>>().join(" ");

    let mut items = BTreeSet::new();
    for statement in code.split([';', '{', '}']).map(str::trim) {
        if let Some((function, parameters)) = statement.split_once('(') {
            let types: Vec<_> = parameters.trim_end_matches(')').split(", ").map(type_of).collect();
            items.insert(format!("{function}({})", types.join(", ")));
        } else if statement.contains(" = ") {
            items.extend(statement.split_terminator(',').map(|status| status.trim().to_owned()));
        } else if statement.starts_with("typedef") && statement != "typedef struct" {
            items.insert(statement.to_owned());
        }
    }
    for definition in code.split("typedef struct {").skip(1) {
        let (fields, rest) = definition.split_once("} ").unwrap();
        let (name, _) = rest.split_once(';').unwrap();
        let fields = fields.trim().split_terminator(';').enumerate();
        items.extend(fields.map(|(index, field)| format!("{name} {index:02}: {}", field.trim())));
    }
    items
}

/// Leaves out the parameter's name, which may change.
fn type_of(parameter: &str) -> &str {
    parameter.rfind([' ', '*']).map_or(parameter, |end| parameter[..=end].trim())
}

#[test]
fn the_header_is_current() {
    assert_is_current("include/vmpool.h", &generate());
}

#[test]
fn the_abi_only_grows() {
    let (now, recorded) = (abi_of(&generate()), fs::read_to_string("tests/abi.txt").unwrap());
    let lost: Vec<_> = recorded.lines().filter(|&item| !now.contains(item)).collect();
    assert!(lost.is_empty(), "compiled programs rely on {lost:#?}");
    assert_is_current(
        "tests/abi.txt",
        &now.into_iter().map(|item| item + "\n").collect::<String>(),
    );
}
