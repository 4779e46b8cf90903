//! Parts of a user's file for a message, short and safe to print.

/// The start of `text` for a message, safe to print on a terminal.
pub fn quote(text: &str) -> String {
    let start: String = text.chars().take(40).collect();
    format!("`{}{}`", start.escape_debug(), if start.len() < text.len() { "..." } else { "" })
}

/// The first `count` characters of a message from elsewhere, safe to print on a terminal.
pub fn clip(text: &str, count: usize) -> String {
    let start: String = text.chars().take(count).collect();
    let rest = if start.len() < text.len() { "..." } else { "" };
    start.replace(char::is_control, "?") + rest
}
