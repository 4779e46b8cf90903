//! Turns a request into a decision, which the heap then carries out. It changes nothing itself.

mod cut;
mod decide;
mod history;
mod search;

pub(crate) use self::decide::{Decision, Effort, Policy, Situation};
pub(crate) use self::search::{Obstacle, Request, Site, Stitch};
