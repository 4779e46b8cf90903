//! The C library's functions that start a process. A program may have freed the card for that child,
//! so the cache goes back first.

use super::jump::export_jump;
use crate::driver::loader::{Address, Remembered, next, symbol};
use crate::state::sweeper;

macro_rules! starters {
    ($($name:ident)*) => {$(
        const _: () = {
            extern "C" fn prepare() -> Option<Address> {
                static ORIGINAL: Remembered = Remembered::new();
                sweeper::before_child();
                // Every glibc has it.
                ORIGINAL.or_find(|| next(symbol!($name)))
            }
            export_jump!($name, prepare);
        };
    )*};
}

starters!(fork vfork posix_spawn posix_spawnp system popen);
