//! The tag that each thread allocates under, and the names that any thread has used.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use vmpool::internal::check_tag_name;
use vmpool_lock::sync::Unpoisoned;

use crate::status::vmpool_status::VMPOOL_INVALID_ARGUMENT;
use crate::status::{Failure, Outcome};

/// They are never freed, so that C may keep a pointer to one.
static NAMES: Mutex<BTreeSet<Name>> = Mutex::new(BTreeSet::new());

/// Spares a program with no tags the look at a thread-local, which is slow in a shared library.
static HAS_NAMES: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CURRENT: Cell<Option<Name>> = const { Cell::new(None) };
}

/// A tag's name that [`set_tag`] has accepted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// The same as `text`, with its terminator.
    pub c_text: &'static CStr,
    /// It is valid UTF-8.
    pub text: &'static str,
}

impl Name {
    /// Fails for a name that no thread has set, since that is most likely a slip.
    pub fn known(name: &CStr) -> Outcome<Self> {
        let names = NAMES.lock().unpoisoned();
        names.iter().find(|it| it.c_text == name).copied().ok_or_else(|| {
            let known: Vec<_> = names.iter().map(|it| it.text).collect();
            let message = format!("there is no tag {name:?}: the tags so far are {known:?}");
            Failure::new(VMPOOL_INVALID_ARGUMENT, message)
        })
    }

    fn add(name: &CStr) -> Outcome<Self> {
        let mut names = NAMES.lock().unpoisoned();
        if let Some(&known) = names.iter().find(|it| it.c_text == name) {
            return Ok(known);
        }
        let not_utf8 = |_| Failure::new(VMPOOL_INVALID_ARGUMENT, "a tag's name is UTF-8");
        let text = name.to_str().map_err(not_utf8)?;
        check_tag_name(text)?;
        let name = Self { c_text: Box::leak(name.into()), text: Box::leak(text.into()) };
        names.insert(name);
        HAS_NAMES.store(true, Relaxed);
        Ok(name)
    }
}

/// This thread's tag.
#[inline(always)]
pub fn current_tag() -> Option<Name> {
    if HAS_NAMES.load(Relaxed) { CURRENT.get() } else { None }
}

/// As `vmpool_set_tag`.
pub fn set_tag(name: Option<&CStr>) -> Outcome {
    CURRENT.set(name.map(Name::add).transpose()?);
    Ok(())
}
