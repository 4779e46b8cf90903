//! A buffer that fails the model if another has its memory, and that tells how it came and went.

use std::cell::RefCell;
use std::collections::BTreeMap;

use loom::cell::Cell;
use vmpool_lock::cost::Cost;
use vmpool_lock::sync::STREAK;
use vmpool_on_loom::{DeviceBuffer, Stream};

/// The size of a block from a list. A first slab has two.
pub const SMALL: usize = 8 << 10;

/// The size of a block from a local heap.
pub const LARGE: usize = 512 << 10;

thread_local! {
    /// Whether each small block's worth of memory is in use. loom's threads all share this. Its
    /// cells also fail a model in which one use of the memory does not happen before the next.
    static IN_USE: RefCell<BTreeMap<u64, Cell<bool>>> = RefCell::default();
}

/// Starts an execution.
pub fn forget_all() {
    IN_USE.take();
}

/// The way that an allocation or a free went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Way {
    /// Under a bias, to the thread's own stack or to the local heap.
    Bypass,
    SharedStack,
    LoanLock,
    HeapLock,
}

impl Way {
    fn of(bytes: usize, cost: Cost) -> Self {
        match cost {
            Cost { locks: 0, swaps: 0 } => Self::Bypass,
            Cost { locks: 0, .. } => Self::SharedStack,
            Cost { locks: 1, .. } if bytes == LARGE => Self::LoanLock,
            _ => Self::HeapLock,
        }
    }
}

pub struct Block {
    buffer: DeviceBuffer<u8>,
    pub came_by: Way,
}

impl Block {
    pub fn new(stream: &Stream, bytes: usize) -> Self {
        let (buffer, cost) = Cost::of(|| stream.alloc(bytes).unwrap());
        let block = Self { buffer, came_by: Way::of(bytes, cost) };
        block.set_in_use(true);
        block
    }

    /// A large block, on a stream that has its local heap and favours nobody.
    pub fn on_loan(stream: &Stream) -> Self {
        let block = Self::new(stream, LARGE);
        Self::new(stream, LARGE).free();
        // Another thread's turn at the lock ends this one's streak.
        let stream = stream.clone();
        let turn = loom::thread::spawn(move || Self::new(&stream, LARGE).free());
        assert_eq!(turn.join().unwrap(), Way::LoanLock);
        block
    }

    /// A large block, on a stream that has its local heap and favours this thread.
    pub fn in_favour(stream: &Stream) -> Self {
        (0..STREAK).for_each(|_| _ = Self::new(stream, LARGE).free());
        let block = Self::new(stream, LARGE);
        assert_eq!(block.came_by, Way::Bypass);
        block
    }

    /// The handle that the state does not count.
    pub fn stream(&self) -> &Stream {
        self.buffer.stream()
    }

    pub fn free(self) -> Way {
        self.set_in_use(false);
        let bytes = self.buffer.len();
        Way::of(bytes, Cost::of(|| drop(self)).1)
    }

    fn set_in_use(&self, is_in_use: bool) {
        let start = self.buffer.address();
        for address in (start..start + self.buffer.len() as u64).step_by(SMALL) {
            let was =
                IN_USE.with_borrow_mut(|it| it.entry(address).or_default().replace(is_in_use));
            assert_ne!(was, is_in_use, "one block was handed out twice");
        }
    }
}
