//! The blocks of other processes that the program has opened in one context.

use std::ops::Range;

use vmpool::{Import, Pool, Ticket};
use vmpool_sys::CUdeviceptr;

#[derive(Default)]
pub struct Imports(Vec<Opened>);

pub struct Opened {
    ticket: Ticket,
    memory: Import<u8>,
    /// How often it has been opened and not closed.
    count: usize,
}

impl Imports {
    /// Maps the ticket's block, unless it is mapped already, and gives its address.
    pub fn open(&mut self, pool: &Pool, ticket: Ticket) -> vmpool::Result<CUdeviceptr> {
        if let Some(known) = self.0.iter_mut().find(|it| it.ticket == ticket) {
            known.count += 1;
            return Ok(known.memory.address());
        }
        // SAFETY: the program orders the work of its processes, as it must with the driver's handles.
        let memory = unsafe { pool.stream().import::<u8>(&ticket) }?;
        let address = memory.address();
        self.0.push(Opened { ticket, memory, count: 1 });
        Ok(address)
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|it| it.count == 0)
    }

    /// The open block that `address` lies in.
    pub fn containing(&self, address: CUdeviceptr) -> Option<Range<CUdeviceptr>> {
        let open = self.0.iter().filter(|it| it.count > 0).map(|it| &it.memory);
        open.map(|it| it.address()..it.address() + it.len() as u64).find(|it| it.contains(&address))
    }

    /// Undoes one opening, and says whether a block that starts there was open.
    pub fn close(&mut self, start: CUdeviceptr) -> bool {
        let found = self.0.iter_mut().find(|it| it.memory.address() == start && it.count > 0);
        found.map(|it| it.count -= 1).is_some()
    }

    /// Those that are closed. Dropping one waits for the whole context, and unmaps it.
    pub fn take_closed(&mut self) -> Vec<Opened> {
        self.0.extract_if(.., |it| it.count == 0).collect()
    }

    pub fn take_all(&mut self) -> Vec<Opened> {
        std::mem::take(&mut self.0)
    }
}
