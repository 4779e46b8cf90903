//! Byte counts as people write and read them.

use std::fmt;

const UNITS: [&str; 5] = ["KiB", "MiB", "GiB", "TiB", "PiB"];

/// Parses `1048576`, `8GiB`, `1.5G` or `500 MB`, in either case, rounding down to a whole byte.
///
/// `G` and `GiB` are powers of 1024 and `GB` is a power of 1000, as in GNU coreutils.
pub fn parse(text: &str) -> Result<u64, String> {
    let malformed = || "expected bytes, or a size such as 8GiB or 1.5G".to_owned();
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit_bytes(unit).ok_or_else(malformed)?;

    let number = number.trim_end().replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(malformed());
    }
    if unit == 1 && fraction.bytes().any(|digit| digit != b'0') {
        return Err(format!("a fraction needs a unit, as in {number}GiB"));
    }
    let exact = || {
        let scaled = digits.parse::<u128>().ok()?.checked_mul(unit.into())?;
        u64::try_from(scaled / 10u128.checked_pow(fraction.len().try_into().ok()?)?).ok()
    };
    exact().ok_or_else(|| "too many digits for a 64-bit size".to_owned())
}

fn unit_bytes(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_lowercase();
    if matches!(&*unit, "" | "b") {
        return Some(1);
    }
    let (prefix, suffix) = unit.split_at_checked(1)?;
    let power = "kmgtp".find(prefix)? as u32 + 1;
    match suffix {
        "" | "i" | "ib" => Some(1024u64.pow(power)),
        "b" => Some(1000u64.pow(power)),
        _ => None,
    }
}

/// Displays a byte count in the largest binary unit that fits, such as `1.50 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).min(UNITS.len());
        f.pad(&match power {
            0 => format!("{} B", self.0),
            _ => format!("{:.2} {}", self.0 as f64 / 1024f64.powi(power as i32), UNITS[power - 1]),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_exactly() {
        for (text, bytes) in [
            ("0", 0),
            ("1_000", 1000),
            ("512B", 512),
            ("4k", 4096),
            ("8GiB", 8 << 30),
            ("8Gi", 8 << 30),
            ("1.5G", 3 << 29),
            (".5 mib", 1 << 19),
            (" 80 GB ", 80_000_000_000),
            ("1.1K", 1126),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in
            ["", "G", ".", "-1", "+1", "1,5G", "1.5", "1.2.3G", "1e9", "8 GiBs", "1é", "1 0"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
        assert!(parse("16384P").unwrap_err().contains("64-bit"));
    }

    #[test]
    fn bytes_display_in_binary_units() {
        let shown = [0, 1023, 1024, 3 << 29, u64::MAX].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "16384.00 PiB"]);
    }
}
