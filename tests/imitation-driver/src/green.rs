//! Green contexts, and the events that span a whole context.

use vmpool_sys::{CUdevice, CUstream};

use crate::backend::{Backend, Code, Outcome, StreamHandle};
use crate::context::primary;
use crate::driver::{ContextHandle, Driver, Kind, Out, export, lacks, require};

impl Driver {
    /// The streams that a call on a whole context concerns. It ruins their captures.
    fn whole_context(&mut self, context: ContextHandle) -> Outcome<Vec<StreamHandle>> {
        require(!lacks("context-events"), Code::NOT_SUPPORTED)?;
        let streams = self.streams_within(context);
        let mut capturing = streams.iter().filter(|stream| self.streams[stream].capture.is_some());
        capturing.try_for_each(|&stream| self.wait_for(stream)).map(|()| streams)
    }
}

export!(
    /// Stands for the calls that make a green context and convert it. It becomes current.
    fn imitation_push_green_context(&mut self, device: CUdevice) -> Outcome {
        let handle = self.create_context(device)?;
        self.context(handle).map(|green| green.parent = Some(primary(device)))
    }

    fn cuStreamGetGreenCtx(&mut self, stream: CUstream, green: Out<ContextHandle>) -> Outcome {
        let stream = self.stream(stream)?;
        let context = self.streams[&stream].context;
        green.set(self.context(context)?.parent.map_or(0, |_| context))
    }

    fn cuCtxRecordEvent(&mut self, context: ContextHandle, event: usize) -> Outcome {
        let (event, streams) = (self.event(event)?, self.whole_context(context)?);
        let last = self.create_stream(Kind::NonBlocking)?;
        streams.into_iter().try_for_each(|stream| self.follow(last, stream))?;
        // SAFETY: both handles are live.
        unsafe { self.card_for(last).record(event, last) }.and(self.destroy_stream(last))
    }

    fn cuCtxWaitEvent(&mut self, context: ContextHandle, event: usize) -> Outcome {
        let (event, streams) = (self.event(event)?, self.whole_context(context)?);
        // SAFETY: the event and the streams were just found live.
        streams.into_iter().try_for_each(|it| unsafe { self.card_for(it).wait_event(it, event) })
    }
);
