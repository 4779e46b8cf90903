//! The JSON of the profiler's `export_chrome_trace`. Only its memory events are kept as it is read.

use std::cell::Cell;
use std::fmt;
use std::io::{BufReader, Read};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::history::{Block, Devices, Event, History};
use crate::input::Capped;

/// Bounds the memory that one string or one nest of brackets can take.
const MAX_EVENT: u64 = 16 << 20;
const TOO_LONG: &str = "an event, or the JSON around the events, is over the limit of 16 MiB";
const CUDA: i64 = 1;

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
    #[serde(rename = "Total Allocated", default)]
    allocated: u64,
    #[serde(rename = "Total Reserved", default)]
    reserved: u64,
}

struct MemoryEvent {
    number: u64,
    time: f64,
    args: Args,
}

impl AnyEvent {
    fn on_gpu_memory(self, number: u64) -> Result<Option<MemoryEvent>, String> {
        let Some(name @ ("[memory]" | "[OutOfMemory]")) = self.name.as_deref() else {
            return Ok(None);
        };
        let (time, args): (f64, Args) = (field("ts", self.ts)?, field("args", self.args)?);
        if name == "[memory]" && args.address.is_none() {
            return Err("`args` has no `Addr`".into());
        }
        let is_on_gpu = args.device_type == CUDA && args.device >= 0;
        Ok((is_on_gpu && args.bytes != 0).then_some(MemoryEvent { number, time, args }))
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
    type Value = Vec<MemoryEvent>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Events<'_> {
    type Value = Vec<MemoryEvent>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut events = None;
        while let Some(key) = object.next_key::<String>()? {
            match key.as_str() {
                "traceEvents" => events = Some(object.next_value_seed(self)?),
                _ => _ = object.next_value::<IgnoredAny>()?,
            }
        }
        events.ok_or_else(|| de::Error::missing_field("traceEvents"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut events, mut number) = (Vec::new(), 0);
        while let Some(event) = list.next_element::<AnyEvent>()? {
            self.bytes_left.set(MAX_EVENT);
            number += 1;
            let wrong = |why| de::Error::custom(format_args!("event {number}: {why}"));
            events.extend(event.on_gpu_memory(number).map_err(wrong)?);
        }
        Ok(events)
    }
}

pub fn read(input: impl Read) -> Result<Devices, String> {
    let bytes_left = &Cell::new(MAX_EVENT);
    let input = BufReader::new(Capped { input, left: bytes_left, message: TOO_LONG });
    let mut json = serde_json::Deserializer::from_reader(input);
    let events = Events { bytes_left }.deserialize(&mut json);
    let mut events = events.and_then(|all| json.end().map(|()| all)).map_err(|why| match why {
        _ if why.is_io() => why.to_string(),
        _ if why.is_eof() => format!("the JSON is cut short: {why}"),
        _ => format!("this JSON is not a PyTorch profiler trace: {why}"),
    })?;
    if events.is_empty() {
        return Err("holds no events of GPU memory: profile with `profile_memory=True`".into());
    }
    // The threads' events need not be in order among each other.
    events.sort_by(|a, b| a.args.device.cmp(&b.args.device).then(a.time.total_cmp(&b.time)));
    let devices = events.chunk_by(|a, b| a.args.device == b.args.device);
    Ok(devices.map(|events| (events[0].args.device as u64, history(events))).collect())
}

fn history(events: &[MemoryEvent]) -> History {
    let (mut history, mut live_before) = (History::default(), 0);
    for &MemoryEvent { number, ref args, .. } in events {
        history.peak_reserved = history.peak_reserved.max(args.reserved);
        let Some(address) = args.address else {
            history.failures += 1;
            continue;
        };
        // The totals are those after the event.
        if history.events.is_empty() {
            live_before = args.allocated.saturating_sub_signed(args.bytes);
            history.reserved_before = if live_before > 0 { args.reserved } else { 0 };
        }
        let block = Block { address, bytes: args.bytes.unsigned_abs(), stream: 0 };
        history.events.push(Event { number, is_free: args.bytes < 0, block });
    }
    // Of the older blocks that no event frees, only the sum is known.
    let bytes = history.freed_older().fold(live_before, |sum, it| sum.saturating_sub(it.bytes));
    history.lasting.extend((bytes > 0).then_some(Block { address: 0, bytes, stream: 0 }));
    history
}
