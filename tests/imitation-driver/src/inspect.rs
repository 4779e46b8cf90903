//! Functions that no real driver has. They show a test what has happened behind the API.

use std::cell::Cell;

use crate::backend::{Address, Backend};
use crate::driver::{Driver, serve};

fn ask<T: Default>(question: impl FnOnce(&Driver) -> T) -> T {
    let mut answer = T::default();
    _ = serve(|driver| {
        answer = question(driver);
        Ok(())
    });
    answer
}

/// Whether the address is in one of the driver's own allocations.
#[unsafe(no_mangle)]
extern "C" fn imitation_owns(address: Address) -> bool {
    ask(|driver| driver.allocation_around(address).is_some())
}

/// The memory in use on device 0.
#[unsafe(no_mangle)]
extern "C" fn imitation_bytes() -> usize {
    ask(|driver| driver.card.memory_info().map_or(0, |memory| memory.total - memory.free))
}

/// How many chunks have been created so far.
#[unsafe(no_mangle)]
extern "C" fn imitation_creations() -> usize {
    ask(|driver| driver.creations)
}

#[unsafe(no_mangle)]
extern "C" fn imitation_streams() -> usize {
    ask(|driver| driver.streams.len())
}

/// How many calls have named a stream or an event that is gone. A real driver may crash on one.
#[unsafe(no_mangle)]
extern "C" fn imitation_bad_handles() -> usize {
    ask(|driver| driver.bad_handles)
}

thread_local! {
    static DURING_WAIT: Cell<Option<extern "C" fn()>> = const { Cell::new(None) };
}

/// Has this thread's next wait for a context or an event last for as long as `step` runs.
#[unsafe(no_mangle)]
extern "C" fn imitation_during_next_wait(step: extern "C" fn()) {
    DURING_WAIT.set(Some(step));
}

pub fn begin_wait() {
    DURING_WAIT.take().inspect(|step| step());
}
