//! Streams, events and captures.
//!
//! A task runs when the next is queued or the host asks after any, and one behind a gate only when
//! the gate is opened or the host waits for it. That is the worst that a GPU may do, so memory that
//! is reused or unmapped too early is caught.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::thread::{self, ThreadId};

use super::super::{
    Address, Code, EventHandle, Outcome, Pattern, StreamHandle, StreamId, Transfer,
};
use super::space::Space;
use slab::Slab;

/// Handles below this name a device's default streams.
const FIRST_STREAM: usize = 16;

#[derive(Clone)]
pub enum Task {
    Gate(GateId),
    Wait(Point),
    Write { to: Address, bytes: Vec<u8> },
    Transfer(Transfer),
    Copy { to: Address, from: Address, len: usize },
    Fill { to: Address, len: usize, with: Pattern },
}

pub type GateId = u64;

/// The moment when a stream has finished its first `tasks` tasks.
#[derive(Clone, Copy)]
pub struct Point {
    stream: StreamId,
    tasks: u64,
}

#[derive(Clone, Copy)]
enum Event {
    Unrecorded,
    Recorded(Point),
    Captured,
}

#[derive(Default)]
struct Queue {
    device: u32,
    waiting: VecDeque<Task>,
    done: u64,
    /// What has been captured so far, or why the capture is ruined.
    capture: Option<Outcome<Vec<Task>>>,
    is_destroyed: bool,
}

#[derive(Default)]
pub struct Work {
    /// A slab, so that a handle's value is used again as the driver's is.
    handles: Slab<StreamId>,
    queues: BTreeMap<u64, Queue>,
    /// The keys of the queues that have tasks waiting.
    busy: BTreeSet<u64>,
    /// Each thread's default stream on each device. Its work takes turns with the legacy stream's.
    per_thread: HashMap<(ThreadId, u32), StreamId>,
    events: Slab<Event>,
    closed_gates: HashSet<GateId>,
    serial: u64,
    /// Set by work that touches memory which it cannot reach. Like the driver's, it never clears.
    fault: Option<Code>,
}

fn legacy(device: u32) -> StreamId {
    StreamId(u64::MAX - u64::from(device))
}

impl Work {
    pub fn check(&self) -> Outcome {
        self.fault.map_or(Ok(()), Err)
    }

    pub fn create_stream(&mut self, device: u32) -> StreamHandle {
        self.serial += 1;
        self.queues.insert(self.serial, Queue { device, ..Queue::default() });
        StreamHandle(FIRST_STREAM + self.handles.insert(StreamId(self.serial)))
    }

    pub fn destroy_stream(&mut self, stream: StreamHandle) -> Outcome {
        let slot = stream.0.checked_sub(FIRST_STREAM);
        let id = slot.and_then(|slot| self.handles.try_remove(slot));
        let id = id.ok_or(Code::INVALID_HANDLE)?;
        self.queue(id)?.is_destroyed = true;
        self.review(id.0);
        Ok(())
    }

    pub fn stream_id(&mut self, stream: StreamHandle, device: u32) -> Outcome<StreamId> {
        let Some(slot) = stream.0.checked_sub(FIRST_STREAM) else {
            let mut id = legacy(device);
            if stream == StreamHandle::PER_THREAD {
                self.serial += 1;
                let key = (thread::current().id(), device);
                id = *self.per_thread.entry(key).or_insert(StreamId(self.serial));
            }
            self.queues.entry(id.0).or_insert_with(|| Queue { device, ..Queue::default() });
            return Ok(id);
        };
        let id = *self.handles.get(slot).ok_or(Code::INVALID_HANDLE)?;
        if self.queue(id)?.device == device { Ok(id) } else { Err(Code::INVALID_CONTEXT) }
    }

    pub fn submit(&mut self, stream: StreamId, task: Task, space: &Space) -> Outcome {
        self.run(space);
        self.check()?;
        let queue = self.queue_in_turn(stream)?;
        match &mut queue.capture {
            None => queue.waiting.push_back(task),
            Some(Err(_)) => return Err(Code::STREAM_CAPTURE_INVALIDATED),
            Some(_) if matches!(task, Task::Wait(_)) => {
                return queue.ruin(Code::STREAM_CAPTURE_ISOLATION);
            }
            Some(Ok(captured)) => captured.push(task),
        }
        self.review(stream.0);
        Ok(())
    }

