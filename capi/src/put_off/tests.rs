//! The rules on a host card, with scripted neighbours and a clock that only the test moves.

use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use vmpool::internal::Neighbour;
use vmpool::testing::HostCard;
use vmpool::{DeviceBuffer, Pool};

use super::evidence::{Evidence, MAX_PLACES, Place};
use super::timer::Timer;
use super::trims::{IDLE, REUSE, Trims};
use crate::usage::Usage;

const MIB: usize = 1 << 20;
const LOOP: Place = 1;
const ELSEWHERE: Place = 2;

struct Program {
    card: HostCard,
    pool: Pool,
    usage: Usage,
    trims: Trims,
    /// Each is seen by one look.
    neighbours: Sender<Neighbour>,
    now: Instant,
}

impl Program {
    fn new() -> Self {
        let card = HostCard::new(1024 * MIB);
        let pool = Pool::builder().host(card.clone()).build().unwrap();
        let (neighbours, seen) = mpsc::channel();
        let trims = Trims::new(pool.clone(), move || seen.try_recv().ok());
        Self { card, pool, usage: Usage::default(), trims, neighbours, now: Instant::now() }
    }

    /// One whose loop has just had a call put off.
    fn with_pending_trim() -> Self {
        let mut program = Self::new();
        assert_eq!(program.steps(3), "RRp");
        program
    }

    fn alloc(&self, mib: usize) -> DeviceBuffer<u8> {
        self.usage.add(0, mib * MIB);
        self.pool.stream().alloc(mib * MIB).unwrap()
    }

    fn free(&self, buffer: DeviceBuffer<u8>) {
        self.usage.remove(0, buffer.len());
    }

    fn touch(&self, mib: usize) {
        self.free(self.alloc(mib));
    }

    /// 'R' for a real trim, and 'p' for one that was put off.
    fn call(&mut self, place: Place) -> char {
        let before = self.trims.put_off();
        self.trims.request(place, &self.usage, self.now).unwrap();
        if self.trims.put_off() > before {
            return 'p';
        }
        assert_eq!(self.card.in_use(), self.usage.bytes());
        'R'
    }

    fn step(&mut self, mib: usize, place: Place) -> char {
        self.touch(mib);
        self.call(place)
    }

    fn steps(&mut self, count: usize) -> String {
        (0..count).map(|_| self.step(64, LOOP)).collect()
    }

    fn meet(&self, neighbour: Neighbour) {
        self.neighbours.send(neighbour).unwrap();
    }

    fn tick(&mut self, after: Duration) -> bool {
        self.now += after;
        self.trims.tick(&self.usage, self.now)
    }
}

#[test]
fn a_loop_of_varying_steps_has_two_real_calls() {
    let mut program = Program::new();
    let calls = [100, 60, 96, 64, 80, 100].map(|mib| program.step(mib, LOOP));
    assert_eq!(String::from_iter(calls), "RRpppp");
    assert_eq!(program.trims.put_off(), 4);
    assert!(program.card.in_use() >= 96 * MIB);
}

#[test]
fn a_call_from_a_new_place_completes_it_and_the_loop_keeps_its_proof() {
    let mut program = Program::with_pending_trim();
    assert_eq!(program.call(ELSEWHERE), 'R');
    assert_eq!(program.steps(2), "pp");
}

#[test]
fn so_does_a_trim_that_is_always_real() {
    let mut program = Program::with_pending_trim();
    program.trims.supersede();
    assert_eq!(program.card.in_use(), 0);
    assert_eq!(program.steps(2), "pp");
}

#[test]
fn a_figure_completes_it_and_the_loop_must_prove_itself_again() {
    let mut program = Program::with_pending_trim();
    program.trims.notice();
    assert_eq!(program.card.in_use(), 0);
    assert_eq!(program.steps(3), "RRp");
}

#[test]
fn a_loop_that_measures_or_hands_over_is_never_put_off() {
    let afterwards: [fn(&mut Program); 3] = [
        |it| it.trims.notice(),
        |it| it.meet(Neighbour::Library),
        |it| it.meet(Neighbour::Process),
    ];
    for after in afterwards {
        let mut program = Program::new();
        for _ in 0..20 {
            assert_eq!(program.step(64, LOOP), 'R');
            after(&mut program);
        }
    }
}

#[test]
fn memory_that_is_not_taken_again_proves_nothing() {
    let mut program = Program::new();
    let calls = [512, 64, 8, 2, 2, 2].map(|mib| program.step(mib, LOOP));
    assert_eq!(String::from_iter(calls), "RRRRRR");
}

#[test]
fn nor_does_a_call_that_releases_nothing() {
    let mut program = Program::new();
    assert_eq!((0..5).map(|_| program.call(LOOP)).collect::<String>(), "RRRRR");
    assert_eq!(program.steps(3), "RRp");
}

