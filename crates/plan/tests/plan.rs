//! The planner and its checker, against brute force on small problems and by property on others.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use vmpool_plan::{Lifetimes, PlanError, TaskGraph};

/// For problems on which the solver must stop by itself.
const NO_LIMIT: Duration = Duration::MAX;

/// Sizes, alignments and conflicts, worked out the slow and obvious way.
struct Model {
    shapes: Vec<(u64, u64)>,
    conflicts: Vec<Vec<bool>>,
}

impl Model {
    fn collide(&self, (a, at_a): (usize, u64), (b, at_b): (usize, u64)) -> bool {
        let shared = at_a.max(at_b)..(at_a + self.shapes[a].0).min(at_b + self.shapes[b].0);
        a != b && self.conflicts[a][b] && !shared.is_empty()
    }

    fn accepts(&self, offsets: &[u64]) -> bool {
        let placed = || offsets.iter().copied().enumerate();
        placed().all(|a| a.1 % self.shapes[a.0].1 == 0 && placed().all(|b| !self.collide(a, b)))
    }

    /// Drops the buffers in every order, each onto those that it conflicts with.
    fn optimum(&self, placed: &mut Vec<(usize, u64)>) -> u64 {
        let mut best = None;
        for (next, &(size, alignment)) in self.shapes.iter().enumerate() {
            if placed.iter().all(|&(buffer, _)| buffer != next) {
                let below = placed.iter().filter(|&&(b, _)| size > 0 && self.conflicts[b][next]);
                let floor = below.map(|&(_, top)| top).max().unwrap_or(0);
                placed.push((next, floor.next_multiple_of(alignment) + size));
                best = Some(self.optimum(placed).min(best.unwrap_or(u64::MAX)));
                placed.pop();
            }
        }
        best.unwrap_or_else(|| placed.iter().map(|&(_, top)| top).max().unwrap_or(0))
    }

    fn heaviest_clique(&self) -> u64 {
        let members = |set: u32| (0..self.shapes.len()).filter(move |b| set >> b & 1 == 1);
        (0..1 << self.shapes.len())
            .filter(|&set| members(set).all(|a| members(set).all(|b| self.conflicts[a][b])))
            .map(|set| members(set).map(|b| self.shapes[b].0).sum())
            .fold(0, u64::max)
    }
}

fn shapes(rng: &mut Rng, count: usize) -> Vec<(u64, u64)> {
    let choices: [&[u64]; 5] = [&[1], &[1], &[4], &[1, 2, 8], &[2, 3, 6]];
    let alignments = choices[rng.usize(..choices.len())];
    (0..count).map(|_| (rng.u64(..13), alignments[rng.usize(..alignments.len())])).collect()
}

fn random_lifetimes(rng: &mut Rng, count: usize) -> (Lifetimes, Model) {
    let shapes = shapes(rng, count);
    let span = |_| {
        let lower = rng.u64(..count as u64);
        lower..lower + rng.u64(1..=count as u64 / 2 + 1)
    };
    let steps: Vec<Range<u64>> = (0..count).map(span).collect();
    let mut lifetimes = Lifetimes::new();
    for (steps, &(size, alignment)) in steps.iter().zip(&shapes) {
        lifetimes.add(steps.clone(), size, alignment).unwrap();
    }
    let meets = |a: &Range<u64>| steps.iter().map(|b| a.start < b.end && b.start < a.end).collect();
    (lifetimes, Model { shapes, conflicts: steps.iter().map(meets).collect() })
}