    pub fn synchronize_stream(&mut self, stream: StreamId, space: &Space) -> Outcome {
        let queue = self.queue_in_turn(stream)?;
        if queue.capture.is_some() {
            return queue.ruin(Code::STREAM_CAPTURE_UNSUPPORTED);
        }
        let end = queue.end(stream);
        self.force(end, space);
        self.check()
    }

    /// Fails unless the stream has finished its work.
    #[allow(dead_code, reason = "only the imitation driver asks")]
    pub fn query(&mut self, stream: StreamId, space: &Space) -> Outcome {
        self.run(space);
        if self.queue(stream)?.waiting.is_empty() { self.check() } else { Err(Code::NOT_READY) }
    }

    pub fn synchronize(&mut self, device: u32, space: &Space) -> Outcome {
        let on_device = self.queues.iter().filter(|(_, queue)| queue.device == device);
        for id in on_device.map(|(&id, _)| id).collect::<Vec<_>>() {
            if self.queues.contains_key(&id) {
                self.synchronize_stream(StreamId(id), space)?;
            }
        }
        self.check()
    }

    pub fn create_event(&mut self) -> EventHandle {
        EventHandle(self.events.insert(Event::Unrecorded))
    }

    pub fn destroy_event(&mut self, event: EventHandle) -> Outcome {
        self.events.try_remove(event.0).map(drop).ok_or(Code::INVALID_HANDLE)
    }

    pub fn record(&mut self, event: EventHandle, stream: StreamId) -> Outcome {
        self.check()?;
        let queue = self.queue_in_turn(stream)?;
        let state = if queue.capture.is_some() {
            Event::Captured
        } else {
            Event::Recorded(queue.end(stream))
        };
        *self.events.get_mut(event.0).ok_or(Code::INVALID_HANDLE)? = state;
        Ok(())
    }

    /// What `event` waits for. `None` if it was never recorded, which counts as passed.
    pub fn point(&self, event: EventHandle) -> Outcome<Option<Point>> {
        self.check()?;
        match self.events.get(event.0).ok_or(Code::INVALID_HANDLE)? {
            Event::Unrecorded => Ok(None),
            Event::Recorded(point) => Ok(Some(*point)),
            Event::Captured => Err(Code::CAPTURED_EVENT),
        }
    }

    pub fn has_reached(&self, point: Point) -> bool {
        self.queues.get(&point.stream.0).is_none_or(|queue| queue.done >= point.tasks)
    }

    /// Runs work until `point` is reached, opening only the gates that stand in its way.
    pub fn force(&mut self, point: Point, space: &Space) {
        self.run(space);
        while !self.has_reached(point) {
            match self.queues[&point.stream.0].waiting.front() {
                Some(&Task::Gate(gate)) => self.open_gate(gate, space),
                Some(&Task::Wait(earlier)) => self.force(earlier, space),
                _ => unreachable!("nothing else holds a task back"),
            }
        }
    }

    pub fn close_gate(&mut self, stream: StreamId, space: &Space) -> Outcome<GateId> {
        self.serial += 1;
        self.closed_gates.insert(self.serial);
        self.submit(stream, Task::Gate(self.serial), space).map(|()| self.serial)
    }

    pub fn is_closed(&self, gate: GateId) -> bool {
        self.closed_gates.contains(&gate)
    }

    pub fn open_gate(&mut self, gate: GateId, space: &Space) {
        self.closed_gates.remove(&gate);
        self.run(space);
    }

    pub fn is_capturing(&mut self, stream: StreamId) -> Outcome<bool> {
        let device = self.queue(stream)?.device;
        let implied = if stream == legacy(device) { self.partners(stream, device) } else { vec![] };
        Ok(implied.iter().chain([&stream]).any(|id| self.queues[&id.0].capture.is_some()))
    }

    /// For a call that ruins the stream's capture, if it is in one.
    pub fn forbid_in_capture(&mut self, stream: StreamId) -> Outcome {
        let queue = self.queue(stream)?;
        if queue.capture.is_some() { queue.ruin(Code::STREAM_CAPTURE_UNSUPPORTED) } else { Ok(()) }
    }

    pub fn begin_capture(&mut self, stream: StreamId) -> Outcome {
        if self.is_capturing(stream)? {
            return Err(Code::STREAM_CAPTURE_UNSUPPORTED);
        }
        self.queue(stream)?.capture = Some(Ok(Vec::new()));
        Ok(())
    }

