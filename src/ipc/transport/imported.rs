//! Fetches a block's chunks from its exporter, and maps them side by side.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use vmpool_sys::CUresult;

use super::connection::Lease;
use super::descriptor::check_process;
use super::message::{Answer, Layout};
use super::offer::{check_support, is_host};
use super::ticket::Ticket;
use crate::driver::{Call, Chunk, Device, PageTable, Source, open};
use crate::error::{Error, ErrorKind, Result};
use crate::span::Span;
use crate::tuning::EXPORTER_TIMEOUT;

/// Dropping it waits for no work.
pub(crate) struct Imported {
    block: Span,
    /// All of its chunks.
    whole: Span,
    pub device: Arc<Device>,
    pages: PageTable,
    /// Dropped once nothing is mapped.
    _lease: Lease,
}

impl Imported {
    pub fn new(device: &Arc<Device>, ticket: &Ticket) -> Result<Self> {
        check_process()?;
        check_support(device)?;
        let lease = Lease::new(ticket).map_err(explain)?;
        let (layout, chunks) = fetch_all(device, &lease)?;

        let mut pages = PageTable::new(device);
        let whole = pages.reserve(layout.total, device.backend().granule())?;
        let mut end = whole.start;
        let items = chunks.into_iter().map(|chunk| {
            end += chunk.len;
            (Span { start: end - chunk.len, len: chunk.len }, Source::Existing(chunk))
        });
        pages.insert(pages.batch(items).run()?);
        let (block, device) = (layout.block.moved(0, whole.start), Arc::clone(device));
        Ok(Self { block, whole, device, pages, _lease: lease })
    }

    pub fn block(&self) -> Span {
        self.block
    }

    pub fn open_to(&self, peers: &[u32]) -> Result<()> {
        open(&self.device, self.whole, self.pages.all().count(), peers)
    }
}

/// The chunks, which are as long together as the layout says.
fn fetch_all(device: &Arc<Device>, lease: &Lease) -> Result<(Layout, Vec<Arc<Chunk>>)> {
    let (mut chunks, mut len) = (Vec::new(), 0_usize);
    loop {
        let (layout, more) = fetch(device, lease, chunks.len())?;
        len = more.iter().fold(len, |len, chunk| len.saturating_add(chunk.len));
        chunks.extend(more);
        if len == layout.total {
            return Ok((layout, chunks));
        } else if len > layout.total {
            return Err(explain(io::ErrorKind::InvalidData.into()));
        }
    }
}

/// One answer's chunks. Their descriptors are closed when it returns.
fn fetch(device: &Arc<Device>, lease: &Lease, first: usize) -> Result<(Layout, Vec<Arc<Chunk>>)> {
    let (answer, files) = lease.ask(first).map_err(explain)?;
    match answer {
        Answer::Chunks(layout, _) if layout.is_host != is_host(device) => {
            Err(Error::invalid("a host card and a GPU cannot share a block"))
        }
        Answer::Chunks(_, stretches) if stretches.len() != files.len() => {
            Err(Error::new(ErrorKind::Io, "cannot import: this process has too many open files"))
        }
        Answer::Chunks(layout, stretches) => {
            let pairs = files.iter().zip(stretches);
            let chunks = pairs.map(|(file, stretch)| Chunk::import(device, file.as_fd(), stretch));
            Ok((layout, chunks.collect::<Result<_>>()?))
        }
        Answer::Gone => Err(Error::new(ErrorKind::Gone, "the ticket's block has been freed")),
        Answer::Asleep => {
            let message = "the ticket's block is asleep: its exporter must wake it first";
            Err(Error::new(ErrorKind::Asleep, message))
        }
        Answer::DriverFailed(code) => {
            let meaning = format!("{}, in the exporting process", CUresult(code));
            Err(Error::failed_call(Call::Export.name(), code, meaning))
        }
        Answer::SystemFailed(errno) => {
            let why = io::Error::from_raw_os_error(errno);
            Err(Error::new(ErrorKind::Io, format!("the exporting process could not answer: {why}")))
        }
    }
}

fn explain(why: io::Error) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, TimedOut};
    match why.kind() {
        ConnectionRefused | ConnectionReset | BrokenPipe => Error::new(
            ErrorKind::Gone,
            "the exporting process has ended, or is in another network namespace",
        ),
        TimedOut => {
            let message =
                format!("the exporting process did not answer within {EXPORTER_TIMEOUT:?}");
            Error::new(ErrorKind::Io, message)
        }
        _ => Error::new(ErrorKind::Io, format!("cannot talk to the exporting process: {why}")),
    }
}
