//! The state that all connections of a provider share.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use slab::Slab;
use tensorlane_base::{Rank, Result, Settings};
use tensorlane_os::Bell;
use tensorlane_transport::{Event, Pinned, Read};

use super::device::{QpInfo, RailEnd, RailId, Step};
use super::devices::Devices;

pub struct Shared {
    pub rank: Rank,
    /// The most bytes in one READ that the settings allow.
    pub max_read: usize,
    /// How long a pair may be without a working rail.
    pub link_timeout: Duration,
    /// The caller is waiting for its messages to be flushed, so every SEND is signalled.
    pub closing: bool,
    pub devices: Devices,
    /// By [`RailId`].
    pub owners: Slab<Owner>,
    last_serial: u64,
    /// Rung when a task has ended. There is none until the provider has started.
    pub bell: Option<Arc<Bell>>,
    outcomes: (Sender<Outcome>, Receiver<Outcome>),
    pub events: VecDeque<Event>,
    pub counters: Counters,
}

/// Whose a [`RailId`] is.
#[derive(Clone, Copy)]
pub struct Owner {
    pub peer: Rank,
    /// The rail's place in that connection's plan.
    pub rail: usize,
    /// It is never used again, as the id is.
    serial: u64,
}

/// What a step of setting up a rail has come to.
pub enum Progress {
    /// The device is ready to be activated, while this lives.
    Pinned(Option<Pinned>),
    Created(RailEnd),
    Connected(Vec<QpInfo>),
}

struct Outcome {
    id: RailId,
    serial: u64,
    result: Result<Progress>,
}

#[derive(Clone, Copy, Default)]
pub struct Counters {
    /// Work requests posted.
    pub sends: u64,
    pub credit_sends: u64,
    pub reads: u64,
    /// Completions that found READs waiting for room, and those of them that left a queue half empty.
    pub refills: u64,
    pub low_refills: u64,
    pub rail_failures: u64,
    pub rail_recoveries: u64,
}

impl Counters {
    pub fn named(self) -> [(&'static str, u64); 7] {
        [
            ("sends", self.sends),
            ("credit_sends", self.credit_sends),
            ("reads", self.reads),
            ("refills", self.refills),
            ("low_refills", self.low_refills),
            ("rail_failures", self.rail_failures),
            ("rail_recoveries", self.rail_recoveries),
        ]
    }
}

impl Shared {
    pub fn new(rank: Rank, settings: &Settings) -> Self {
        Self {
            rank,
            max_read: settings.max_read,
            link_timeout: settings.link_timeout(),
            closing: false,
            devices: Devices::default(),
            owners: Slab::new(),
            last_serial: 0,
            bell: None,
            outcomes: mpsc::channel(),
            events: VecDeque::new(),
            counters: Counters::default(),
        }
    }

    #[inline]
    pub fn complete(&mut self, read: Read, result: Result<()>) {
        self.events.push_back(read.end(result));
    }

    pub fn new_rail_id(&mut self, peer: Rank, rail: usize) -> RailId {
        self.last_serial += 1;
        self.owners.insert(Owner { peer, rail, serial: self.last_serial })
    }

    /// Has `step` taken for the rail `id`. Its outcome comes from [`next_outcome`](Self::next_outcome).
    pub fn take_step<T: 'static>(&mut self, id: RailId, step: Step<T>, wrap: fn(T) -> Progress) {
        let serial = self.owners[id].serial;
        let sender = self.outcomes.0.clone();
        // It fails only if the provider has been dropped.
        let report = move |result: Result<T>| {
            let _ = sender.send(Outcome { id, serial, result: result.map(wrap) });
        };
        match step {
            Step::Done(result) => report(result),
            Step::Slow(work) => {
                let bell = self.bell.clone();
                self.events.push_back(Event::Task(Box::new(move || {
                    report(work());
                    bell.iter().for_each(|bell| bell.ring());
                })));
            }
        }
    }

    /// The outcome of a step, for a rail that still has its id.
    pub fn next_outcome(&mut self) -> Option<(RailId, Result<Progress>)> {
        let is_current =
            |it: &Outcome| self.owners.get(it.id).is_some_and(|o| o.serial == it.serial);
        self.outcomes.1.try_iter().find(is_current).map(|it| (it.id, it.result))
    }
}
