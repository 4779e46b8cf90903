//! A share of the pool, set aside for work that must not run out midway.

use std::thread;
use std::time::{Duration, Instant};

use crate::alloc::{Shape, Stream};
use crate::error::{Result, Shortage};
use crate::stream::Role;
use crate::tuning::RESERVATION_POLLS;

/// Memory that only one piece of work can use. Made by [`Stream::reserve`].
///
/// It is real memory and not just a share of the limit, so neither the pool's other users nor
/// another process can take it. Allocate through [`stream`](Self::stream): each block is charged
/// its size rounded up to 256 bytes, and its free is credited back, on whatever thread it happens.
///
/// What is unused returns to the pool when this value and every clone of its stream are gone.
///
/// - A vector is charged its capacity, and bytes that forks share are charged once. Its first size,
///   like that of `reserve_exact`, is an exact block, unless that size is whole granules. When it
///   grows past 1 MiB it is copied once, and charged both capacities for that moment. From then on
///   it grows by mapping granules.
/// - [`with_max_capacity`](crate::DeviceVec::with_max_capacity) takes its maximum at once if that
///   much remains, and otherwise grows by mapping.
/// - An arena made on the reservation's stream is charged its segments for every stream. Any other
///   arena is charged the segments that `alloc_on` takes for the reservation's stream.
/// - `alloc_dedicated`, and any allocation in a capture scope, is refused.
///
/// Free fragments smaller than a granule cannot be remapped. They can make a block draw on the rest
/// of the pool, and fail if the pool is full. What was drawn goes back once it is freed and others
/// need it.
///
/// ```
/// # use vmpool::{ErrorKind, Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let query = pool.stream().reserve(8 << 20)?;
/// let table = query.stream().alloc::<u8>(6 << 20)?;
/// assert_eq!(query.remaining(), 2 << 20);
/// assert_eq!(table.try_clone().unwrap_err().kind(), ErrorKind::ReservationSpent);
/// # Ok::<(), vmpool::Error>(())
/// ```
#[derive(Debug)]
pub struct Reservation {
    stream: Stream,
    size: usize,
}

impl Stream {
    /// Sets `bytes` aside for work on this stream, or fails now if the pool cannot.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let (shape, state) = (Shape::of::<u8>(bytes, 1)?, self.state());
        let role = Role::Reservation { parent: self.base().state().owner };
        let stream = self.open_child(&mut state.shared.heap.enter()?, role, state.tag.as_ref());
        Ok(Reservation { size: stream.stock(shape)?, stream })
    }

    /// As [`reserve`](Self::reserve), but waits up to `timeout` for others to free enough, and then
    /// gives the last out-of-memory error. More than the pool could ever hold fails at once.
    ///
    /// It holds nothing while it waits, and tries again at least every 10 ms. Waiters form no
    /// queue, so a small one can overtake a large one. A try that is waiting for the GPU or for a
    /// [callback](crate::Pool::on_out_of_memory) is not cut short.
    pub fn reserve_timeout(&self, bytes: usize, timeout: Duration) -> Result<Reservation> {
        let (start, (mut pause, longest)) = (Instant::now(), RESERVATION_POLLS);
        loop {
            let outcome = self.reserve(bytes);
            let shortage = outcome.as_ref().err().and_then(|error| error.shortage());
            let left = timeout.saturating_sub(start.elapsed());
            if left.is_zero() || !shortage.is_some_and(Shortage::could_fit_later) {
                return outcome;
            }
            thread::sleep(pause.min(left));
            pause = longest.min(2 * pause);
        }
    }
}

impl Reservation {
    /// The reserving stream, in a form whose buffers, vectors and arenas are charged here.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The bytes set aside.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes not yet charged to a block.
    pub fn remaining(&self) -> usize {
        let state = self.stream.state();
        state.shared.heap.enter().map_or(0, |mut heap| heap.streams.of(state.owner).allowance)
    }
}
