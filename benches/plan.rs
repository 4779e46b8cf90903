//! How close plans come to their lower bound, and how long they take.
//!
//! `cargo bench --bench plan [-- FOLDER]` plans the lifetimes in each recorded trace, some generated
//! task graphs, and each `id,lower,upper,size` file in FOLDER. It fails if a target is missed.

use std::collections::HashMap;
use std::error::Error;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;
use vmpool::plan::{Lifetimes, Plan, PlanError, TaskGraph};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TIME_LIMIT: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    println!("{:<28}{:>9}{:>16}{:>10}{:>9}", "problem", "buffers", "peak", "/ bound", "seconds");
    let mut met = true;
    for path in files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/traces"), "gz")? {
        let lifetimes = from_trace(&path)?;
        let (ratio, time) = measure(&name(&path), || lifetimes.solve(TIME_LIMIT))?;
        met &= ratio <= 1.01 && time < TIME_LIMIT;
    }
    for tasks in [100, 1000, 10_000] {
        let graph = random_graph(tasks)?;
        measure(&format!("graph of {tasks} tasks"), || graph.solve(TIME_LIMIT))?;
    }
    for folder in std::env::args().skip(1).filter(|arg| !arg.starts_with("--")) {
        let mut ratios = Vec::new();
        for path in files(Path::new(&folder), "csv")? {
            let lifetimes = from_csv(&path)?;
            ratios.push(measure(&name(&path), || lifetimes.solve(TIME_LIMIT))?.0);
        }
        let mean = ratios.iter().sum::<f64>() / ratios.len() as f64;
        let worst = ratios.into_iter().fold(1.0, f64::max);
        println!("{folder}: {mean:.5} on average, {worst:.5} at worst");
        met &= mean <= 1.05 && worst <= 1.10;
    }
    let targets = "traces within 1.01 in 10 s; a folder within 1.05 on average and 1.10 at worst";
    if met { Ok(()) } else { Err(format!("missed a target: {targets}").into()) }
}

/// Prints one row. Returns the peak over the lower bound, and the time with the check included.
fn measure(
    name: &str,
    solve: impl FnOnce() -> std::result::Result<Plan, PlanError>,
) -> Result<(f64, Duration)> {
    let start = Instant::now();
    let plan = solve()?;
    let time = start.elapsed();
    let (buffers, peak) = (plan.offsets().len(), plan.peak_bytes());
    let ratio = peak as f64 / plan.lower_bound_bytes() as f64;
    println!("{name:<28}{buffers:>9}{peak:>16}{ratio:>10.5}{:>9.2}", time.as_secs_f64());
    Ok((ratio, time))
}

fn files(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    if paths.is_empty() {
        return Err(format!("{} holds no .{extension} file", folder.display()).into());
    }
    Ok(paths)
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Each line is a step. A block that is never freed lives to the end.
fn from_trace(path: &Path) -> Result<Lifetimes> {
    let (mut blocks, mut live) = (Vec::new(), HashMap::new());
    for (line, step) in BufReader::new(GzDecoder::new(File::open(path)?)).lines().zip(0..) {
        match line?.split(' ').collect::<Vec<_>>()[..] {
            ["a", id, size, _stream] => {
                live.insert(id.to_owned(), blocks.len());
                blocks.push((step..u64::MAX, size.parse()?));
            }
            ["f", id] => blocks[live.remove(id).ok_or("a free of no live block")?].0.end = step,
            ["u" | "t" | "#", ..] => {}
            _ => return Err(format!("{}:{}: not an operation", path.display(), step + 1).into()),
        }
    }
    let mut lifetimes = Lifetimes::new();
    for (steps, size) in blocks {
        lifetimes.add(steps, size, 1)?;
    }
    Ok(lifetimes)
}

fn from_csv(path: &Path) -> Result<Lifetimes> {
    let mut lifetimes = Lifetimes::new();
    for row in fs::read_to_string(path)?.lines().skip(1) {
        let [_id, lower, upper, size] = row.split(',').collect::<Vec<_>>()[..] else {
            return Err(format!("{}: {row:?} is not id,lower,upper,size", path.display()).into());
        };
        lifetimes.add(lower.parse()?..upper.parse()?, size.parse()?, 1)?;
    }
    Ok(lifetimes)
}

/// Each task reads the outputs of two of the ten before it, and writes 256 bytes to 16 MiB.
fn random_graph(tasks: usize) -> Result<TaskGraph> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut graph = TaskGraph::new();
    let mut done = Vec::new();
    for index in 0..tasks {
        let inputs = (0..index.min(2)).map(|_| done[rng.usize(index.saturating_sub(10)..index)]);
        let (after, mut uses): (Vec<_>, Vec<_>) = inputs.unzip();
        let output = graph.buffer(256 * rng.u64(1..=1 << 16), 256)?;
        uses.push(output);
        done.push((graph.task(&after, &uses)?, output));
    }
    Ok(graph)
}
