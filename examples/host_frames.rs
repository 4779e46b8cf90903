//! A frame loop on memory that was all taken at the start: pinned for the CPU, and on the card.
//!
//! `cargo run --example host_frames`.

mod common;

use vmpool::MemoryKind;

const MIB: usize = 1 << 20;
const SAMPLES: usize = 48_000;
const PAGE: usize = 4096;

fn main() -> vmpool::Result<()> {
    let pools = common::any_card();
    let device = pools().fixed(16 * MIB).build()?;
    let pinned = pools().memory(MemoryKind::Pinned).fixed(4 * MIB).build()?;
    let stream = device.stream();

    for frame in 0..100_u16 {
        let mut input = pinned.alloc_host_aligned::<f32>(SAMPLES, PAGE)?;
        assert!(input.address().is_multiple_of(PAGE as u64));
        input.as_mut_slice()?.fill(frame.into());

        let mut on_card = stream.alloc::<f32>(SAMPLES)?;
        on_card.copy_from(&input.on(stream)?)?;
        // The copy may still be queued. The pool keeps this memory from the CPU until it is done.
        drop(input);

        let mut output = pinned.alloc_host::<f32>(SAMPLES)?;
        output.on(stream)?.copy_from(&on_card)?;
        // `as_slice` waits for the stream.
        assert!(output.as_slice()?.iter().all(|&sample| sample == frame.into()));
    }
    assert_eq!((device.stats().peak_held, pinned.stats().peak_held), (16 * MIB, 4 * MIB));
    println!("100 frames went to the card and back within 16 MiB there and 4 MiB pinned");

    // A `Vec` cannot become managed memory, so its contents are copied into some.
    let table: Vec<u32> = (0..1000).collect();
    let managed = pools().memory(MemoryKind::Managed).limit(2 * MIB).build()?;
    let mut shared = managed.alloc_host::<u32>(table.len())?;
    shared.as_mut_slice()?.copy_from_slice(&table);
    shared.prefetch_to_device(stream)?;
    shared.on(stream)?.set(0, 7)?;
    assert_eq!(shared.as_slice()?[..3], [7, 1, 2]);
    println!("the CPU and the card shared a managed table at {:#x}", shared.address());
    Ok(())
}
