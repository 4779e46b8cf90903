//! The JSON of the profiler's `export_chrome_trace`. Only its memory events are kept as it is read.

use std::cell::Cell;
use std::fmt;
use std::io::{BufReader, Read};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::history::{Block, Devices, Event, History};
use crate::input::Capped;
use crate::trace::recorded::Gap;

/// Bounds the memory that one string or one nest of brackets can take.
const MAX_EVENT: u64 = 16 << 20;
const TOO_LONG: &str = "an event, or the JSON around the events, is over the limit of 16 MiB";
const CPU: i64 = 0;
const CUDA: i64 = 1;
/// The most that PyTorch reserves beyond a first block's size.
const FIRST_SEGMENT: u64 = 20 << 20;
const GRAPH_CALLS: [&str; 3] = ["cudaGraphLaunch", "cuGraphLaunch", "cudaStreamBeginCapture"];
const USE_A_SNAPSHOT: &str = "take a snapshot with `torch.cuda.memory._dump_snapshot` instead";

/// Other events have fields of the same names and any type, so these wait until the name is known.
#[derive(Deserialize)]
#[serde(expecting = "an event")]
struct AnyEvent {
    name: Option<String>,
    ts: Option<Box<RawValue>>,
    args: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Args {
    #[serde(rename = "Device Type")]
    device_type: i64,
    #[serde(rename = "Device Id")]
    device: i64,
    /// A request that failed has none.
    #[serde(rename = "Addr")]
    address: Option<u64>,
    /// Negative for a free.
    #[serde(rename = "Bytes")]
    bytes: i64,
    /// The totals are those after the event.
    #[serde(rename = "Total Allocated")]
    allocated: Option<u64>,
    #[serde(rename = "Total Reserved", default)]
    reserved: u64,
}

struct MemoryEvent {
    number: u64,
    time: f64,
    args: Args,
}

/// What is kept of a list of events.
#[derive(Default)]
struct Profile {
    on_gpu: Vec<MemoryEvent>,
    /// The type of some other device that has memory events. Any wins over the CPU.
    other_device: Option<i64>,
    has_graphs: bool,
    /// Whether the GPU's events lack their addresses.
    is_old: bool,
}

impl Profile {
    fn add(&mut self, event: AnyEvent, number: u64) -> Result<(), String> {
        let name = event.name.unwrap_or_default();
        self.has_graphs |= GRAPH_CALLS.iter().any(|call| name.starts_with(call));
        if name != "[memory]" && name != "[OutOfMemory]" {
            return Ok(());
        }
        let (time, args): (f64, Args) = (field("ts", event.ts)?, field("args", event.args)?);
        if args.device_type != CUDA {
            self.other_device = self.other_device.max(Some(args.device_type));
        } else if args.device >= 0 && args.bytes != 0 {
            self.is_old |= name == "[memory]" && args.address.is_none();
            self.on_gpu.push(MemoryEvent { number, time, args });
        }
        Ok(())
    }

    /// Says why there is nothing to replay, if so.
    fn check(&self) -> Result<(), String> {
        Err(match self.other_device {
            _ if self.is_old => format!(
                "its memory events have no `Addr`, as in old releases of PyTorch, so a free cannot \
                 be matched with its block: upgrade PyTorch, or {USE_A_SNAPSHOT}"
            ),
            _ if !self.on_gpu.is_empty() => return Ok(()),
            Some(CPU) => "holds CPU memory alone: the program allocated nothing on a GPU while it \
                          was profiled"
                .to_owned(),
            Some(kind) => format!("holds memory of device type {kind}, and none of CUDA, type 1"),
            None => "holds no memory events: record it with `torch.profiler.profile` and \
                     `profile_memory=True`"
                .to_owned(),
        })
    }
}

fn field<T: de::DeserializeOwned>(name: &str, json: Option<Box<RawValue>>) -> Result<T, String> {
    serde_json::from_str(json.ok_or_else(|| format!("there is no `{name}`"))?.get()).map_err(
        |why| {
            // Its place is one within the field, not within the file.
            let place = format!(" at line {} column {}", why.line(), why.column());
            format!("`{name}`: {}", why.to_string().trim_end_matches(&place))
        },
    )
}

/// Reads a list of events, or an object that has one as `traceEvents`.
#[derive(Clone, Copy)]
struct Events<'a> {
    bytes_left: &'a Cell<u64>,
}