    pub fn end_capture(&mut self, stream: StreamId) -> Outcome<Vec<Task>> {
        self.queue(stream)?.capture.take().ok_or(Code::INVALID_VALUE)?
    }

    /// The streams that `stream` takes turns with.
    fn partners(&self, stream: StreamId, device: u32) -> Vec<StreamId> {
        let mut per_thread =
            self.per_thread.iter().filter(|(key, _)| key.1 == device).map(|it| *it.1);
        if stream == legacy(device) {
            return per_thread.collect();
        }
        Vec::from_iter(per_thread.any(|id| id == stream).then_some(legacy(device)))
    }

    /// A stream's queue, which now waits for the work of its partners unless it is capturing.
    fn queue_in_turn(&mut self, stream: StreamId) -> Outcome<&mut Queue> {
        let device = self.queue(stream)?.device;
        let end = |id: StreamId| Some(self.queues.get(&id.0)?.end(id));
        let ends = self.partners(stream, device).into_iter().filter_map(end);
        let waits: Vec<_> = ends.filter(|&end| !self.has_reached(end)).map(Task::Wait).collect();
        let queue = self.queue(stream)?;
        if queue.capture.is_none() {
            queue.waiting.extend(waits);
        }
        self.review(stream.0);
        self.queue(stream)
    }

    /// Call after a change to a queue. It notes whether that is busy, and forgets one that has ended.
    fn review(&mut self, id: u64) {
        let Some(queue) = self.queues.get(&id) else { return };
        if !queue.waiting.is_empty() {
            self.busy.insert(id);
            return;
        }
        self.busy.remove(&id);
        if queue.is_destroyed {
            self.queues.remove(&id);
        }
    }

    fn queue(&mut self, stream: StreamId) -> Outcome<&mut Queue> {
        self.queues.get_mut(&stream.0).ok_or(Code::INVALID_HANDLE)
    }

    /// Runs every task that nothing holds back.
    pub fn run(&mut self, space: &Space) {
        while let Some(id) = self.runnable() {
            let Some(queue) = self.queues.get_mut(&id) else { return };
            let outcome = queue.waiting.pop_front().map(|task| task.run(space, queue.device));
            queue.done += 1;
            self.review(id);
            self.fault = self.fault.or(outcome.and_then(Result::err));
        }
    }

    fn runnable(&self) -> Option<u64> {
        let can_run = |task: &Task| match *task {
            Task::Gate(gate) => !self.is_closed(gate),
            Task::Wait(point) => self.has_reached(point),
            _ => true,
        };
        self.busy.iter().copied().find(|id| self.queues[id].waiting.front().is_some_and(can_run))
    }
}

impl Queue {
    fn end(&self, stream: StreamId) -> Point {
        Point { stream, tasks: self.done + self.waiting.len() as u64 }
    }

    fn ruin(&mut self, code: Code) -> Outcome {
        self.capture = Some(Err(Code::STREAM_CAPTURE_INVALIDATED));
        Err(code)
    }
}

impl Task {
    fn run(self, space: &Space, device: u32) -> Outcome {
        match self {
            Self::Gate(_) | Self::Wait(_) => {}
            Self::Write { to, bytes } => {
                let to = space.reach(to, bytes.len(), device)?;
                // SAFETY: `reach` found the range mapped, and the machine's lock keeps it so.
                unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) }
            }
            Self::Transfer(Transfer { card, host, len, is_upload }) => {
                let (card, host) = (space.reach(card, len, device)?, host as *mut u8);
                let (to, from) = if is_upload { (card, host) } else { (host, card) };
                // SAFETY: as above. Whoever queued it keeps the host's memory until it has run.
                unsafe { to.copy_from(from, len) }
            }
            Self::Copy { to, from, len } => {
                let (to, from) = (space.reach(to, len, device)?, space.reach(from, len, device)?);
                // SAFETY: as above, for both ranges.
                unsafe { to.copy_from(from, len) }
            }
            Self::Fill { to, len, with } => {
                // SAFETY: as above. The CPU holds no slice of memory with work queued on it.
                let to =
                    unsafe { std::slice::from_raw_parts_mut(space.reach(to, len, device)?, len) };
                match with {
                    Pattern::U8(value) => to.fill(value),
                    Pattern::U16(value) => to.as_chunks_mut().0.fill(value.to_ne_bytes()),
                    Pattern::U32(value) => to.as_chunks_mut().0.fill(value.to_ne_bytes()),
                }
            }
        }
        Ok(())
    }
}
