//! The command accepts every `vmpool ...` line in the `sh` blocks of the README and of `docs/`.

mod common;

use std::fs;
use std::path::Path;

use common::{Desk, output};

/// The arguments of each `vmpool` line, up to a comment, a shell operator or `--`.
fn commands(page: &str) -> Vec<Vec<&str>> {
    let blocks = page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let lines = blocks.flat_map(str::lines).filter_map(|line| line.trim().strip_prefix("vmpool "));
    let is_own = |word: &&str| *word != "--" && !word.starts_with(['#', '&', '|', '>', '<']);
    lines.map(|line| line.split_whitespace().take_while(is_own).collect()).collect()
}

/// `--help` at the end makes the command read the arguments before it, and then run nothing.
fn check(arguments: &[&str]) -> Result<(), String> {
    let (code, _, message) = output(&mut Desk::new().command(&[arguments, &["--help"]].concat()));
    if code == Some(0) { Ok(()) } else { Err(message) }
}

#[test]
fn the_manual_s_commands_are_accepted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let docs = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension() == Some("md".as_ref()));
    let mut count = 0;
    for page in pages.chain([root.join("README.md")]) {
        let text = fs::read_to_string(&page).unwrap().replace("\\\n", " ");
        // Without `--`, `--help` would go to the program, which would start.
        let lacks_dashes = |line: &&str| line.starts_with("vmpool run ") && !line.contains(" -- ");
        assert_eq!(text.lines().map(str::trim).find(lacks_dashes), None, "{}", page.display());
        for arguments in commands(&text) {
            assert_eq!(check(&arguments), Ok(()), "{}: {arguments:?}", page.display());
            count += 1;
        }
    }
    assert!(count > 0, "the manual has no commands");
}

#[test]
fn a_wrong_subcommand_flag_or_value_is_noticed() {
    let page = "```sh\nvmpool reply t\nvmpool run --limt 1G -- x\nvmpool replay --limit lots\n```";
    let refusals = commands(page).into_iter().filter(|arguments| check(arguments).is_err());
    assert_eq!(refusals.count(), 3);
}
