//! Typed memory that frees itself, and views of it.

mod device;
mod host;
mod import;
mod methods;
mod parts;
mod resting;
mod slice;
mod view;

pub use self::device::DeviceBuffer;
pub use self::host::HostBuffer;
pub use self::import::Import;
pub(crate) use self::methods::{read_methods, write_methods, writes_through_slice_mut};
pub use self::slice::{DeviceSlice, DeviceSliceMut};
pub(crate) use self::view::{View, bytes_of, bytes_of_mut, zeroed_on_host};
