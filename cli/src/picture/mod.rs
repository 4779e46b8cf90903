//! `--html`: one page with no script, which loads nothing from anywhere.

mod address_map;
mod page;
mod recording;
mod timeline;

pub use page::Page;
pub use recording::Recording;
