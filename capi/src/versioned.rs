//! Structures that start with their size, so that a program and the library may be of any versions.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

use crate::status::vmpool_status::VMPOOL_INVALID_ARGUMENT;
use crate::status::{Failure, Outcome};

/// No version will be longer. It tells most sizes that were never set from real ones.
const MAX_SIZE: usize = 4096;

/// # Safety
/// The type starts with its `struct_size`, only ever grows at its end, and may be all zeros.
pub(crate) unsafe trait Versioned: Sized {
    /// Its size in the first header.
    const FIRST_SIZE: usize;

    /// Copies the fields that the caller has, and leaves the later ones zero. It refuses a field
    /// that this version lacks, unless that is zero.
    ///
    /// # Safety
    /// `from` must point to `struct_size` readable bytes.
    unsafe fn read(from: NonNull<Self>) -> Outcome<Self> {
        // SAFETY: passed on to the caller.
        let (known, later) = unsafe { parts(from) }?;
        let (from, mut whole) = (from.cast::<u8>().as_ptr(), MaybeUninit::<Self>::zeroed());
        // SAFETY: the caller has `known + later` bytes there.
        if unsafe { slice::from_raw_parts(from.add(known), later) }.iter().any(|&byte| byte != 0) {
            let message = "a field is set that only a later version of vmpool has";
            return Err(Failure::new(VMPOOL_INVALID_ARGUMENT, message));
        }
        // SAFETY: both structures have at least `known` bytes, and zero is valid for every field.
        unsafe {
            whole.as_mut_ptr().cast::<u8>().copy_from(from, known);
            Ok(whole.assume_init())
        }
    }

    /// Fills in the fields that the caller has. Those that this version lacks become zero.
    ///
    /// # Safety
    /// `to` must point to `struct_size` writable bytes.
    unsafe fn write(&self, to: NonNull<Self>) -> Outcome {
        // SAFETY: the caller has `known + later` bytes there, and `self` has at least `known`.
        unsafe {
            let (known, later) = parts(to)?;
            to.cast::<u8>().copy_from(NonNull::from(self).cast(), known);
            to.cast::<u8>().add(known).write_bytes(0, later);
            to.cast::<usize>().write(known + later);
        }
        Ok(())
    }
}

/// How many bytes of the caller's structure this version knows, and how many follow them.
///
/// # Safety
/// `structure` must point to some version of `T`.
unsafe fn parts<T: Versioned>(structure: NonNull<T>) -> Outcome<(usize, usize)> {
    // SAFETY: every version starts with `struct_size`.
    let size = unsafe { structure.cast::<usize>().read() };
    if !(T::FIRST_SIZE..=MAX_SIZE).contains(&size) || !size.is_multiple_of(align_of::<T>()) {
        let message = format!("struct_size is {size}: set it to the structure's size");
        return Err(Failure::new(VMPOOL_INVALID_ARGUMENT, message));
    }
    Ok((size.min(size_of::<T>()), size.saturating_sub(size_of::<T>())))
}
