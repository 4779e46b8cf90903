//! The driver's state, and the way in for every call. The other files each add a group of calls.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::env;
use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;
use std::sync::{LazyLock, Mutex, OnceLock};

use slab::Slab;
use vmpool_sys::{CUdevice, CUresult};

use crate::backend::host::{Host, HostCard, Task};
use crate::backend::{
    Address, Backend, Call, Code, MemoryInfo, MemoryKind, Outcome, Purpose, StreamHandle,
};
use crate::bytes::{GIB, MIB};
use crate::error::Error;
use crate::shared_card::SharedCard;
use crate::sync::Unpoisoned;

const CARD: usize = 80 * GIB;
/// What a context, with its kernels' stacks, takes of a card.
const OVERHEAD: usize = 512 * MIB;

static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();

pub struct Driver {
    /// Device 0. Through it go the calls that are the same for every device.
    pub card: Host,
    /// The same machine, creating chunks in host memory.
    pub pinned: Host,
    pub contexts: HashMap<ContextHandle, Context>,
    /// The counts on each device's primary context, which outlast a reset.
    pub primary_users: HashMap<CUdevice, usize>,
    pub streams: HashMap<StreamHandle, Stream>,
    pub event_owners: HashMap<usize, ContextHandle>,
    /// What `cuMemFree` may be given.
    pub allocations: BTreeMap<Address, Allocation>,
    /// The current memory pool of each device where it is not the default one.
    pub mempools: HashMap<CUdevice, usize>,
    /// How many calls have named a stream or an event that does not exist.
    pub bad_handles: usize,
    pub creations: usize,
    /// The chunks that were created with a flag that the device lacks.
    pub spoilt: HashSet<u64>,
    /// Where those are mapped.
    pub spoilt_at: HashSet<Address>,
    pub graphs: Slab<Vec<Task>>,
    shared_card: Option<SharedCard>,
    threads: Vec<Thread>,
    serial: usize,
}

/// A `CUcontext`.
pub type ContextHandle = usize;

pub struct Context {
    /// The legacy stream under `None`, and each thread's own. They are made on first use.
    pub default_streams: HashMap<Option<ThreadNumber>, StreamHandle>,
    pub device: CUdevice,
    pub stack_limit: usize,
    /// Unlike its handle, this is never used again.
    pub id: u64,
    /// For a green context, the primary one that it is a part of.
    pub parent: Option<ContextHandle>,
    /// The library kernels that have been loaded into it.
    pub kernels: HashSet<usize>,
}

pub struct Stream {
    pub context: ContextHandle,
    pub device: CUdevice,
    pub kind: Kind,
    pub capture: Option<Capture>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Its work follows all earlier work on the context's blocking streams.
    Legacy,
    /// Its work follows all earlier work on the legacy stream. Each thread's own is of this kind.
    Blocking,
    NonBlocking,
}

#[derive(Clone, Copy)]
pub struct Capture {
    pub id: u64,
    pub mode: c_uint,
    pub thread: ThreadNumber,
}

pub struct Allocation {
    pub len: usize,
    /// A stream-ordered one belongs to none.
    pub context: Option<ContextHandle>,
}

#[derive(Default)]
pub struct Thread {
    /// The last is current.
    pub contexts: Vec<ContextHandle>,
    pub capture_mode: c_uint,
}

/// Unlike a `ThreadId`, it can be had while the thread exits, which is when some buffers drop.
pub type ThreadNumber = usize;

impl Driver {
    /// Makes the calls other than `cuInit` work.
    pub fn start() {
        DRIVER.get_or_init(|| {
            let machine = HostCard::new(CARD);
            for _ in 1..device_count() {
                machine.add_peer(CARD).expect("there are few devices");
            }
            let card = machine.backend(MemoryKind::Device);
            card.create(OVERHEAD, Purpose::General).expect("the card is empty");
            Mutex::new(Self {
                card,
                pinned: machine.backend(MemoryKind::Pinned),
                contexts: HashMap::new(),
                primary_users: HashMap::new(),
                streams: HashMap::new(),
                event_owners: HashMap::new(),
                allocations: BTreeMap::new(),
                mempools: HashMap::new(),
                bad_handles: 0,
                creations: 0,
                spoilt: HashSet::new(),
                spoilt_at: HashSet::new(),
                graphs: Slab::new(),
                shared_card: SharedCard::join(),
                threads: Vec::new(),
                serial: 0,
            })
        });
    }

    pub fn card_of(&self, device: CUdevice) -> Host {
        Host { ordinal: device.unsigned_abs(), ..self.card.clone() }
    }

    /// `None` if no other process can have the device.
    pub fn shared(&self, device: CUdevice) -> Option<&SharedCard> {
        self.shared_card.as_ref().filter(|_| device == 0)
    }

