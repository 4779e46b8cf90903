//! Puts a pool's sign up, and takes it down again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{io, process};

use super::descriptor::check_process;
use super::listener;
use super::service::{SERVICES, Service};
use super::sign::Sign;
use super::socket::Socket;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Unpoisoned;

/// While it lives, others can find the sign and call its service.
pub(crate) struct Posting {
    pub sign: Sign,
    _address: Socket,
}

impl Posting {
    pub fn new(card: u128, shares: bool, service: Arc<dyn Service>) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        check_process()?;
        let failed = |why: io::Error| {
            Error::new(ErrorKind::Io, format!("cannot listen to other processes: {why}"))
        };
        let (door, number) = (listener::start().map_err(failed)?, COUNT.fetch_add(1, Relaxed));
        let sign = Sign { process: process::id(), number, card, shares, door };
        // Whoever sees the sign at once waits for this lock.
        let mut services = SERVICES.lock().unpoisoned();
        let address = Socket::bind(&sign.to_string()).map_err(failed)?;
        services.insert(sign.key(), service);
        Ok(Self { sign, _address: address })
    }
}

impl Drop for Posting {
    fn drop(&mut self) {
        if check_process().is_ok() {
            let _service = SERVICES.lock().unpoisoned().remove(&self.sign.key());
        }
    }
}