impl<'de> DeserializeSeed<'de> for Events<'_> {
    type Value = Profile;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Events<'_> {
    type Value = Profile;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut events = None;
        while let Some(key) = object.next_key::<String>()? {
            match key.as_str() {
                "traceEvents" => events = Some(object.next_value_seed(self)?),
                "segments" | "device_traces" => {
                    return Err(de::Error::custom(
                        "save a memory snapshot with `pickle.dump`, and not as JSON: this has a \
                         snapshot's key",
                    ));
                }
                _ => _ = object.next_value::<IgnoredAny>()?,
            }
        }
        events.ok_or_else(|| de::Error::missing_field("traceEvents"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut profile, mut number) = (Profile::default(), 0);
        while let Some(event) = list.next_element::<AnyEvent>()? {
            self.bytes_left.set(MAX_EVENT);
            number += 1;
            let wrong = |why| de::Error::custom(format_args!("event {number}: {why}"));
            profile.add(event, number).map_err(wrong)?;
        }
        Ok(profile)
    }
}

pub fn read(input: impl Read) -> Result<Devices, String> {
    let bytes_left = &Cell::new(MAX_EVENT);
    let input = BufReader::new(Capped { input, left: bytes_left, message: TOO_LONG });
    let mut json = serde_json::Deserializer::from_reader(input);
    let profile = Events { bytes_left }.deserialize(&mut json);
    let profile = profile.and_then(|all| json.end().map(|()| all)).map_err(|why| match why {
        _ if why.is_io() => why.to_string(),
        _ if why.is_eof() => format!("the JSON is cut short: {why}"),
        _ if why.is_syntax() => format!(
            "this is not valid JSON: {why}. Some releases of PyTorch's profiler write such faults, \
             as a bare `N/A` or an unescaped name: correct it there, or {USE_A_SNAPSHOT}"
        ),
        _ => format!("this JSON is not a PyTorch profiler trace: {why}"),
    })?;
    profile.check()?;
    let Profile { on_gpu: mut events, has_graphs, .. } = profile;
    // The threads' events need not be in order among each other.
    events.sort_by(|a, b| a.args.device.cmp(&b.args.device).then(a.time.total_cmp(&b.time)));
    let devices = events.chunk_by(|a, b| a.args.device == b.args.device);
    Ok(devices.map(|events| (events[0].args.device as u64, history(events, has_graphs))).collect())
}

/// `events` are those of one device, and there is at least one.
fn history(events: &[MemoryEvent], has_graphs: bool) -> History {
    let first = &events[0].args;
    let change = if first.address.is_some() { first.bytes } else { 0 };
    let live_before = first.allocated.unwrap_or(0).saturating_sub_signed(change);
    let is_fresh = live_before == 0 && first.reserved <= change.unsigned_abs() + FIRST_SEGMENT;
    let mut history = History {
        reserved_before: if is_fresh { 0 } else { first.reserved },
        gaps: has_graphs.then_some(Gap::HiddenGraphs).into_iter().collect(),
        ..History::default()
    };
    let mut last_reserved = 0;
    for &MemoryEvent { number, ref args, .. } in events {
        let (bytes, reserved) = (args.bytes.unsigned_abs(), args.reserved);
        history.peak_reserved = history.peak_reserved.max(reserved);
        history.peak_allocated = history.peak_allocated.max(args.allocated);
        if reserved < std::mem::replace(&mut last_reserved, reserved) {
            history.events.push((number, Event::Release));
        }
        let event = match args.address.map(|address| Block { address, bytes, stream: 0 }) {
            Some(block) if args.bytes < 0 => Event::Free(block),
            Some(block) => Event::Alloc(block),
            None => Event::Refusal { bytes, stream: 0, reserved, card_free: None },
        };
        history.events.push((number, event));
    }
    // Of the older blocks that no event frees, only the sum is known.
    let bytes = history.freed_older().fold(live_before, |sum, it| sum.saturating_sub(it.bytes));
    history.lasting.extend((bytes > 0).then_some(Block { address: 0, bytes, stream: 0 }));
    history
}
