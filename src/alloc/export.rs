//! Offers a block to other processes, which map the whole of its chunks.

use super::block::Block;
use crate::driver::Pattern;
use crate::error::Result;
use crate::ipc::{self, Export, Ticket};
use crate::span::Span;
use crate::stream::RawStream;

/// What an importer may reach beside the exported bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Beside {
    Zeros,
    Neighbours,
}

impl Block {
    /// Offers the first `len` bytes to other processes, if the block is not on offer yet.
    pub fn export(&self, len: usize, beside: Beside) -> Result<Ticket> {
        let (shared, bytes) = (&self.state().shared, Span { start: self.address, len });
        shared.born.check()?;
        self.uses.check_refusal().and(self.state().check_awake())?;
        let mut slot = self.uses.export();
        let clears = beside == Beside::Zeros && !slot.as_ref().is_some_and(|it| it.is_cleared);
        if clears {
            let slack = ipc::slack(&shared.heap.lock(), bytes, self.bytes)?;
            self.clear(slack)?;
        }
        let export = match &mut *slot {
            Some(export) => export,
            None => slot.insert(Export::new(&shared.heap, bytes, self.state().tag.clone())?),
        };
        export.is_cleared |= clears;
        Ok(export.ticket)
    }

    /// Fills `slack` with zeros, and waits for that.
    fn clear(&self, slack: Span) -> Result<()> {
        if slack.len == 0 {
            return Ok(());
        }
        let (stream, shared) = (self.stream(), &self.state().shared);
        // SAFETY: the slack is this block's alone, and the fill is waited for or comes before its free.
        let fill = |on: &RawStream| unsafe { on.fill(slack, Pattern::U8(0), shared.fill_step()) };
        let fill = |on: &RawStream| self.state().unless_asleep(|| fill(on))?;
        if slack.start >= self.address + self.bytes {
            // No work has ever touched it, so the export need not wait for the block's stream.
            let aside = RawStream::create(&shared.device)?;
            return fill(&aside).and(aside.synchronize_before_unmapping());
        }
        // It was a vector's spare capacity, to which queued work may still write.
        let raw = &stream.state().raw;
        raw.refuse_in_capture("export a buffer that has spare capacity")?;
        self.uses.wait_on_gpu(stream)?;
        fill(raw).and_then(|()| stream.synchronize())
    }
}
