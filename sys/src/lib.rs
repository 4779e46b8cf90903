//! The CUDA driver calls that vmpool uses, loaded at run time.
//!
//! Nothing here links against CUDA, so it builds with no toolkit and no driver. Names, arguments
//! and meanings are those of the CUDA driver API, versions 12 and 13.
//!
//! ```
//! match vmpool_sys::Driver::load() {
//!     // SAFETY: `cuInit` takes no pointer and may be called at any time.
//!     Ok(driver) => println!("cuInit: {}", unsafe { driver.cuInit(0) }),
//!     Err(why) => println!("{why}"),
//! }
//! ```

#![allow(non_camel_case_types, non_snake_case)]

mod driver;
mod result;
mod types;

pub use driver::{Driver, LoadError};
pub use result::CUresult;
pub use types::*;