    /// The memory that `maker` draws on, less what other processes have of it.
    pub fn memory_of(&self, maker: &Host) -> Outcome<MemoryInfo> {
        let MemoryInfo { free, total } = maker.memory_info()?;
        let shared = self.shared(maker.ordinal as CUdevice);
        let shared = shared.filter(|_| maker.kind == MemoryKind::Device);
        Ok(MemoryInfo {
            free: free.saturating_sub(shared.map_or(0, SharedCard::used_by_others)),
            total,
        })
    }

    /// Fails if other processes have the memory that `len` more bytes would need.
    pub fn check_others_leave(&self, maker: &Host, len: usize) -> Outcome {
        let has_room = self.shared_card.is_none() || len <= self.memory_of(maker)?.free;
        require(has_room, Code::OUT_OF_MEMORY)
    }

    pub fn thread_number(&mut self) -> ThreadNumber {
        thread_local!(static NUMBER: Cell<Option<ThreadNumber>> = const { Cell::new(None) });
        NUMBER.get().unwrap_or_else(|| {
            let number = self.threads.len();
            self.threads.push(Thread::default());
            NUMBER.set(Some(number));
            number
        })
    }

    pub fn thread(&mut self) -> &mut Thread {
        let number = self.thread_number();
        &mut self.threads[number]
    }

    /// The calling thread's context, which must be alive.
    pub fn current(&mut self) -> Outcome<ContextHandle> {
        let handle = *self.thread().contexts.last().ok_or(Code::INVALID_CONTEXT)?;
        self.context(handle).map(|_| handle)
    }

    pub fn context(&mut self, handle: ContextHandle) -> Outcome<&mut Context> {
        self.contexts.get_mut(&handle).ok_or(Code::INVALID_CONTEXT)
    }

    pub fn current_device(&mut self) -> Outcome<CUdevice> {
        let context = self.current()?;
        Ok(self.context(context)?.device)
    }

    /// A number above 0 that it has not given before.
    pub fn fresh_number(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }
}

/// Where a call puts a result. The pointer may be null.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) -> Outcome {
        self.0.map(|place| _ = place.write(value)).ok_or(Code::INVALID_VALUE)
    }

    pub fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    pub fn set_if_wanted(self, value: T) {
        let _ = self.set(value);
    }
}

/// Runs one call. They take turns, and none blocks: a wait runs the work that it waits for.
pub fn serve(call: impl FnOnce(&mut Driver) -> Outcome) -> CUresult {
    let Some(driver) = DRIVER.get() else { return CUresult::NOT_INITIALIZED };
    let driver = &mut *driver.lock().unpoisoned();
    let outcome = call(driver);
    if let Some(shared) = driver.shared(0) {
        shared.publish(HostCard(driver.card.clone()).in_use());
    }
    driver.bad_handles += usize::from(outcome == Err(Code::INVALID_HANDLE));
    outcome.map_or_else(result_of, |()| CUresult::SUCCESS)
}

/// Defines methods of [`Driver`], and exports for each a C function of the same name that calls it
/// through [`serve`]. Both are unsafe: they ask of their caller what the driver API says.
macro_rules! export {
    ($(
        $(#[$doc:meta])*
        fn $name:ident(&mut $self:ident $(, $argument:ident: $type:ty)* $(,)?)
            -> $out:ty $body:block
    )*) => {$(
        #[allow(clippy::too_many_arguments)]
        impl Driver {
            $(#[$doc])*
            unsafe fn $name(&mut $self $(, $argument: $type)*) -> $out $body
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> vmpool_sys::CUresult {
            // SAFETY: passed on to the caller.
            $crate::driver::serve(|driver| unsafe { driver.$name($($argument),*) })
        }
    )*};
}
pub(crate) use export;

/// A code shows its number only through an error.
fn result_of(code: Code) -> CUresult {
    let error = Error::driver(Call::Query, code);
    CUresult(error.driver_call().expect("it is a driver's error").1)
}

pub fn device_count() -> c_int {
    static COUNT: LazyLock<Option<c_int>> =
        LazyLock::new(|| env::var("IMITATION_DEVICES").ok()?.parse().ok());
    COUNT.unwrap_or(1)
}

pub fn lacks(feature: &str) -> bool {
    static LIST: LazyLock<String> =
        LazyLock::new(|| env::var("IMITATION_LACKS").unwrap_or_default());
    LIST.split(',').any(|it| it == feature)
}

pub fn check_device(device: CUdevice) -> Outcome {
    require((0..device_count()).contains(&device), Code::INVALID_DEVICE)
}

pub fn require(condition: bool, otherwise: Code) -> Outcome {
    if condition { Ok(()) } else { Err(otherwise) }
}