fn random_graph(rng: &mut Rng, count: usize) -> (TaskGraph, Model) {
    let shapes = shapes(rng, count);
    let mut graph = TaskGraph::new();
    let buffers: Vec<_> =
        shapes.iter().map(|&(size, to)| graph.buffer(size, to).unwrap()).collect();
    let users: Vec<_> = (0..count).map(|_| rng.usize(..count)).map(|t| [t, t + t % 2]).collect();
    let mut tasks = Vec::new();
    let mut follows = vec![vec![false; count + 1]; count + 1];
    for task in 0..=count {
        let parents: Vec<usize> = (0..task).filter(|_| rng.bool()).collect();
        let comes_after = |other| parents.iter().any(|&p| p == other || follows[p][other]);
        follows[task] = (0..=count).map(comes_after).collect();
        let after: Vec<_> = parents.iter().map(|&parent| tasks[parent]).collect();
        let uses: Vec<_> =
            buffers.iter().copied().filter(|b| users[b.index()].contains(&task)).collect();
        tasks.push(graph.task(&after, &uses).unwrap());
    }
    let before = |a: &[usize], b: &[usize]| a.iter().all(|&x| b.iter().all(|&y| follows[y][x]));
    let meets = |a: &[usize; 2]| users.iter().map(|b| !before(a, b) && !before(b, a)).collect();
    (graph, Model { shapes, conflicts: users.iter().map(meets).collect() })
}

#[test]
fn small_lifetimes_get_the_optimum() {
    let mut above_the_bound = 0;
    for seed in 0..1500 {
        let (lifetimes, model) = random_lifetimes(&mut Rng::with_seed(seed), seed as usize % 8);
        let plan = lifetimes.solve(NO_LIMIT).unwrap();
        assert!(model.accepts(plan.offsets()), "seed {seed}");
        assert_eq!(plan.peak_bytes(), model.optimum(&mut Vec::new()), "seed {seed}");
        assert_eq!(plan.lower_bound_bytes(), model.heaviest_clique(), "seed {seed}");
        above_the_bound += usize::from(plan.peak_bytes() > plan.lower_bound_bytes());
    }
    assert!(above_the_bound > 100, "too few cases made the solver prove its plan the best");
}

#[test]
fn small_graphs_get_the_optimum() {
    for seed in 0..40 {
        let (graph, model) = random_graph(&mut Rng::with_seed(seed), 7);
        let plan = graph.solve(NO_LIMIT).unwrap();
        assert!(model.accepts(plan.offsets()), "seed {seed}");
        assert_eq!(plan.peak_bytes(), model.optimum(&mut Vec::new()), "seed {seed}");
        assert_eq!(plan.lower_bound_bytes(), model.heaviest_clique(), "seed {seed}");
    }
}

#[test]
fn plans_are_valid_whenever_the_time_runs_out() {
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let limit = Duration::from_micros([0, 100, 1000, 10_000][seed as usize % 4]);
        let (lifetimes, model) = random_lifetimes(rng, 150);
        assert!(model.accepts(lifetimes.solve(limit).unwrap().offsets()), "seed {seed}");
        let (graph, model) = random_graph(rng, 150);
        let plan = graph.solve(limit).unwrap();
        assert!(model.accepts(plan.offsets()), "seed {seed}");
        assert!(plan.lower_bound_bytes() <= plan.peak_bytes(), "seed {seed}");
    }
}

#[test]
fn the_checker_agrees_with_comparing_every_pair() {
    let mut accepted = 0;
    for seed in 0..4000 {
        let rng = &mut Rng::with_seed(seed);
        let offsets: Vec<u64> = (0..6).map(|_| 4 * rng.u64(..12)).collect();
        let (lifetimes, model) = random_lifetimes(rng, 6);
        assert_eq!(lifetimes.check(&offsets).is_ok(), model.accepts(&offsets), "seed {seed}");
        let (graph, model) = random_graph(rng, 6);
        assert_eq!(graph.check(&offsets).is_ok(), model.accepts(&offsets), "seed {seed}");
        accepted += usize::from(model.accepts(&offsets));
    }
    assert!((200..3800).contains(&accepted), "the cases are one-sided: {accepted} are valid");
}

