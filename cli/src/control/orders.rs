//! `vmpool trim` and `vmpool limit`: one order to each pool of a process, and what came of it.

use vmpool::internal::{PendingOrder, PoolStatus, RemotePool};
use vmpool_cli::error::{Error, Result};
use vmpool_cli::output;
use vmpool_cli::size::{Bytes, parse_limit};

use super::survey::{Replies, order_all, short_card, survey};

/// The pools that an order is for.
#[derive(clap::Args)]
pub struct Target {
    /// A process that `vmpool top` lists
    #[arg(value_name = "PID")]
    process: u32,
    /// Only its pools on the card whose UUID starts like this, such as GPU-1a2b3c4d
    #[arg(long, value_name = "UUID", default_value = "", hide_default_value = true)]
    card: String,
}

#[derive(clap::Args)]
pub struct LimitArgs {
    #[command(flatten)]
    target: Target,
    /// The most that each pool may hold, such as 8GiB, or `reset` for the limit that it started with
    #[arg(value_name = "SIZE", value_parser = parse_new_limit)]
    bytes: usize,
}

/// As the pool takes it.
const RESET: usize = usize::MAX;

pub fn trim(target: &Target) -> Result<()> {
    target.order(RemotePool::trim, |pool| {
        let (released, held) = (size(pool.released), size(pool.held));
        let mut text = format!("Gave back {released}, and holds {held}.");
        if pool.cache > 0 {
            let cache = size(pool.cache);
            text += &format!(" Of that, {cache} is free but was busy, or has been freed since.");
        }
        text
    })
}

pub fn limit(LimitArgs { target, bytes }: &LimitArgs) -> Result<()> {
    target.order(|pool| pool.set_limit(*bytes), |pool| describe_limit(pool, *bytes))
}

fn describe_limit(pool: &PoolStatus, asked: usize) -> String {
    let (live, held) = (size(pool.live), size(pool.held));
    let Some(limit) = pool.limit else { return format!("There is no limit. It holds {held}.") };
    let mut text = format!("The limit is {}. It holds {held}.", size(limit));
    if asked != RESET && pool.first_limit.is_some_and(|first| asked > first) {
        text += " The limit cannot be raised beyond the one that the pool was built with.";
    }
    if pool.held > limit {
        text += &match pool.live > limit {
            true => format!(" Its live memory, {live}, is above the limit and stays."),
            false => format!(" Only {live} is live, but the rest cannot be given back yet."),
        };
        text += " The pool takes no more from the card until it holds less.";
    }
    text
}

impl Target {
    /// Prints a line for each pool that obeys, and fails if any does not.
    fn order(
        &self,
        order: impl Fn(&RemotePool) -> PendingOrder,
        describe: impl Fn(&PoolStatus) -> String,
    ) -> Result<()> {
        // An order may take long, so a process that is stopped is found out first.
        let found = survey(|it| it.process() == self.process && it.card().starts_with(&self.card))?;
        let (listening, silent): (Replies, _) = found.into_iter().partition(|it| it.1.is_ok());
        let mut replies = order_all(listening.into_iter().map(|(pool, _)| pool), order);
        replies.extend(silent);
        if replies.is_empty() {
            return Err(self.no_pool());
        }
        let mut failures = Vec::new();
        for (pool, reply) in replies {
            let name = format!("process {} on {}", self.process, short_card(&pool.card()));
            match reply {
                Ok(status) => output::print(&format!("{name}: {}\n", describe(&status)), false)?,
                Err(error) => failures.push(format!("{name}: {error}")),
            }
        }
        if failures.is_empty() { Ok(()) } else { Err(Error::Fault(failures.join("\n"))) }
    }

    fn no_pool(&self) -> Error {
        let place = if self.card.is_empty() { "" } else { " on that card" };
        Error::BadInput(format!(
            "process {} has no pool{place} that this user can control: `vmpool top` lists those",
            self.process
        ))
    }
}

fn parse_new_limit(text: &str) -> Result<usize, String> {
    if text == "reset" { Ok(RESET) } else { parse_limit(text) }
}

fn size(bytes: usize) -> Bytes {
    Bytes(bytes as u64)
}
