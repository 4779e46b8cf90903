//! What PyTorch records of its own allocator: memory snapshots and profiler traces.

mod history;
mod profile;
mod rewind;
mod snapshot;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Read;

use self::history::Devices;
use self::snapshot::Snapshot;
use super::ops::Trace;
use crate::input::{Capped, Structured, clip};

const MAX_FILE: u64 = 4 << 30;
const TOO_LARGE: &str = "the file is over the limit of 4 GiB: record fewer steps";
const MAX_LISTED: usize = 16;

/// Reads the trace of `device`, or else of the fullest, among those that ran out of memory if any
/// did. The file is known to have `least_bytes`.
pub fn read(
    format: Structured,
    input: impl Read,
    least_bytes: u64,
    device: Option<u64>,
) -> Result<Trace, String> {
    if least_bytes > MAX_FILE {
        return Err(TOO_LARGE.into());
    }
    let input = Capped { input, left: &Cell::new(MAX_FILE), message: TOO_LARGE };
    let devices = match format {
        Structured::Pickle => Snapshot::read(input).and_then(by_device),
        Structured::Json => profile::read(input),
    };
    // The libraries' messages can quote a value of any length.
    choose(devices.map_err(|why| clip(&why, 300))?, device)
}

fn by_device(Snapshot { segments, device_traces }: Snapshot) -> Result<Devices, String> {
    let mut parts: BTreeMap<_, _> = ((0..).zip(device_traces))
        .filter(|(_, entries)| !entries.is_empty())
        .map(|(device, entries)| (device, (Vec::new(), entries)))
        .collect();
    for segment in segments {
        if let Ok(device) = u64::try_from(segment.device) {
            parts.entry(device).or_default().0.push(segment);
        }
    }
    let histories = parts.into_iter().map(|(device, (segments, entries))| {
        let history = rewind::history(&segments, &entries);
        Ok((device, history.map_err(|why| format!("device {device}: {why}"))?))
    });
    histories.collect()
}

fn choose(mut devices: Devices, wanted: Option<u64>) -> Result<Trace, String> {
    devices.retain(|_, history| !history.is_empty());
    let listed: Vec<_> = devices.keys().take(MAX_LISTED).map(u64::to_string).collect();
    let more = if devices.len() > MAX_LISTED { " and more" } else { "" };
    let listed = listed.join(", ") + more;

    let rank = |trace: &Trace| (trace.slots > 0 && trace.torch.refusal.is_some(), trace.peak_live);
    let mut best: Option<Trace> = None;
    for (&device, history) in devices.iter().filter(|it| wanted.is_none_or(|one| one == *it.0)) {
        let trace = history.trace(device)?;
        best = best.filter(|best| rank(best) >= rank(&trace)).or(Some(trace));
    }
    let mut trace = best.ok_or_else(|| match wanted {
        Some(device) if !devices.is_empty() => {
            format!("holds no allocations on device {device}, only on {listed}")
        }
        _ => "holds no allocations on any GPU".to_owned(),
    })?;
    if wanted.is_none() && devices.len() > 1 {
        let which = if rank(&trace).0 { "that ran out of memory" } else { "with the most live" };
        let note = format!("of devices {listed}, took the one {which}");
        trace.notes.push(note + ": `--trace-device` picks another");
    }
    Ok(trace)
}
