//! Walks a pickle's opcodes, building nothing, and copies those that are safe to decode.
//!
//! The decoder alone would pass over code in silence, recurse to any depth, and copy a shared value
//! for each use. So the copy shares only short strings and pairs of numbers, such as the id of a
//! pool, and has `None` for any other second use.
//! What a snapshot shares is its stack frames, which are most of the file and are never read.

use std::io::{self, BufRead, Read};

use super::opcode::{self, Effect, LONG_BINGET, LONG_BINPUT, NONE};

const MAX_DEPTH: u8 = 32;
/// Bounds the decoder's memory. Each value takes about [`VALUE_BYTES`] there.
const MAX_VALUES: u64 = 100_000_000;
const VALUE_BYTES: u64 = 32;
/// The decoder leaves room for this many in a container that is made from a mark.
const MARK_VALUES: u64 = 128;
const MAX_SHARED_BYTES: u64 = 255;
const DAMAGED: &str = "the pickle is damaged";

#[derive(Default)]
struct Screen {
    copy: Vec<u8>,
    /// How deeply each value on the stack is nested.
    depths: Vec<u8>,
    /// The lengths of `depths` and of `copy` at each open mark.
    marks: Vec<(usize, usize)>,
    /// Whether each entry of the memo is in the copy.
    memo: Vec<bool>,
    is_top_short: bool,
    /// How many of the last opcodes in a row pushed a number.
    numbers: u64,
    values: u64,
}

/// The copy of the pickle that `input` starts with.
pub fn screen(mut input: impl BufRead) -> Result<Vec<u8>, String> {
    let mut screen = Screen::default();
    while screen.step(&mut input)? {}
    // Reading on also makes gzip check its sum.
    match input.fill_buf().map_err(cause)? {
        [] => Ok(screen.copy),
        _ => Err("there is more after the end of the pickle: give one snapshot to a file".into()),
    }
}

impl Screen {
    /// Takes one opcode, and says whether more follow.
    fn step(&mut self, input: &mut impl Read) -> Result<bool, String> {
        let mut bytes = [0; 9];
        input.read_exact(&mut bytes[..1]).map_err(cause)?;
        let (effect, width) = opcode::of_data(bytes[0]).ok_or_else(|| refusal(bytes[0]))?;
        input.read_exact(&mut bytes[1..=width]).map_err(cause)?;
        let [_, operand @ ..] = bytes;
        let operand = u64::from_le_bytes(operand);
        if let Effect::Nothing = effect {
            return Ok(true);
        }
        let numbers = std::mem::take(&mut self.numbers);
        match effect {
            Effect::Put => return self.put((width > 0).then_some(operand)).map(|()| true),
            Effect::Get => return self.get(operand).map(|()| true),
            // The decoder refuses one past 63 bits, such as the line of a frame that has none.
            Effect::PushLong if operand > 8 => {
                io::copy(&mut input.take(operand), &mut io::sink()).map_err(cause)?;
                self.copy.push(NONE);
                return self.push(0).map(|()| true);
            }
            Effect::Push => {
                self.numbers = if width > 0 { numbers + 1 } else { 0 };
                self.push(0)?;
            }
            Effect::PushBytes | Effect::PushLong => {
                self.count(operand / VALUE_BYTES).and_then(|()| self.push(0))?
            }
            Effect::Mark if self.marks.len() == usize::from(MAX_DEPTH) => return Err(too_deep()),
            Effect::Mark => self.marks.push((self.depths.len(), self.copy.len() + 1)),
            Effect::Wrap(count) => {
                self.count(if count.is_none() { MARK_VALUES } else { 0 })?;
                self.take(count).and_then(|depth| self.push(depth))?;
                self.is_top_short = count == Some(2) && numbers >= 2;
            }
            Effect::Fill(count) => self.fill(count)?,
            Effect::Extend => self.shorten_blank_list().and_then(|()| self.fill(None))?,
            Effect::Nothing | Effect::Stop => {}
        }
        self.copy.extend(&bytes[..=width]);
        if let Effect::PushBytes | Effect::PushLong = effect {
            // If it is cut short, so is the next opcode.
            input.take(operand).read_to_end(&mut self.copy).map_err(cause)?;
            self.is_top_short = operand <= MAX_SHARED_BYTES;
        }
        Ok(!matches!(effect, Effect::Stop))
    }

    fn count(&mut self, values: u64) -> Result<(), String> {
        self.values += values;
        if self.values > MAX_VALUES {
            return Err(format!(
                "the pickle is over the limit of {MAX_VALUES} values: record with a lower \
                 `max_entries`"
            ));
        }
        Ok(())
    }

    fn push(&mut self, depth: u8) -> Result<(), String> {
        self.depths.push(depth);
        self.is_top_short = false;
        self.count(1)
    }

    /// Pops `count` values, or those since the mark, and gives the depth of what would hold them.
    fn take(&mut self, count: Option<usize>) -> Result<u8, String> {
        let start = match count {
            Some(count) => self.depths.len().checked_sub(count),
            None => self.marks.pop().map(|(start, _)| start),
        };
        let start = start.filter(|&start| start <= self.depths.len()).ok_or(DAMAGED)?;
        let depth = 1 + self.depths.drain(start..).max().unwrap_or(0);
        self.is_top_short = false;
        if depth <= MAX_DEPTH { Ok(depth) } else { Err(too_deep()) }
    }

    fn fill(&mut self, count: Option<usize>) -> Result<(), String> {
        let depth = self.take(count)?;
        let container = self.depths.last_mut().ok_or(DAMAGED)?;
        *container = depth.max(*container);
        Ok(())
    }

    /// Keeps one `None` of a run that has nothing else, as a stack of known frames becomes.
    fn shorten_blank_list(&mut self) -> Result<(), String> {
        let &(_, start) = self.marks.last().ok_or(DAMAGED)?;
        if self.copy[start..].iter().all(|&byte| byte == NONE) {
            self.values -= (self.copy.len() - start).saturating_sub(1) as u64;
            self.copy.truncate(start + 1);
        }
        Ok(())
    }

    fn put(&mut self, index: Option<u64>) -> Result<(), String> {
        let next = self.memo.len() as u32;
        if index.is_some_and(|index| index != u64::from(next)) {
            return Err(format!("{DAMAGED}: its memo is not filled in order"));
        }
        let is_kept = std::mem::take(&mut self.is_top_short);
        self.memo.push(is_kept);
        if is_kept {
            self.copy.push(LONG_BINPUT);
            self.copy.extend(next.to_le_bytes());
        }
        self.count(1)
    }

    fn get(&mut self, index: u64) -> Result<(), String> {
        if *self.memo.get(index as usize).ok_or(DAMAGED)? {
            self.copy.push(LONG_BINGET);
            self.copy.extend((index as u32).to_le_bytes());
        } else {
            self.copy.push(NONE);
        }
        self.push(0)
    }
}

fn refusal(byte: u8) -> String {
    match opcode::of_code(byte) {
        Some(name) => format!(
            "this pickle names code ({name}), which no memory snapshot does: nothing in it was run"
        ),
        None => format!("{DAMAGED}, or older than protocol 2: it has the opcode {byte:#04x}"),
    }
}

fn too_deep() -> String {
    format!("the pickle is nested over the limit of {MAX_DEPTH} levels")
}

fn cause(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the pickle is cut short".into(),
        _ => error.to_string(),
    }
}
