//! A line on standard error that says what is being measured, if that is a terminal.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;

/// What is being measured. It is empty while nothing is shown.
static LABEL: Mutex<String> = Mutex::new(String::new());

/// Replaces the line. Only rank 0 calls it.
pub fn show(label: String) {
    if io::stderr().is_terminal()
        && let Ok(mut shown) = LABEL.lock()
    {
        draw(&label);
        *shown = label;
    }
}

/// Adds how much of that is done, from 0 to 1, if a line is shown.
pub fn advance(done: f64) {
    if let Ok(label) = LABEL.lock()
        && !label.is_empty()
    {
        draw(&format!("{label}: {:.0}%", done.min(1.0) * 100.0));
    }
}

/// Erases the line, so that other output starts on a clean one.
pub fn clear() {
    if let Ok(mut label) = LABEL.lock()
        && !std::mem::take(&mut *label).is_empty()
    {
        draw("");
    }
}

/// The cursor is left at the start of the line, so an unexpected message overwrites it.
fn draw(text: &str) {
    let _ = io::stderr().write_all(format!("\r\x1b[K{text:.79}\r").as_bytes());
}
