//! Copies the manual's Rust examples into one file, for `manual.rs` to include.

use std::path::{Path, PathBuf};
use std::{env, fs};

const README: &str = "../../README.md";
const DOCS: &str = "../../docs";

const TEST: &str = r#"#[test] #[ignore = "needs a CUDA driver"] fn runs() { main().unwrap() }"#;

fn main() {
    println!("cargo::rerun-if-changed={README}\ncargo::rerun-if-changed={DOCS}");
    let docs = fs::read_dir(DOCS).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension() == Some("md".as_ref())).chain([README.into()]);
    let modules: String = pages.flat_map(|page| examples_of(&page)).collect();
    assert!(modules.contains(TEST), "the manual has no example that runs");
    fs::write(PathBuf::from(env::var("OUT_DIR").unwrap()).join("examples.rs"), modules).unwrap();
}

/// A module for each example on the page.
fn examples_of(page: &Path) -> Vec<String> {
    let name = page.file_stem().unwrap().to_str().unwrap().to_lowercase().replace('-', "_");
    let text = fs::read_to_string(page).unwrap();
    let (mut lines, mut modules) = (text.lines().zip(1..), Vec::new());
    while let Some((_, number)) = lines.find(|(line, _)| line.trim().starts_with("```rust")) {
        let code = lines.by_ref().map(|(line, _)| line).take_while(|line| line.trim() != "```");
        let code = Vec::from_iter(code).join("\n");
        let test = if code.contains("fn main()") { TEST } else { "" };
        modules.push(format!("mod {name}_line_{number} {{\n{code}\n{test}\n}}\n"));
    }
    modules
}
