//! Tells whether this process has a card to itself, with few questions to NVML: one takes up to
//! half a millisecond.

use std::ffi::c_uint;
use std::time::Instant;

use super::nvml;
use crate::driver::Device;
use crate::driver::cuda::Context;
use crate::tuning::SHARED_CARD_RECHECK;

const CU_DEVICE_ATTRIBUTE_MPS_ENABLED: c_uint = 133;
/// The domain, the bus and the device.
const PCI_ATTRIBUTES: [c_uint; 3] = [50, 33, 34];

/// The last answer.
#[derive(Default)]
pub(super) enum Processes {
    #[default]
    Unknown,
    /// It holds while the card has this many bytes in use outside the pool, since a new process's
    /// context takes hundreds of megabytes.
    Alone(usize),
    Shared(Instant),
}

impl Processes {
    /// False also if that cannot be known.
    pub fn is_alone(&mut self, device: &Device, context: &Context) -> bool {
        if matches!(self, Self::Shared(since) if since.elapsed() < SHARED_CARD_RECHECK) {
            return false;
        }
        let Ok(card) = device.memory_info() else { return false };
        let outside = card.total.saturating_sub(card.free + device.held());
        let is_alone = matches!(*self, Self::Alone(bytes) if bytes == outside) || ask(context);
        *self = if is_alone { Self::Alone(outside) } else { Self::Shared(Instant::now()) };
        is_alone
    }
}

/// Process IDs differ inside a container, so this only counts. Our own context is one.
fn ask(context: &Context) -> bool {
    // All clients of MPS show as its one server.
    if context.attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED) == Ok(1) {
        return false;
    }
    // NVML orders devices differently from CUDA.
    let [Ok(domain), Ok(bus), Ok(slot)] = PCI_ATTRIBUTES.map(|it| context.attribute(it)) else {
        return false;
    };
    let counts = nvml::count_processes(&format!("{domain:08x}:{bus:02x}:{slot:02x}.0"));
    counts.is_some_and(|it| it.compute == 1 && it.graphics == 0)
}
