//! Carries chunks and orders between processes, over Unix sockets. It knows nothing of the heap.
//!
//! The exporter makes a [`Listing`] of an [`Offer`], and its one listener thread gets a [`Loan`] from
//! that for whoever shows the [`Ticket`]. The importer asks through its connection, and maps what comes as
//! an [`Imported`].
//!
//! A pool that takes orders makes a [`Posting`] of a [`Service`]. Others find its [`Sign`] and send an
//! [`Errand`] to the same listener.

mod connection;
mod descriptor;
mod errand;
mod imported;
mod listener;
mod listing;
mod message;
mod offer;
mod posting;
mod service;
mod sign;
mod socket;
mod ticket;

pub(crate) use self::errand::Errand;
pub(crate) use self::imported::Imported;
pub(crate) use self::listing::Listing;
pub(crate) use self::offer::{Loan, Offer, check_support};
pub(crate) use self::posting::Posting;
pub(crate) use self::service::Service;
pub(crate) use self::sign::Sign;

pub use self::ticket::Ticket;
