//! What the two sides say, as 64-bit words. Each message starts with the number that the importer
//! has given its import, so that a late answer is never taken for another's. An order to a pool
//! has a connection to itself, and needs no number.

use super::sign::Key;
use super::ticket::Name;
use crate::driver::Stretch;
use crate::span::Span;

/// The chunks in one answer. Each is a descriptor for a moment, on either side.
pub(super) const MAX_FILES: usize = 16;
pub(super) const MAX_WORDS: usize = 6 + 2 * MAX_FILES;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Request {
    /// Asks for a block's chunks from the `first` on, and for the block to be kept.
    Chunks { token: Name, first: usize },
    /// The block need not be kept. This has no answer.
    Done,
}

/// A block among its chunks, when those are mapped side by side from 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    pub block: Span,
    /// The length of all the chunks.
    pub total: usize,
    /// Whether they are a host card's.
    pub is_host: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    /// It comes with a descriptor for each.
    Chunks(Layout, Vec<Stretch>),
    Gone,
    Asleep,
    /// With the driver's code.
    DriverFailed(u32),
    /// With the `errno`.
    SystemFailed(i32),
}

impl Request {
    pub fn write(self, import: u64) -> Vec<u64> {
        match self {
            Self::Chunks { token, first } => {
                let [low, high]: [u64; 2] = bytemuck::cast(token);
                vec![import, 0, low, high, first as u64]
            }
            Self::Done => vec![import, 1],
        }
    }

    pub fn read(words: &[u64]) -> Option<(u64, Self)> {
        match *words {
            [import, 0, low, high, first] => {
                let token = bytemuck::cast([low, high]);
                Some((import, Self::Chunks { token, first: first as usize }))
            }
            [import, 1] => Some((import, Self::Done)),
            _ => None,
        }
    }
}

/// Puts in front of an order the pool that it is for.
pub(super) fn write_order(pool: Key, order: &[u64]) -> Vec<u64> {
    [&[0, 2][..], &pool, order].concat()
}

pub(super) fn read_order(words: &[u64]) -> Option<(Key, Vec<u64>)> {
    let (&pool, order) = words.strip_prefix(&[0, 2])?.split_first_chunk()?;
    Some((pool, order.to_vec()))
}

impl Answer {
    pub fn write(&self, import: u64) -> Vec<u64> {
        match *self {
            Self::Chunks(Layout { block, total, is_host }, ref chunks) => {
                let layout = [block.start, block.len, total, is_host.into()].map(|it| it as u64);
                let chunks = chunks.iter().flat_map(|it| [it.offset, it.len as u64]);
                [import, 0].into_iter().chain(layout).chain(chunks).collect()
            }
            Self::Gone => vec![import, 1],
            Self::DriverFailed(code) => vec![import, 2, code.into()],
            Self::SystemFailed(errno) => vec![import, 3, errno as u64],
            Self::Asleep => vec![import, 4],
        }
    }

    pub fn read(words: &[u64]) -> Option<(u64, Self)> {
        let (&import, rest) = words.split_first()?;
        let answer = match *rest {
            [0, start, len, total, is_host, ref chunks @ ..] => {
                let (chunks @ [_, ..], []) = chunks.as_chunks() else { return None };
                start.checked_add(len).filter(|&end| end <= total)?;
                let block = Span { start: start as usize, len: len as usize };
                let layout = Layout { block, total: total as usize, is_host: is_host != 0 };
                let stretch = |&[offset, len]: &[u64; 2]| Stretch { offset, len: len as usize };
                Self::Chunks(layout, chunks.iter().map(stretch).collect())
            }
            [1] => Self::Gone,
            [2, code] => Self::DriverFailed(code as u32),
            [3, errno] => Self::SystemFailed(errno as i32),
            [4] => Self::Asleep,
            _ => return None,
        };
        Some((import, answer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_read_as_they_were_written() {
        for request in [Request::Chunks { token: *b"0123456789abcdef", first: 32 }, Request::Done] {
            assert_eq!(Request::read(&request.write(7)), Some((7, request)));
        }
        let layout = Layout { block: Span { start: 256, len: 768 }, total: 1024, is_host: true };
        let full = Answer::Chunks(layout, vec![Stretch { offset: 5, len: 64 }; MAX_FILES]);
        assert_eq!(full.write(7).len(), MAX_WORDS);
        let failures = [Answer::DriverFailed(999), Answer::SystemFailed(24)];
        for answer in [full, Answer::Gone, Answer::Asleep].into_iter().chain(failures) {
            assert_eq!(Answer::read(&answer.write(7)), Some((7, answer)));
        }
    }

    #[test]
    fn an_answer_with_no_chunk_or_a_block_beyond_them_is_refused() {
        let wrong: [&[u64]; 5] = [
            &[],
            &[7, 0, 0, 8, 8, 0],
            &[7, 0, 0, 8, 8, 0, 0],
            &[7, 0, 1, 8, 8, 0, 0, 8],
            &[7, 0, u64::MAX, 2, 8, 0, 0, 8],
        ];
        assert_eq!(wrong.map(Answer::read), [const { None }; 5]);
    }
}
