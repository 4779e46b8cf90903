//! What watches every block when asked to: the trace recorder and the debug mode.

use std::backtrace::Backtrace;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::recorder::{Recorder, StreamName};
use crate::bytes::Bytes;
use crate::driver::Address;
use crate::error::Result;
use crate::placement::Owner;
use crate::span::Span;
use crate::sync::Unpoisoned;

/// A block that has not been freed. See [`Pool::live_blocks`](crate::Pool::live_blocks).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LiveBlock {
    /// Its address.
    pub address: u64,
    /// Its size in bytes.
    pub len: usize,
    /// The call that allocated it.
    pub location: &'static Location<'static>,
    /// The stack of that call, if `RUST_BACKTRACE` was set.
    pub backtrace: Arc<Backtrace>,
}

impl fmt::Display for LiveBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:#x}, allocated at {}", Bytes(self.len), self.address, self.location)
    }
}

pub(crate) struct Observers {
    recorder: Option<Mutex<Recorder>>,
    live: Option<Mutex<BTreeMap<Address, LiveBlock>>>,
}

impl Observers {
    pub fn new(trace: Option<&Path>, debug: bool) -> Result<Self> {
        let recorder = trace.map(Recorder::start).transpose()?.map(Mutex::new);
        Ok(Self { recorder, live: debug.then(Mutex::default) })
    }

    /// The name of one of this pool's streams.
    pub fn name(&self, owner: Owner) -> StreamName {
        StreamName { pool: std::ptr::from_ref(self).addr(), owner }
    }

    pub fn any(&self) -> bool {
        self.recorder.is_some() || self.live.is_some()
    }

    pub fn is_debugging(&self) -> bool {
        self.live.is_some()
    }

    /// Call while the block is still its holder's, or another could get its address first.
    pub fn freed(&self, address: Address) {
        if let Some(live) = &self.live {
            live.lock().unpoisoned().remove(&address);
        }
        if let Some(recorder) = &self.recorder {
            recorder.lock().unpoisoned().freed(address);
        }
    }

    /// Another stream has used the block that holds `address`. That may be known already.
    pub fn used(&self, address: Address, user: StreamName) {
        if let Some(recorder) = &self.recorder {
            recorder.lock().unpoisoned().used(address, user);
        }
    }

    /// The pool's user has asked for its free memory to be given back.
    pub fn trimmed(&self) {
        if let Some(recorder) = &self.recorder {
            recorder.lock().unpoisoned().trimmed();
        }
    }

    /// Every line is already written, so this only reports a write that failed.
    pub fn flush(&self) -> Result<()> {
        self.recorder.as_ref().map_or(Ok(()), |recorder| recorder.lock().unpoisoned().check())
    }

    pub fn live_blocks(&self) -> Option<Vec<LiveBlock>> {
        Some(self.live.as_ref()?.lock().unpoisoned().values().cloned().collect())
    }

    pub fn allocated(&self, block: Span, stream: Owner, location: &'static Location) {
        if let Some(live) = &self.live {
            let (address, backtrace) = (block.start as u64, Arc::new(Backtrace::capture()));
            let entry = LiveBlock { address, len: block.len, location, backtrace };
            live.lock().unpoisoned().insert(block.start, entry);
        }
        if let Some(recorder) = &self.recorder {
            recorder.lock().unpoisoned().allocated(block, self.name(stream));
        }
    }
}
