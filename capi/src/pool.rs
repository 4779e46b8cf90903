//! A pool that opens its device at first need, with the figures that C keeps for it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use once_cell::sync::OnceCell;
use vmpool::Pool;

use crate::options::Settings;
use crate::put_off::PutOff;
use crate::status::{PROCESS, Result};
use crate::usage::Usage;

pub(crate) struct LazyPool {
    pub(crate) settings: Settings,
    /// As it is now, or zero for none.
    pub(crate) limit: AtomicUsize,
    pool: OnceCell<Pool>,
    pub(crate) usage: Arc<Usage>,
    pub(crate) put_off: Arc<PutOff>,
}

impl LazyPool {
    pub(crate) fn new(settings: Settings) -> Self {
        let (limit, usage) = (AtomicUsize::new(settings.limit), Arc::<Usage>::default());
        let put_off = PutOff::new(Arc::clone(&usage));
        Self { settings, limit, pool: OnceCell::new(), usage, put_off }
    }

    pub(crate) fn already_open(pool: Pool) -> Self {
        PROCESS.claim();
        Self { pool: OnceCell::with_value(pool), ..Self::new(Settings::default()) }
    }

    pub(crate) fn open(&self) -> Result<&Pool> {
        self.pool.get_or_try_init(|| {
            PROCESS.claim();
            Ok(self.settings.build()?)
        })
    }

    pub(crate) fn opened(&self) -> Option<&Pool> {
        self.pool.get()
    }
}
