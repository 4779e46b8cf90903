//! A pool that opens its device at first need, with the figures that C keeps for it.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::iter::successors;
use std::sync::Mutex;

use once_cell::sync::OnceCell;
use vmpool::{OutOfMemoryHook, Pool, Sleep};
use vmpool_lock::sync::Unpoisoned;

use crate::put_off::PutOff;
use crate::status::vmpool_status::VMPOOL_INVALID_ARGUMENT;
use crate::status::{Failure, Outcome, PROCESS};
use crate::tag::Name;
use crate::usage::Usage;

/// What a `vmpool_pool` dereferences to. The header describes the methods that have a C function.
pub struct LazyPool {
    /// It is told how many pools have come before.
    build: Box<dyn Fn(usize) -> vmpool::Result<Pool> + Send + Sync>,
    first: Life,
    /// Those that a pool after a reset is opened to as well.
    peers: Mutex<BTreeSet<u32>>,
    /// The one that it was made with, or zero for none.
    first_limit: usize,
    pub usage: Usage,
    pub put_off: PutOff,
}

/// The pool from one reset of its context to the next.
#[derive(Default)]
struct Life {
    pool: OnceCell<Pool>,
    /// Gives the pool what the earlier ones have cached.
    hook: OnceCell<OutOfMemoryHook>,
    /// Set at the reset.
    next: OnceCell<Box<Life>>,
}

impl LazyPool {
    pub(crate) fn new(
        limit: usize,
        build: impl Fn(usize) -> vmpool::Result<Pool> + Send + Sync + 'static,
    ) -> Self {
        let (first, peers, usage, put_off) = Default::default();
        let build = Box::new(build);
        Self { build, first, peers, first_limit: limit, usage, put_off }
    }

    pub fn open(&self) -> Outcome<&Pool> {
        let life = self.life();
        life.pool.get_or_try_init(|| {
            PROCESS.claim();
            let earlier = Vec::from_iter(self.all().cloned());
            let pool = (self.build)(earlier.len())?;
            if let Some(last) = earlier.last() {
                last.limit().map(|bytes| pool.set_limit(bytes)).transpose()?;
                self.peers.lock().unpoisoned().iter().try_for_each(|&it| pool.allow_peer(it))?;
                life.hook.get_or_init(|| pool.on_out_of_memory(move |_| trim_ended(&earlier)));
            }
            Ok(pool)
        })
    }

    pub fn allow_peer(&self, device: u32) -> Outcome {
        self.open()?.allow_peer(device)?;
        self.peers.lock().unpoisoned().insert(device);
        Ok(())
    }

    pub fn opened(&self) -> Option<&Pool> {
        self.life().pool.get()
    }

    /// Those from before a reset too, whose last blocks may have been freed since.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Pool> {
        self.lives().filter_map(|life| life.pool.get())
    }

    /// Parts the pool from its context, which is about to be reset. The next need opens a new one.
    pub(crate) fn end_context(&self) {
        let life = self.life();
        if let Some(pool) = life.pool.get() {
            self.put_off.forget();
            // It waits, since every fence counts as passed once the pool is parted.
            _ = pool.trim();
            pool.context_ender()();
            // In a context that has had a fault, the fences have only failed so far.
            _ = pool.try_trim();
            life.next.get_or_init(Box::default);
        }
    }

    fn ended(&self) -> impl Iterator<Item = &Pool> {
        self.lives().filter(|life| life.next.get().is_some()).filter_map(|life| life.pool.get())
    }

    fn lives(&self) -> impl Iterator<Item = &Life> {
        successors(Some(&self.first), |life| life.next.get().map(Box::as_ref))
    }

    fn life(&self) -> &Life {
        self.lives().last().unwrap_or(&self.first)
    }

    /// Runs an `action` that means nothing to a pool whose device is still untouched.
    pub fn if_open<T>(&self, action: impl FnOnce(&Pool) -> vmpool::Result<T>) -> Outcome {
        self.opened().map(action).transpose()?;
        Ok(())
    }

    pub fn trim(&self) -> Outcome {
        self.put_off.supersede();
        trim_ended(self.ended());
        self.if_open(Pool::trim)
    }

    /// Trims now, or later if the last calls from `place`, a hash of the stack, proved needless.
    pub fn request_trim(&'static self, place: u64) -> Outcome {
        trim_ended(self.ended());
        self.if_open(|pool| self.put_off.request(pool, &self.usage, place))
    }

    /// As it is now, or zero for none. Another process may have set it.
    pub(crate) fn limit(&self) -> usize {
        self.all().last().map_or(self.first_limit, |pool| pool.limit().unwrap_or(0))
    }

    pub fn set_limit(&self, bytes: usize) -> Outcome {
        Ok(self.open()?.set_limit(if bytes == 0 { usize::MAX } else { bytes })?)
    }

    pub fn reset_peaks(&self) -> Outcome {
        self.put_off.notice();
        self.usage.reset_peak();
        self.opened().map(Pool::reset_peak);
        Ok(())
    }

    pub fn report(&self) -> Outcome<String> {
        self.put_off.notice();
        let pool = self.open()?;
        let tags = pool.tags().into_iter().map(|tag| format!("\n{tag}"));
        Ok([pool.report()?.to_string()].into_iter().chain(tags).collect())
    }

    /// With no tag, it is for the whole pool, as are the next two.
    ///
    /// # Safety
    /// As for `vmpool_sleep_tag`.
    pub unsafe fn sleep(
        &self,
        tag: Option<&CStr>,
        keep_contents: bool,
        keep_backup: bool,
    ) -> Outcome {
        let contents = match (keep_contents, keep_backup) {
            (true, false) => Sleep::KeepContents,
            (true, true) => Sleep::KeepContentsAndBackup,
            (false, false) => Sleep::DiscardContents,
            (false, true) => {
                let message = "there is no backup to keep unless the contents are kept";
                return Err(Failure::new(VMPOOL_INVALID_ARGUMENT, message));
            }
        };
        let (tag, pool) = (tag.map(Name::known).transpose()?, self.open()?);
        self.put_off.notice();
        match tag {
            // SAFETY: passed on to the caller.
            Some(name) => unsafe { pool.tag(name.text)?.sleep(contents) },
            // SAFETY: as above.
            None => unsafe { pool.sleep(contents) },
        }?;
        Ok(())
    }

    pub fn wake(&self, tag: Option<&CStr>) -> Outcome {
        match tag.map(Name::known).transpose()? {
            Some(name) => self.if_open(|pool| pool.tag(name.text)?.wake()),
            None => self.if_open(Pool::wake),
        }
    }

    pub fn is_asleep(&self, tag: Option<&CStr>) -> Outcome<bool> {
        Ok(match (tag.map(Name::known).transpose()?, self.opened()) {
            (_, None) => false,
            (Some(name), Some(pool)) => pool.tag(name.text)?.is_asleep(),
            (None, Some(pool)) => pool.is_asleep(),
        })
    }
}

/// Says whether the driver got anything back.
fn trim_ended<'a>(pools: impl IntoIterator<Item = &'a Pool>) -> bool {
    pools.into_iter().filter(|pool| pool.trim().is_ok_and(|bytes| bytes > 0)).count() > 0
}
