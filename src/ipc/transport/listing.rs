//! Puts a block on offer, and takes it off again.

use std::io;
use std::sync::Arc;

use super::descriptor::check_process;
use super::listener;
use super::offer::{OFFERS, Offer};
use super::ticket::{Ticket, random_name};
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Unpoisoned;

/// While it lives, its ticket gets the offer. Importers keep what they have beyond that.
pub(crate) struct Listing(Ticket);

impl Listing {
    pub fn new(offer: Arc<dyn Offer>) -> Result<Self> {
        check_process()?;
        let failed =
            |why: io::Error| Error::new(ErrorKind::Io, format!("cannot serve importers: {why}"));
        let exporter = listener::start().map_err(failed)?;
        let token = random_name().map_err(failed)?;
        OFFERS.lock().unpoisoned().insert(token, offer);
        Ok(Self(Ticket { exporter, token }))
    }

    pub fn ticket(&self) -> Ticket {
        self.0
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if check_process().is_ok() {
            let _offer = OFFERS.lock().unpoisoned().remove(&self.0.token);
        }
    }
}
