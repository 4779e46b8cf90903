//! Carries chunks between processes, over Unix sockets. It knows nothing of the heap.
//!
//! The exporter makes a [`Listing`] of an [`Offer`], and its one listener thread gets a [`Loan`] from
//! that for whoever shows the [`Ticket`]. The importer asks through its connection, and maps what comes as
//! an [`Imported`].

mod connection;
mod descriptor;
mod imported;
mod listener;
mod listing;
mod message;
mod offer;
mod socket;
mod ticket;

pub(crate) use self::imported::Imported;
pub(crate) use self::listing::Listing;
pub(crate) use self::offer::{Loan, Offer, check_support};

pub use self::ticket::Ticket;
