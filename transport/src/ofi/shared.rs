//! The state that all the wires of a provider share.

use std::collections::VecDeque;
use std::time::Duration;

use tensorlane_base::Rank;

use super::alarms::Alarms;
use super::frame::{self, Signal, WireId};
use super::port::Port;
use crate::Event;

/// The longest nap while the provider has work that it may not announce.
pub const BUSY_NAP: Duration = Duration::from_millis(1);

pub struct Shared {
    pub port: Port,
    pub alarms: Alarms,
    pub events: VecDeque<Event>,
    pub counters: Counters,
    /// The most bytes in one `fi_read` that the settings allow.
    pub max_read: usize,
    /// The caller is waiting for its messages to be flushed, so every frame asks to be acknowledged.
    pub is_closing: bool,
    /// The wires that have something to post which the endpoint has refused, longest first.
    pub refused: VecDeque<usize>,
}

#[derive(Default)]
pub struct Counters {
    pub sends: u64,
    /// These are among the sends.
    pub credit_sends: u64,
    pub reads: u64,
    /// Frames that came for no wire, and errors that named no operation.
    pub refused: u64,
    pub replacements: u64,
}

impl Shared {
    pub fn new(port: Port, alarms: Alarms, max_read: usize) -> Self {
        Self {
            port,
            alarms,
            events: VecDeque::new(),
            counters: Counters::default(),
            max_read,
            is_closing: false,
            refused: VecDeque::new(),
        }
    }

    pub fn signal(&mut self, peer: Rank, to: WireId, signal: Signal) {
        self.events.push_back(Event::Signal { peer, bytes: frame::emit(&(to, signal)) });
    }
}
