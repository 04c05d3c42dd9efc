//! Formatting lists, sizes and messages for people.

use std::fmt::Display;
use std::io::{self, Write};

pub use tensorlane_os::limits::show_bytes;

use crate::Rank;

/// Joins the first `most` items with commas, and then says how many more there are.
pub fn list_first(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let mut shown = Vec::from_iter(items.by_ref().take(most).map(|item| item.to_string()));
    match items.count() {
        0 => {}
        rest => shown.push(format!("{rest} more")),
    }
    shown.join(", ")
}

/// Lists the first few ranks, and counts the rest.
pub fn list_ranks(ranks: &[Rank]) -> String {
    list_first(ranks.iter().map(|rank| format!("rank {rank}")), 16)
}

/// Lists the first few names in sorted order, and counts the rest.
pub fn list_names<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let mut names = Vec::from_iter(names);
    if names.is_empty() {
        return "nothing".into();
    }
    names.sort_unstable();
    list_first(names.iter().map(|name| format!("'{name:.80}'")), 10)
}

/// Prints one line on standard error, in one write so that ranks do not mix their lines.
pub fn complain(message: impl Display) {
    // There is nowhere else to say that this failed.
    let _ = io::stderr().write_all(format!("tensorlane: {message}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_ends_with_a_count() {
        assert_eq!([0, 2, 5].map(|len| list_first(0..len, 2)), ["", "0, 1", "0, 1, 3 more"]);
        assert!(list_ranks(&Vec::from_iter(0..20)).ends_with("rank 14, rank 15, 4 more"));
        assert_eq!(list_names(["b", "a"].into_iter()), "'a', 'b'");
    }
}
