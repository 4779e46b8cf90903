//! Looks at the start of an input without consuming it.

use std::io::{self, Chain, Cursor, Read};

/// An input whose first bytes were looked at and put back.
type Peeked<R> = Chain<Cursor<Vec<u8>>, R>;

/// The first `count` bytes of `input`, and all of `input`. A pipe cannot be rewound.
pub fn peek<R: Read>(mut input: R, count: u64) -> io::Result<(Vec<u8>, Peeked<R>)> {
    let mut start = Vec::new();
    input.by_ref().take(count).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(input)))
}
