//! The header, both libraries and the manual, as a C compiler sees them.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

#[test]
fn the_example_runs_with_either_library() {
    for library in ["libvmpool_c.so", "libvmpool_c.a"] {
        let example = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("basic-{library}"));
        run(Command::new("cc")
            .args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Iinclude"])
            .arg("examples/basic.c")
            .arg(env::current_exe().unwrap().with_file_name(library))
            .args(["-lpthread", "-ldl", "-lm", "-o"])
            .arg(&example));
        let output = run(Command::new(example).arg("host"));
        assert!(output.contains("with the holes joined: 256 MiB live, 256 MiB held"), "{output}");
        assert!(output.contains("trimmed: 0 MiB live, 0 MiB held"), "{output}");
    }
}

#[test]
fn each_example_of_the_manual_runs() {
    let manual = fs::read_to_string("../docs/c.md").unwrap();
    let examples: Vec<_> = manual.split("```c\n").skip(1).collect();
    assert!(!examples.is_empty());
    for (index, text) in examples.into_iter().enumerate() {
        let lines = text.lines().take_while(|&line| line != "```").map(|line| {
            // A C compiler cannot read a kernel's launch.
            line.split_once(">>>").map_or(line.to_owned(), |(_, call)| format!("launch{call}"))
        });
        let path = format!("{}/example-{index}.c", env!("CARGO_TARGET_TMPDIR"));
        fs::write(&path, lines.map(|line| line + "\n").collect::<String>()).unwrap();
        build_and_run("manual", &[&format!("-DEXAMPLE={path:?}")]);
    }
}

#[test]
fn a_program_built_with_an_older_or_a_newer_header_runs() {
    build_and_run("other_headers", &[]);
}

#[test]
fn the_library_stays_loaded_once_it_has_made_a_pool() {
    let library = env::current_exe().unwrap().with_file_name("libvmpool_c.so");
    build_and_run("unloading", &[&format!("-DLIBRARY={library:?}"), "-ldl", "-Wl,--as-needed"]);
}

#[test]
fn null_is_each_threads_own_stream_in_a_program_built_for_that() {
    build_and_run("per_thread", &[]);
}

#[test]
fn two_processes_share_a_block() {
    build_and_run("sharing", &[]);
}

#[test]
fn vectors_grow_shrink_and_fail() {
    build_and_run("vectors", &[]);
}

fn build_and_run(name: &str, flags: &[&str]) {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    run(Command::new("cc")
        .args(["-Wall", "-Wextra", "-Werror", "-pthread", "-Iinclude", &format!("tests/{name}.c")])
        .args(flags)
        .arg(env::current_exe().unwrap().with_file_name("libvmpool_c.so"))
        .arg("-o")
        .arg(&program));
    run(&mut Command::new(program));
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}
