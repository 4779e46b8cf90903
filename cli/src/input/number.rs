//! Whole numbers as spreadsheets format them. What could be read in two ways is refused.

pub const NEGATIVE: &str = "is negative";
const NOT_WHOLE: &str = "is not a whole number";

/// Parses `1048576`, `1048576.00`, `1,048,576` or `1 048 576`. An error completes "the value ...".
///
/// `1,024` is a thousand and more only where the comma is known to be no decimal mark.
pub fn parse(cell: &str, comma_groups_digits: bool) -> Result<u64, &'static str> {
    if let Ok(number) = cell.parse() {
        return Ok(number);
    }
    // Accounts put a negative number in brackets, and word processors turn its sign into a dash.
    let unsigned = cell.strip_prefix(['-', '\u{2212}', '\u{2013}', '(']);
    if unsigned.is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit())) {
        return Err(NEGATIVE);
    }
    if let Some((mantissa, exponent)) = cell.split_once(['e', 'E']) {
        return scientific(mantissa, exponent);
    }

    let cell = cell.strip_prefix('+').unwrap_or(cell);
    let mut marks: Vec<char> = cell.chars().filter(|c| !c.is_ascii_digit()).collect();
    let mut groups: Vec<&str> = cell.split(|c: char| !c.is_ascii_digit()).collect();
    let is_grouped = |groups: &[&str]| {
        matches!(groups[0].as_bytes(), [b'1'..=b'9', rest @ ..] if rest.len() < 3)
            && groups[1..].iter().all(|group| group.len() == 3)
    };
    match marks[..] {
        [','] if comma_groups_digits && is_grouped(&groups) => {}
        ['.' | ','] if is_grouped(&groups) => {
            return Err("could have a decimal mark or a thousands separator: write only digits");
        }
        [ref before @ .., decimal @ ('.' | ',')] if !before.contains(&decimal) => {
            marks.pop();
            if groups.pop().is_some_and(|fraction| fraction.bytes().any(|digit| digit != b'0')) {
                return Err(NOT_WHOLE);
            }
        }
        _ => {}
    }
    let is_separator = |mark: &char| *mark == marks[0] && ",._'’ \u{a0}\u{202f}".contains(*mark);
    let well_formed = marks.is_empty() || (marks.iter().all(is_separator) && is_grouped(&groups));
    if groups[0].is_empty() || !well_formed {
        return Err(NOT_WHOLE);
    }
    groups.concat().parse().map_err(|_| "does not fit in 64 bits")
}

/// Spreadsheets round to `1.05E+06`, so every digit must be there, as in `1.048576E+06`.
fn scientific(mantissa: &str, exponent: &str) -> Result<u64, &'static str> {
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let exponent: usize = exponent.parse().map_err(|_| NOT_WHOLE)?;
    if whole.is_empty() || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit())
    {
        return Err(NOT_WHOLE);
    }
    let (shifted, fraction) = fraction
        .split_at_checked(exponent)
        .ok_or("is in scientific notation, and may have lost digits: write it in full")?;
    parse(&format!("{whole}{shifted}.{fraction}0000"), false)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn formatted_numbers_keep_their_value() {
        for cell in [
            "1048576",
            "+1048576",
            "001048576",
            "1048576.0",
            "1048576,000",
            "1,048,576",
            "1.048.576",
            "1,048,576.00",
            "1.048.576,00",
            "1 048 576",
            "1\u{202f}048\u{202f}576",
            "1'048'576",
            "1.048576E+06",
            "1.048576000000000000e+06",
        ] {
            assert_eq!(parse(cell, false), Ok(1_048_576), "{cell}");
        }
        assert_eq!(parse("1,024", true), Ok(1024));
        assert_eq!(parse("0.000", false), Ok(0));
    }

    #[test]
    fn doubtful_numbers_are_refused_with_their_cause() {
        for (cell, cause) in [
            ("1,024", "decimal mark"),
            ("1.000", "decimal mark"),
            ("1.05E+06", "scientific"),
            ("1,05E+06", "scientific"),
            ("-1", "negative"),
            ("(1)", "negative"),
            ("\u{2013}1", "negative"),
            ("-", "whole"),
            ("1.5", "whole"),
            ("1.25e1", "whole"),
            ("one", "whole"),
            ("0,024", "whole"),
            ("1,04,8576", "whole"),
            ("1 048.576", "whole"),
            ("4 KiB", "whole"),
            (".", "whole"),
            ("18446744073709551616", "64 bits"),
        ] {
            assert!(parse(cell, false).unwrap_err().contains(cause), "{cell}");
        }
    }
}
