//! The launcher's sizes, which may be a percentage of the card.

use std::str::FromStr;

use vmpool_cli::error::{Error, Result};
use vmpool_cli::size::{Bytes, SMALLEST_LIMIT};
use vmpool_settings::parse_size;
use vmpool_sys::Driver;

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Bytes(u64),
    Percent(f64),
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return parse_size(text).map(Self::Bytes);
        };
        let percent = number.trim().parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
        percent.map(Self::Percent).ok_or_else(|| "expected a percentage such as 50%".into())
    }
}

impl Size {
    pub fn is_zero(self) -> bool {
        [Self::Bytes(0), Self::Percent(0.0)].contains(&self)
    }
}

/// The smallest visible card. The driver is started only if a percentage needs its size.
#[derive(Default)]
pub struct Card(Option<usize>);

impl Card {
    pub fn bytes(&mut self, flag: &str, size: Size) -> Result<usize> {
        let bytes = match size {
            Size::Bytes(bytes) => bytes,
            Size::Percent(percent) => {
                let card = self.0.map_or_else(smallest_card, Ok).map_err(|why| {
                    Error::BadInput(format!("{flag} is a percentage, but there is no GPU: {why}"))
                })?;
                (*self.0.insert(card) as f64 * percent / 100.0) as u64
            }
        };
        Ok(bytes.min(isize::MAX as u64) as usize)
    }

    /// As [`bytes`](Self::bytes), for a size that must have room for a chunk.
    pub fn chunks(&mut self, flag: &str, size: Option<Size>) -> Result<Option<usize>> {
        let bytes = size.map(|size| self.bytes(flag, size)).transpose()?;
        if bytes.is_some_and(|bytes| (bytes as u64) < SMALLEST_LIMIT) {
            return Err(Error::BadInput(format!(
                "{flag} must be at least {}",
                Bytes(SMALLEST_LIMIT)
            )));
        }
        Ok(bytes)
    }
}

fn smallest_card() -> Result<usize, Box<dyn std::error::Error>> {
    let (driver, mut count, mut smallest) = (Driver::load()?, 0, None::<usize>);
    // SAFETY: the pointer is to a local.
    unsafe { driver.cuInit(0).ok().and_then(|()| driver.cuDeviceGetCount(&mut count).ok()) }?;
    for device in 0..count {
        let mut bytes = 0;
        // SAFETY: as above.
        unsafe { driver.cuDeviceTotalMem(&mut bytes, device) }.ok()?;
        smallest = Some(smallest.map_or(bytes, |it| it.min(bytes)));
    }
    Ok(smallest.ok_or("the driver sees none")?)
}