#[test]
fn nor_does_memory_that_is_taken_again_only_after_a_pause() {
    let mut program = Program::new();
    for _ in 0..5 {
        assert_eq!(program.steps(1), "R");
        assert!(program.tick(Duration::ZERO));
        assert!(!program.tick(IDLE));
    }
}

#[test]
fn places_that_take_turns_do_not_complete_each_others_trims() {
    let mut program = Program::new();
    // As when a model is offloaded: of each two calls, the second has nothing new to release.
    let mut pass = || -> String {
        let layer = |place| [program.step(16, place), program.call(100 + place)];
        (0..20).flat_map(layer).collect()
    };
    let passes: Vec<_> = (0..5).map(|_| pass()).collect();
    assert_eq!(passes[1], "RR".repeat(20));
    assert_eq!(passes[4], "pp".repeat(20));
}

#[test]
fn a_loop_that_starts_to_hand_over_is_real_from_its_next_call() {
    let mut program = Program::with_pending_trim();
    for _ in 0..5 {
        program.meet(Neighbour::Library);
        assert_eq!(program.steps(1), "R");
    }
}

#[test]
fn a_loop_that_hands_over_every_fifth_step_is_caught_out_once() {
    let mut program = Program::new();
    for expected in ["RRppp", "RRRRR", "RRRRR"] {
        assert_eq!(program.steps(5), expected);
        program.meet(Neighbour::Library);
    }
    assert_eq!(program.steps(7), "RRRRRpp");
}

#[test]
fn a_rare_allocation_costs_a_long_loop_only_the_usual_proof() {
    let mut program = Program::new();
    program.steps(50);
    program.meet(Neighbour::Library);
    assert_eq!(program.steps(3), "RRp");
}

#[test]
fn a_neighbour_who_arrives_between_calls_completes_it() {
    for neighbour in [Neighbour::Library, Neighbour::Process] {
        let mut program = Program::with_pending_trim();
        program.meet(neighbour);
        assert!(!program.tick(Duration::ZERO));
        assert_eq!(program.card.in_use(), 0);
    }
}

#[test]
fn another_process_makes_even_a_proven_place_real() {
    let mut program = Program::with_pending_trim();
    program.trims.supersede();
    program.meet(Neighbour::Process);
    assert_eq!(program.steps(1), "R");
}

#[test]
fn an_idle_pool_completes_it() {
    let mut program = Program::with_pending_trim();
    assert!(program.tick(Duration::ZERO) && program.tick(IDLE / 2));
    assert_eq!(program.card.in_use(), 64 * MIB);
    assert!(!program.tick(IDLE / 2));
    assert_eq!(program.card.in_use(), 0);
    assert_eq!(program.steps(1), "R");
}

#[test]
fn a_pool_whose_work_is_still_queued_is_not_idle() {
    let mut program = Program::with_pending_trim();
    let gate = program.card.block(program.pool.stream()).unwrap();
    program.touch(64);
    assert!(program.tick(Duration::ZERO) && program.tick(2 * IDLE));
    assert!(gate.is_closed() && program.card.in_use() == 64 * MIB);
    drop(gate);
    assert_eq!(program.call(LOOP), 'p');
}

#[test]
fn a_busy_pool_keeps_its_cache_only_while_it_uses_it() {
    let mut program = Program::with_pending_trim();
    for _ in 0..20 {
        let block = program.alloc(48);
        assert!(program.tick(REUSE / 4));
        program.free(block);
    }
    for _ in 0..4 {
        assert_eq!((program.step(2, LOOP), program.card.in_use()), ('p', 64 * MIB));
        program.tick(REUSE / 4);
    }
    assert_eq!(program.card.in_use(), 0);
}

#[test]
fn the_table_of_places_is_bounded() {
    let mut evidence = Evidence::default();
    (0..MAX_PLACES as Place).chain([LOOP]).for_each(|place| evidence.pass(place));
    assert!(evidence.is_needless(LOOP));
    evidence.pass(Place::MAX);
    assert!(!evidence.is_needless(LOOP));
}

#[test]
fn the_timer_ticks_until_told_to_stop_and_ends_with_its_owner() {
    let (ticks, heard) = mpsc::channel();
    let mut count = 0;
    let timer = Timer::start(move || {
        count += 1;
        ticks.send(count).is_ok() && count != 2 && count != 3
    });
    timer.as_ref().unwrap().wake();
    assert_eq!(heard.iter().take(2).collect::<Vec<_>>(), [1, 2]);
    timer.unwrap().wake();
    assert_eq!(heard.iter().collect::<Vec<_>>(), [3]);
}