#[test]
fn a_rectangle_cut_into_pieces_is_put_together_with_no_gap() {
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let mut pieces = vec![(0..1000, 1000)];
        while pieces.len() < 80 {
            let (steps, size) = pieces.swap_remove(rng.usize(..pieces.len()));
            let (step, part) = (rng.u64(steps.clone()), rng.u64(..size));
            pieces.extend(match rng.bool() {
                true => [(steps.start..step, size), (step..steps.end, size)],
                false => [(steps.clone(), part), (steps, size - part)],
            });
            pieces.retain(|(steps, size)| !steps.is_empty() && *size > 0);
        }
        let mut lifetimes = Lifetimes::new();
        for (steps, size) in pieces {
            lifetimes.add(steps, size, 1).unwrap();
        }
        assert_eq!(lifetimes.solve(NO_LIMIT).unwrap().peak_bytes(), 1000, "seed {seed}");
    }
}

#[test]
fn deep_nesting_and_long_chains_reach_the_bound() {
    let (mut nested, mut chain) = (Lifetimes::new(), Lifetimes::new());
    for i in 0..30_000 {
        nested.add(2 * i..200_000 - i, 8, 8).unwrap();
        nested.add(2 * i + 1..2 * i + 2, 8, 8).unwrap();
        chain.add(i..i + 2, 1 + i % 97, 1).unwrap();
    }
    for lifetimes in [nested, chain] {
        let plan = lifetimes.solve(NO_LIMIT).unwrap();
        assert_eq!(plan.peak_bytes(), plan.lower_bound_bytes());
    }
}

#[test]
fn the_largest_numbers_do_not_overflow() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut lifetimes = Lifetimes::new();
        for _ in 0..7 {
            let steps = u64::MAX - rng.u64(3..6)..u64::MAX - rng.u64(..4);
            let [size, alignment] = [(); 2].map(|()| rng.u64(..) >> [3, 4, 40, 62][rng.usize(..4)]);
            let _refused_or_added = lifetimes.add(steps, size, alignment);
        }
        let plan = lifetimes.solve(Duration::from_millis(5)).unwrap();
        assert!(plan.peak_bytes() >= plan.lower_bound_bytes(), "seed {seed}");
    }
}

#[test]
fn bad_lifetimes_are_refused_and_change_nothing() {
    let mut lifetimes = Lifetimes::new();
    let a = lifetimes.add(0..2, 8, 4).unwrap();
    assert_eq!(lifetimes.add(3..3, 1, 1), Err(PlanError::EmptyLifetime { lower: 3, upper: 3 }));
    assert_eq!(lifetimes.add(0..1, 1, 0), Err(PlanError::ZeroAlignment));
    assert_eq!(lifetimes.add(0..1, u64::MAX, u64::MAX), Err(PlanError::TooManyBytes));
    let b = lifetimes.add(1..3, 8, 4).unwrap();

    assert_eq!(lifetimes.check(&[0, 8]), Ok(16));
    assert_eq!(lifetimes.check(&[0, 4]), Err(PlanError::Overlap(a, b)));
    assert_eq!(lifetimes.check(&[0, 9]), Err(PlanError::BadOffset(b)));
    assert_eq!(lifetimes.check(&[u64::MAX - 3, 0]), Err(PlanError::BadOffset(a)));
    assert_eq!(lifetimes.check(&[0]), Err(PlanError::OffsetCount { offsets: 1, buffers: 2 }));
}

#[test]
fn bad_graphs_are_refused() {
    let (mut graph, mut other) = (TaskGraph::new(), TaskGraph::new());
    let (buffer, task) = (graph.buffer(1, 1).unwrap(), graph.task(&[], &[]).unwrap());
    assert_eq!(graph.solve(NO_LIMIT), Err(PlanError::UnusedBuffer(buffer)));
    assert_eq!(other.task(&[task], &[]), Err(PlanError::UnknownTask(task)));
    assert_eq!(other.task(&[], &[buffer]), Err(PlanError::UnknownBuffer(buffer)));
    for _ in 0..TaskGraph::MAX_LEN {
        other.buffer(1, 1).unwrap();
        other.task(&[], &[]).unwrap();
    }
    assert_eq!(other.buffer(1, 1), Err(PlanError::GraphFull));
    assert_eq!(other.task(&[], &[]), Err(PlanError::GraphFull));
}
