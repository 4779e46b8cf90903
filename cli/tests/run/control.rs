//! `vmpool top`, `trim`, `limit` and `run --share`, on jobs that have one imitation card of 80 GiB.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::common::Desk;
use crate::rig::run;

const GIB: u64 = 1 << 30;
const OUT_OF_MEMORY: u64 = 2;

/// A running `job.c`.
struct Job {
    process: Child,
    pid: String,
    input: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Job {
    fn start(desk: &Desk, flags: &[&str]) -> Self {
        let mut command = run(desk, &[flags, &["job"]].concat());
        command.env("IMITATION_SHARED_CARD", desk.path("card"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (input, output) = (process.stdin.take().unwrap(), process.stdout.take().unwrap());
        Self { pid: process.id().to_string(), process, input, answers: BufReader::new(output) }
    }

    /// A job with 60% of the card in its cache.
    fn hoarding(desk: &Desk, flags: &[&str]) -> Self {
        let mut job = Self::start(desk, flags);
        job.obey(&["alloc 48", "free"]);
        job
    }

    fn ask(&mut self, line: &str) -> u64 {
        writeln!(self.input, "{line}").unwrap();
        let answer = (&mut self.answers).lines().next().expect("the job has failed");
        answer.unwrap().parse().unwrap()
    }

    #[track_caller]
    fn obey(&mut self, lines: &[&str]) {
        for line in lines {
            assert_eq!(self.ask(line), 0, "{line}");
        }
    }

    fn pools(&self, desk: &Desk) -> Value {
        desk.json(&["top", &self.pid])["pools"].take()
    }

    /// Returns once all of its threads have stopped.
    fn stop(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: a null status is not written.
        unsafe { libc::waitpid(self.process.id() as i32, std::ptr::null_mut(), libc::WUNTRACED) };
    }

    fn signal(&self, signal: i32) {
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }

    fn kill(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill();
    }
}

#[test]
fn top_lists_the_pools_of_the_processes_that_it_is_given() {
    let desk = Desk::new();
    let (mut first, mut second) =
        (Job::start(&desk, &["--limit=8GiB"]), Job::start(&desk, &["--share"]));
    first.obey(&["alloc 1", "alloc 2", "free"]);
    second.obey(&["name \x1b[31mred", "alloc 1"]);
    let card = second.pools(&desk)[0]["card"].take();
    let expected = json!([{
        "pid": first.process.id(), "card": card, "shares": false, "program": "job",
        "live_bytes": GIB, "held_bytes": 3 * GIB, "limit_bytes": 8 * GIB, "sleeping_tags": [],
    }]);
    assert_eq!(first.pools(&desk), expected);

    let (table, card) = (desk.text(&["top", &first.pid, &second.pid]), card.as_str().unwrap());
    let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" "));
    let (rows, card) = (Vec::from_iter(rows), &card[..12]);
    assert_eq!((rows.len(), &*rows[0]), (3, "process card shares live held limit asleep"));
    for row in [
        format!("{} job {card} no 1.00 GiB 3.00 GiB 8.00 GiB -", first.pid),
        format!(r"{} \u{{1b}}[31mred {card} yes 1.00 GiB 1.00 GiB none -", second.pid),
    ] {
        assert!(rows.contains(&row), "{table}");
    }
}

#[test]
fn a_trim_gives_the_cache_to_any_program() {
    let desk = Desk::new();
    let (first, mut second) = (Job::hoarding(&desk, &[]), Job::start(&desk, &["--share"]));
    assert_eq!(second.ask("alloc 48"), OUT_OF_MEMORY);
    desk.fails(&["trim", &first.pid, "--card=GPU-x"], 2, "has no pool on that card");
    let said = desk.text(&["trim", &first.pid]);
    assert!(said.ends_with(": Gave back 48.00 GiB, and holds 0 B.\n"), "{said}");
    second.obey(&["alloc 48"]);
}

#[test]
fn a_limit_binds_the_program_and_says_what_it_could_not_do() {
    let desk = Desk::new();
    let limit = |job: &Job, size, expected: &str| {
        let said = desk.text(&["limit", &job.pid, size]);
        assert!(said.contains(expected), "{said}");
    };
    let mut job = Job::hoarding(&desk, &[]);
    limit(&job, "4GiB", "The limit is 4.00 GiB. It holds 0 B.\n");
    assert_eq!([job.ask("room"), job.ask("alloc 5"), job.ask("alloc 3")], [4, OUT_OF_MEMORY, 0]);
    limit(&job, "1GiB", "Its live memory, 3.00 GiB, is above the limit");
    limit(&job, "reset", "There is no limit.");
    job.obey(&["alloc 5"]);
    desk.fails(&["limit", &job.pid, "1KiB"], 2, "a pool needs at least 2.00 MiB");

    let job = Job::hoarding(&desk, &["--limit=50GiB"]);
    limit(&job, "60GiB", "The limit is 50.00 GiB. It holds 48.00 GiB. The limit cannot be raised");
}

#[test]
fn a_stopped_process_is_listed_and_does_not_obey_later() {
    let desk = Desk::new();
    let job = Job::hoarding(&desk, &[]);
    job.stop();
    assert!(desk.text(&["top", &job.pid]).ends_with("the process is stopped or busy\n"));
    desk.fails(&["limit", &job.pid, "1GiB"], 3, "the process is stopped or busy");
    job.signal(libc::SIGCONT);
    let pool = job.pools(&desk)[0].take();
    assert_eq!([&pool["held_bytes"], &pool["limit_bytes"]], [&json!(48 * GIB), &Value::Null]);
}

#[test]
fn a_pool_ends_with_its_context_and_with_its_process_though_a_child_lives() {
    let desk = Desk::new();
    let mut job = Job::hoarding(&desk, &[]);
    job.obey(&["reset", "alloc 1", "fork"]);
    let pools = job.pools(&desk);
    assert_eq!((pools.as_array().unwrap().len(), &pools[0]["held_bytes"]), (1, &json!(GIB)));
    job.kill();
    assert_eq!(job.pools(&desk), json!([]));
    desk.fails(&["trim", &job.pid], 2, "has no pool that this user can control");
}

#[test]
fn two_jobs_that_share_take_turns_with_most_of_the_card() {
    let desk = Desk::new();
    let mut jobs = [(); 2].map(|()| Job::start(&desk, &["--share"]));
    for turn in [0, 1, 0, 1] {
        jobs[turn].obey(&["alloc 48"]);
        assert_eq!(jobs[1 - turn].ask("alloc 48"), OUT_OF_MEMORY);
        jobs[turn].obey(&["free"]);
    }
}

#[test]
fn a_neighbour_that_is_stopped_or_killed_holds_nobody_up_for_good() {
    let desk = Desk::new();
    let (mut stopped, mut asker) =
        (Job::hoarding(&desk, &["--share"]), Job::start(&desk, &["--share"]));
    let mut running = Job::start(&desk, &["--share"]);
    running.obey(&["alloc 20", "free"]);
    stopped.stop();
    asker.obey(&["alloc 20", "free"]);
    // The job's alarm would end it if each of these waited.
    assert!((0..100).all(|_| asker.ask("alloc 48") == OUT_OF_MEMORY));

    stopped.signal(libc::SIGCONT);
    while asker.ask("alloc 48") != 0 {}
    asker.obey(&["free"]);
    stopped.obey(&["alloc 48"]);
    stopped.kill();
    asker.obey(&["alloc 48"]);
}
