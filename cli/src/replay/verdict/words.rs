//! A verdict in sentences: the answer, the same for expandable segments, and what the file lacks.

use vmpool_cli::size::Bytes;
use vmpool_cli::trace::{Gap, Recorder, Refusal, Torch};

use super::figures::{Figures, Outcome};
use super::fit::{Fit, Room};

pub fn summary(figures: &Figures, torch: &Torch) -> Vec<String> {
    let mut lines = match &figures.refusal {
        Some(refusal) => vec![
            format!("With vmpool, the request that ran out of memory {}.", fit(figures.vmpool.fit)),
            expandable(figures, torch, |estimate| format!("it {}", fit(estimate.fit))),
            refused(refusal),
        ],
        None => vec![
            saving(figures.vmpool, torch),
            expandable(figures, torch, |estimate| share(estimate, figures.vmpool)),
        ],
    };
    if figures.refusal.is_some() && figures.vmpool.saving_bytes.is_some() {
        lines.push(format!("Without that request, {}", saving(figures.vmpool, torch)));
        let estimate = figures.expandable_estimate.map(|it| share(it, figures.vmpool));
        lines.extend(estimate.map(|it| format!("With expandable segments, by estimate, {it}.")));
    }
    lines.extend(torch.gaps.iter().map(|&it| gap(it, torch)));
    lines
}

fn size(bytes: i128) -> Bytes {
    Bytes(bytes.unsigned_abs().try_into().unwrap_or(u64::MAX))
}

/// Completes "the request ...".
fn fit(Fit { fits, spare_bytes }: Fit) -> String {
    match (fits, spare_bytes.map(size)) {
        (Some(true), Some(spare)) => format!("would have fitted, with {spare} to spare"),
        (Some(_), Some(short)) => format!("would not have fitted, by {short}"),
        (Some(_), None) => "would not have been reached, as memory runs out earlier".to_owned(),
        (None, Some(short)) => format!("may not have fitted: it is up to {short} short"),
        (None, None) => "may or may not have fitted: the file cannot tell".to_owned(),
    }
}

fn refused(refusal: &Refusal) -> String {
    let [asked, reserved] = [refusal.requested_bytes, refusal.reserved_bytes].map(Bytes);
    let rest = match refusal.card_free_bytes.map(Bytes) {
        Some(free) if Room::at(refusal).is_exact => format!(" and {free} free on the card"),
        Some(free) => format!(
            ". The card had {free} free, so a limit such as a memory fraction refused it, and only \
             the reserve counts as room"
        ),
        None => ". The file does not say what else was free, so only that counts as room".into(),
    };
    format!("PyTorch refused {asked} at event {}, with {reserved} reserved{rest}.", refusal.event)
}

fn saving(vmpool: Outcome, torch: &Torch) -> String {
    let Some((saving, reserved)) = vmpool.saving_bytes.zip(torch.peak_reserved) else {
        return "This file cannot show whether vmpool would save memory.".to_owned();
    };
    let percent = 100.0 * saving.abs() as f64 / reserved as f64;
    let (amount, reserved) = (format!("{} ({percent:.1}%)", size(saving)), Bytes(reserved));
    let part = if torch.has(&[Gap::LateStart]) { " in the recorded part" } else { "" };
    match saving {
        0 => format!("vmpool would hold the same {reserved} that PyTorch reserved{part}."),
        ..0 => {
            format!("vmpool would hold {amount} more than the {reserved} that PyTorch reserved.")
        }
        _ => format!(
            "vmpool would have fitted in the {reserved} that PyTorch reserved{part}, with {amount} \
             to spare."
        ),
    }
}

/// Says whether they were on. `outcome` words the estimate, if there is one.
fn expandable(figures: &Figures, torch: &Torch, outcome: impl Fn(Outcome) -> String) -> String {
    let state = match torch.recorder {
        Some(Recorder::Default) => "Expandable segments were off.",
        Some(Recorder::ExpandableSegments) => "Expandable segments were already on.",
        Some(Recorder::Vmpool) => "The program was already running on vmpool.",
        None => "The file does not say whether expandable segments were on.",
    };
    match figures.expandable_estimate {
        Some(estimate) => format!("{state} With them, by estimate, {}.", outcome(estimate)),
        None => state.to_owned(),
    }
}

/// How much of vmpool's saving expandable segments would give.
fn share(estimate: Outcome, vmpool: Outcome) -> String {
    let Some((theirs, ours)) = estimate.peak_bytes.zip(vmpool.peak_bytes) else {
        return "PyTorch would run out of memory under this limit".to_owned();
    };
    let beside = match i128::from(theirs) - i128::from(ours) {
        0 => "the same as vmpool".to_owned(),
        less @ ..0 => format!("{} less than vmpool", size(less)),
        more => format!("{} more than vmpool", size(more)),
    };
    let held = format!("the recorded work would take {}, {beside}", Bytes(theirs));
    match (estimate.saving_bytes.unwrap_or(0), vmpool.saving_bytes.unwrap_or(0)) {
        (_, ..=0) => held,
        (..=0, _) => format!("PyTorch would get none of that saving: {held}"),
        (theirs, ours) if theirs >= ours => format!("PyTorch would get all of that saving: {held}"),
        (theirs, _) => format!("PyTorch would get {} of that saving: {held}", size(theirs)),
    }
}

fn gap(gap: Gap, torch: &Torch) -> String {
    let before = Bytes(torch.reserved_before);
    match gap {
        Gap::NoHistory => {
            "The snapshot has no history, so PyTorch's reserve may be for an earlier peak. Call \
             `torch.cuda.memory._record_memory_history()` before the first allocation."
        }
        Gap::LateStart => {
            return format!(
                "The recording began with {before} reserved. Earlier work may have needed all of \
                 that or more, so none of it counts as a saving."
            );
        }
        Gap::PrivatePools => {
            "The pools of CUDA graphs and `MemPool`s count as live at the size that PyTorch gave \
             them, so no saving is claimed inside them."
        }
        Gap::HiddenGraphs => {
            "The program uses CUDA graphs, and a profile does not show what they keep. Take a \
             memory snapshot instead."
        }
        Gap::LostEvents => "The file lacks some allocations or frees. Their blocks count as live.",
        Gap::NoReserve => "The file does not say what PyTorch's own allocator would reserve.",
        Gap::Stopped => "The run stops at that error, so the work after it may need more.",
    }
    .to_owned()
}
