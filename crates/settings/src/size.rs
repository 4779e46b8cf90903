//! Byte counts as people write them.

use parse_size::{Config, UnitSystem};

/// Parses `1048576`, `8GiB`, `1.5G` or `500 MB`, in either case, to the nearest byte.
///
/// `G` and `GiB` are powers of 1024 and `GB` is a power of 1000, as in GNU coreutils.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase().replace(char::is_whitespace, " ");
    // `--limit 1.5` has forgotten its unit, and does not mean two bytes.
    if text.trim_end_matches('b').trim_end().parse().is_ok_and(|bytes: f64| bytes.fract() > 0.0) {
        return Err("a fraction needs a unit, as in 1.5GiB".to_owned());
    }
    let units = if text.ends_with('b') { UnitSystem::Decimal } else { UnitSystem::Binary };
    let zero = if text.starts_with('.') && text.contains(char::is_numeric) { "0" } else { "" };
    (Config::new().with_unit_system(units).parse_size(format!("{zero}{text}")))
        .map_err(|why| format!("{why}: expected bytes, or a size such as 8GiB or 1.5G"))
}

#[cfg(test)]
mod tests {
    use super::parse_size;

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
            ("8G", 8 << 30),
            ("4.1GB", 4_100_000_000),
            ("1024.0", 1024),
            ("1.1K", 1126),
            ("1.7K", 1741),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in ["", "G", ".", "-1", "+1", "1,5G", "1.5", "1.5 B", "1.2.3G", "8 GiBs", "1é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert!(parse_size("16384P").unwrap_err().contains("too large"));
    }
}
