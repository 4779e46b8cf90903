//! The name of an exported block.

use std::{fmt, io};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Error, Result};

const MAGIC: [u8; 7] = *b"vmpool\0";

/// Of the ticket and of the messages alike.
const VERSION: u8 = 1;

/// Random bytes that name a process's socket, or a block.
pub(super) type Name = [u8; 16];

pub(super) fn random_name() -> io::Result<Name> {
    let mut name = Name::default();
    // The kernel never cuts so short a read.
    rustix::io::retry_on_intr(|| getrandom(&mut name, GetRandomFlags::empty()))?;
    Ok(name)
}

/// Names an [exported](crate::DeviceBuffer::export) buffer. Send its bytes to the importer by any
/// means. Equal tickets are of one buffer, and none is ever used for another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(super) exporter: Name,
    pub(super) token: Name,
}

impl Ticket {
    /// The ticket as plain bytes.
    pub fn to_bytes(&self) -> [u8; 64] {
        let mut bytes = [0; 64];
        bytes[..40]
            .copy_from_slice(&[&MAGIC[..], &[VERSION], &self.exporter, &self.token].concat());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave, and refuses any other bytes.
    pub fn from_bytes(bytes: &[u8; 64]) -> Result<Self> {
        let name_at = |start: usize| std::array::from_fn(|index| bytes[start + index]);
        let (ticket, version) = (Self { exporter: name_at(8), token: name_at(24) }, bytes[7]);
        if ticket.to_bytes() == *bytes {
            Ok(ticket)
        } else if bytes.starts_with(&MAGIC) && version != VERSION {
            Err(Error::invalid(format_args!(
                "the ticket is of version {version}, and this vmpool reads version {VERSION}"
            )))
        } else {
            Err(Error::invalid("these bytes are not a vmpool ticket"))
        }
    }
}

/// The token stays out of logs.
impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").finish_non_exhaustive()
    }
}
