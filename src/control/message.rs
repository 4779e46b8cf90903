//! The orders that a pool takes and its replies, as 64-bit words.

use super::limit::if_any;

/// The most sleeping tags in a reply, and the most bytes of any name.
const MAX_TAGS: usize = 256;
const MAX_NAME: usize = 64;
/// The most bytes of an error's message.
const MAX_MESSAGE: usize = 1024;
/// Of the longest reply.
pub(super) const MAX_WORDS: usize = 7 + (1 + MAX_TAGS) * (1 + MAX_NAME / 8);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Order {
    Status,
    Trim,
    /// `usize::MAX` restores the limit that the pool was built with.
    Limit(usize),
    /// Another pool on the card lacks this many bytes.
    Spare(usize),
}

/// A pool after it has carried out an order. Sizes are in bytes, and control characters in names are
/// escaped.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolStatus {
    /// The name of its process.
    pub program: String,
    /// See [`Stats::live`](crate::Stats::live).
    pub live: usize,
    /// See [`Stats::held`](crate::Stats::held).
    pub held: usize,
    /// What is free, and could go back to the driver once nothing can reach it.
    pub cache: usize,
    /// What the order gave back to the driver.
    pub released: usize,
    /// See [`Pool::limit`](crate::Pool::limit).
    pub limit: Option<usize>,
    /// The limit that it was built with.
    pub first_limit: Option<usize>,
    /// The names of its tags that are asleep.
    pub sleeping_tags: Vec<String>,
}

/// A failure is told by its message.
pub(super) type Reply = Result<PoolStatus, String>;

impl Order {
    pub fn write(self) -> Vec<u64> {
        match self {
            Self::Status => vec![0],
            Self::Trim => vec![1],
            Self::Limit(bytes) => vec![2, bytes as u64],
            Self::Spare(bytes) => vec![3, bytes as u64],
        }
    }

    pub fn read(words: &[u64]) -> Option<Self> {
        match *words {
            [0] => Some(Self::Status),
            [1] => Some(Self::Trim),
            [2, bytes] => Some(Self::Limit(bytes as usize)),
            [3, bytes] => Some(Self::Spare(bytes as usize)),
            _ => None,
        }
    }
}

pub(super) fn write_reply(reply: &Reply) -> Vec<u64> {
    let it = match reply {
        Ok(status) => status,
        Err(message) => return [vec![1], write_text(message, MAX_MESSAGE)].concat(),
    };
    let [limit, first_limit] = [it.limit, it.first_limit].map(|it| it.unwrap_or(usize::MAX));
    let figures = [0, it.live, it.held, it.cache, it.released, limit, first_limit];
    let names = [&it.program].into_iter().chain(it.sleeping_tags.iter().take(MAX_TAGS));
    let names = names.flat_map(|name| write_text(name, MAX_NAME));
    figures.map(|it| it as u64).into_iter().chain(names).collect()
}

pub(super) fn read_reply(words: &[u64]) -> Option<Reply> {
    match *words {
        [0, live, held, cache, released, limit, first_limit, ref names @ ..] => {
            let [live, held, cache, released] = [live, held, cache, released].map(|it| it as usize);
            let [limit, first_limit] = [limit, first_limit].map(|it| if_any(it as usize));
            let mut names = read_texts(names)?.into_iter();
            let (program, sleeping_tags) = (names.next()?, names.collect());
            let status = PoolStatus {
                program,
                live,
                held,
                cache,
                released,
                limit,
                first_limit,
                sleeping_tags,
            };
            Some(Ok(status))
        }
        [1, ref message @ ..] => read_texts(message)?.pop().map(Err),
        _ => None,
    }
}

/// Its length, and then at most `max` of its bytes.
fn write_text(text: &str, max: usize) -> Vec<u64> {
    let bytes = &text.as_bytes()[..text.len().min(max)];
    [vec![bytes.len() as u64], bytemuck::pod_collect_to_vec(bytes)].concat()
}

fn read_texts(mut words: &[u64]) -> Option<Vec<String>> {
    let mut texts = Vec::new();
    while let Some(&len) = words.split_off_first() {
        let text = words.split_off(..len.div_ceil(8) as usize)?;
        texts.push(printable(&bytemuck::cast_slice(text)[..len as usize]));
    }
    Some(texts)
}

/// Text from another process is bound for a terminal, which must find no command in it.
fn printable(bytes: &[u8]) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    String::from_utf8_lossy(bytes).chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(program: &str, sleeping_tags: Vec<String>) -> Reply {
        let (live, held, cache, released, limit, first_limit) = (1, 2, 3, 4, Some(5), None);
        let program = program.into();
        Ok(PoolStatus { program, live, held, cache, released, limit, first_limit, sleeping_tags })
    }

    #[test]
    fn messages_read_as_they_were_written() {
        for order in [Order::Status, Order::Trim, Order::Limit(usize::MAX), Order::Spare(7)] {
            assert_eq!(Order::read(&order.write()), Some(order));
        }
        let tags = ["", "poids réduits", "8 bytes."].map(String::from).into();
        for reply in [named("python", tags), named("", Vec::new()), Err("it failed".into())] {
            assert_eq!(read_reply(&write_reply(&reply)), Some(reply));
        }
    }

    #[test]
    fn a_reply_has_room_for_all_tags_and_no_more() {
        let reply = |len, count| named(&"p".repeat(len), vec!["t".repeat(len); count]);
        let words = write_reply(&reply(MAX_NAME + 1, MAX_TAGS + 1));
        assert_eq!(words.len(), MAX_WORDS);
        assert_eq!(read_reply(&words), Some(reply(MAX_NAME, MAX_TAGS)));
    }

    #[test]
    fn no_control_character_gets_through() {
        let sent = named("\x1b[2J", vec!["a\n\u{9b}\x7f".into()]);
        let shown = named(r"\u{1b}[2J", vec![r"a\n\u{9b}\u{7f}".into()]);
        assert_eq!(read_reply(&write_reply(&sent)), Some(shown));
    }

    #[test]
    fn a_damaged_reply_is_refused() {
        let wrong: [&[u64]; 5] = [&[], &[2], &[0; 7], &[1, 9, 0], &[1, u64::MAX]];
        assert_eq!(wrong.map(read_reply), [const { None }; 5]);
    }
}
