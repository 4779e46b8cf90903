//! `vmpool top`: a table of this user's pools.

use std::time::Duration;
use std::{fmt, thread};

use console::Term;
use serde::Serialize;
use vmpool::internal::{PoolStatus, RemotePool};
use vmpool_cli::error::{Error, Result};
use vmpool_cli::output;
use vmpool_cli::size::Bytes;

use super::survey::{short_card, survey};
use crate::grid::Grid;

/// Each look locks every pool's heap for a moment.
const REFRESH: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Only the pools of these processes
    #[arg(value_name = "PID")]
    processes: Vec<u32>,
    /// Print one JSON document, and do not refresh
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    pools: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    pid: u32,
    card: String,
    shares: bool,
    #[serde(flatten)]
    reply: Reply,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Reply {
    Figures {
        program: String,
        live_bytes: usize,
        held_bytes: usize,
        limit_bytes: Option<usize>,
        sleeping_tags: Vec<String>,
    },
    Failure {
        error: String,
    },
}

pub fn run(Args { processes, json }: &Args) -> Result<()> {
    let terminal = Term::stdout();
    loop {
        let replies = survey(|pool| processes.is_empty() || processes.contains(&pool.process()))?;
        let listing = Listing { pools: replies.into_iter().map(Row::new).collect() };
        if *json || !terminal.is_term() {
            return output::print(&listing, *json);
        }
        let failed = |why| Error::Fault(format!("cannot write to the terminal: {why}"));
        terminal.clear_screen().map_err(failed)?;
        output::print(&listing, false)?;
        thread::sleep(REFRESH);
    }
}

impl Row {
    fn new((pool, status): (RemotePool, vmpool::Result<PoolStatus>)) -> Self {
        let reply = match status {
            Ok(PoolStatus { program, live, held, limit, sleeping_tags, .. }) => Reply::Figures {
                program,
                live_bytes: live,
                held_bytes: held,
                limit_bytes: limit,
                sleeping_tags,
            },
            Err(error) => Reply::Failure { error: error.to_string() },
        };
        Self { pid: pool.process(), card: pool.card(), shares: pool.shares(), reply }
    }

    fn cells(&self) -> Vec<String> {
        let Self { pid, card, shares, reply } = self;
        let (card, shares) = (short_card(card).into(), if *shares { "yes" } else { "no" }.into());
        let Reply::Figures { program, live_bytes, held_bytes, limit_bytes, sleeping_tags } = reply
        else {
            return vec![pid.to_string(), card, shares];
        };
        let size = |bytes: &usize| Bytes(*bytes as u64).to_string();
        let limit = limit_bytes.as_ref().map_or("none".into(), size);
        let process = format!("{pid} {program}");
        let mut cells = vec![process, card, shares, size(live_bytes), size(held_bytes), limit];
        cells.extend((!sleeping_tags.is_empty()).then(|| sleeping_tags.join(", ")));
        cells
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut grid = Grid::new(&["process", "card", "shares", "live", "held", "limit", "asleep"]);
        self.pools.iter().for_each(|row| grid.row(row.cells()));
        write!(f, "{grid}")?;
        self.pools.iter().try_for_each(|row| match &row.reply {
            Reply::Failure { error } => writeln!(f, "{}: {error}", row.pid),
            Reply::Figures { .. } => Ok(()),
        })
    }
}
