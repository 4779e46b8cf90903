//! How a pool is found: by the abstract address of a socket that does nothing else.
//!
//! The kernel lists such addresses, and removes them with their process. So finding pools needs no
//! file, leaves nothing stale, and disturbs no process that is of no interest.

use std::collections::BTreeSet;
use std::{fmt, fs, io};

use rustix::process::geteuid;

use super::ticket::Name;

/// It has the version of the signs and of all that is said to a pool.
const PREFIX: &str = "vmpool1";

/// Anybody can read or forge one. So it holds no figure, and only the process behind the door is
/// believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sign {
    /// As the process itself knows it.
    pub process: u32,
    /// Tells the pools of one process apart.
    pub(super) number: u32,
    pub card: u128,
    /// Whether the pool gives its cache to others.
    pub shares: bool,
    /// The name of the socket on which the process listens.
    pub(super) door: Name,
}

impl Sign {
    /// This user's signs in this network namespace, by process.
    pub fn all() -> io::Result<BTreeSet<Self>> {
        let table = fs::read("/proc/net/unix")?;
        let read = |line: &str| Self::read(line.rsplit_once(" @")?.1);
        Ok(String::from_utf8_lossy(&table).lines().filter_map(read).collect())
    }

    fn read(address: &str) -> Option<Self> {
        let fields = address.strip_prefix(PREFIX)?.split('-').skip(2);
        let fields: Option<Vec<_>> = fields.map(|it| u128::from_str_radix(it, 16).ok()).collect();
        let [process, number, card, shares, door] = fields?.try_into().ok()?;
        let (process, number, door) = (process as u32, number as u32, door.to_be_bytes());
        let sign = Self { process, number, card, shares: shares != 0, door };
        // This compares the user too.
        (sign.to_string() == address).then_some(sign)
    }

    /// All but the door, by which a request names its pool.
    pub(super) fn key(&self) -> Key {
        let [low, high]: [u64; 2] = bytemuck::cast(self.card);
        [self.process.into(), self.number.into(), low, high, self.shares.into()]
    }
}

pub(super) type Key = [u64; 5];

/// The address.
impl fmt::Display for Sign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { process, number, card, shares, door } = *self;
        let (user, shares, door) =
            (geteuid().as_raw(), u8::from(shares), u128::from_be_bytes(door));
        write!(f, "{PREFIX}-{user:x}-{process:x}-{number:x}-{card:x}-{shares}-{door:x}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST: Sign = Sign { process: !0, number: !0, card: !0, shares: true, door: [!0; _] };

    #[test]
    fn a_sign_reads_as_it_was_written_and_fits_an_address_for_any_user() {
        let address = LONGEST.to_string();
        assert_eq!(Sign::read(&address), Some(LONGEST));
        assert!(address.len() + "fffffff".len() <= 107);
    }

    #[test]
    fn another_users_sign_or_a_damaged_one_is_passed_over() {
        let (address, user) = (LONGEST.to_string(), geteuid().as_raw());
        let anothers = address.replacen(&format!("-{user:x}-"), &format!("-{:x}-", user ^ 1), 1);
        let wrong = [&anothers, &format!("{address}-0"), &address[..40], PREFIX, ""];
        assert_eq!(wrong.map(Sign::read), [None; 5]);
    }
}
