//! Which waiting tensor a wildcard receive takes.
//!
//! Senders are served in rounds. A round has the first tensor of each sender that had any waiting when it
//! began, oldest first. So a sender with a long queue delays the others by one tensor, and not by its queue.

use std::collections::VecDeque;

use compact_str::CompactString;
use hashbrown::HashMap;
use tensorlane_base::Rank;

use super::table::Table;
use crate::key::{Channel, Key};
use crate::parcel::Item;
use crate::request::Arrival;
use crate::sources::Ranks;

/// Past so many names, their rounds are forgotten and begin again.
const MOST_NAMES: usize = 1024;

/// By name, what is left of its round. A tensor that another receive has taken stays until it is looked at.
#[derive(Default)]
pub struct Rounds(HashMap<CompactString, VecDeque<(Arrival, Rank)>>);

impl Rounds {
    /// Whose turn it is among `ranks`, in a job of `size`. If the caller `is_taking` that tensor, the turn passes.
    /// A sender whose first item `is_lost` has no turn.
    #[inline]
    pub fn next(
        &mut self,
        (table, is_lost): (&Table, impl Fn(Rank, &Item<'_>) -> bool),
        (ranks, size): (Ranks<'_>, usize),
        name: &str,
        is_taking: bool,
    ) -> Option<Rank> {
        if !table.has_items() {
            return None;
        }
        if self.0.len() > MOST_NAMES {
            self.0.clear();
        }
        let round = self.0.entry_ref(name).or_default();
        let mut place = 0;
        while let Some(&(arrival, rank)) = round.get(place) {
            let is_due = |(first, item): &(Arrival, _)| *first <= arrival && !is_lost(rank, item);
            if !ranks.contains(rank) {
                place += 1;
            } else if table.next_item(Key::user(rank, name)).is_some_and(is_due) {
                break;
            } else {
                round.remove(place);
            }
        }
        if place == round.len() {
            begin(round, (table, is_lost), (ranks, size), name);
        }
        let next = if is_taking { round.remove(place) } else { round.get(place).copied() };
        next.map(|(_, rank)| rank)
    }
}

/// Adds a round of `ranks`, none of which is in `round`.
fn begin(
    round: &mut VecDeque<(Arrival, Rank)>,
    (table, is_lost): (&Table, impl Fn(Rank, &Item<'_>) -> bool),
    (ranks, size): (Ranks<'_>, usize),
    name: &str,
) {
    let start = round.len();
    let turn =
        |rank, (arrival, item): &(Arrival, _)| (!is_lost(rank, item)).then_some((*arrival, rank));
    match ranks {
        // Passing over an empty slot of the table costs a small part of a lookup.
        Ranks::All if table.item_slots() <= 16 * size => {
            let is_wanted = |key: &Key<'_>| key.channel == Channel::User && key.name == name;
            let firsts = table.first_items().filter(|(key, _)| is_wanted(key));
            round.extend(firsts.filter_map(|(key, first)| turn(key.peer, first)));
        }
        _ => {
            let first = |rank| turn(rank, table.next_item(Key::user(rank, name))?);
            round.extend(ranks.iter(size).filter_map(first));
        }
    }
    round.make_contiguous()[start..].sort_unstable();
}
