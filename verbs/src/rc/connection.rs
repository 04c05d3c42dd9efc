//! The life of a connection: joining queue pairs, trying them, and ending them.
//!
//! Each pair of ports that may be joined is a rail, and each rail is tried with a READ. The first
//! in order that works carries the messages, and all that work share the reads.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use slab::Slab;
use tensorlane_base::{Error, Rank, Result, bail, error};

use super::Hardware;
use super::address::{Address, End, Path, pair};
use super::device::{Completion, Limits, Terms};
use super::messages::{Window, window};
use super::rail::{Health, Rail, Work};
use super::reads::Reading;
use crate::{Event, Proofs, Read};
use tensorlane_transport::ended;

pub enum Stage {
    /// Our queue pairs, each with its device, wait for the peer's address.
    Opened(Vec<(usize, End)>),
    Trying,
    Ready {
        primary: usize,
    },
    /// The queue pairs are destroyed, and their last completions are being collected. With no
    /// error, the caller asked for this and wants no more messages.
    Ending {
        error: Option<Error>,
        was_ready: bool,
    },
}

pub struct Connection {
    pub peer: Rank,
    pub stage: Stage,
    proofs: Proofs,
    pub rails: Vec<Rail>,
    /// Why each rail that was left out was.
    failures: Vec<String>,
    /// A queue pair could not be destroyed.
    pub undead: bool,

    /// What we may still send, what we have yet to return, and the most that each can be.
    pub credits: usize,
    pub owed: usize,
    pub their_window: usize,
    pub our_window: usize,
    /// Our regions that the peer knows, and those that it is yet to be told to forget.
    pub exposed: HashSet<u64>,
    pub retired: Vec<u64>,

    pub windows: HashMap<u64, Window>,
    pub reads: Slab<Reading>,
    pub unposted: VecDeque<usize>,
    /// Batches that came once the connection was ending. No device has seen them.
    pub late_reads: Vec<Read>,
}

impl Connection {
    /// Makes a queue pair on each device that will, and gives their address.
    pub fn open(hardware: &mut Hardware, peer: Rank, proofs: Proofs) -> Result<(Self, Vec<u8>)> {
        let mut ends = Vec::new();
        let mut refusal = None;
        let doormats = &hardware.regions[&hardware.doormat].keys;
        for (index, device) in hardware.devices.iter_mut().enumerate() {
            let path = device.port().path;
            let mut limits = device.port().limits;
            limits.max_message = limits.max_message.min(hardware.max_read);
            match device.create(peer) {
                Ok(numbers) => {
                    ends.push((index, End { path, limits, numbers, doormat: doormats[index] }));
                }
                Err(error) => _ = refusal.get_or_insert(error.context(&device.port().name)),
            }
        }
        if let (true, Some(error)) = (ends.is_empty(), refusal) {
            return Err(error);
        }
        let address = Address { proof: proofs.ours, ends: ends.iter().map(|it| it.1).collect() };
        let connection = Self {
            peer,
            stage: Stage::Opened(ends),
            proofs,
            rails: Vec::new(),
            failures: Vec::new(),
            undead: false,
            credits: 0,
            owed: 0,
            their_window: 0,
            our_window: 0,
            exposed: HashSet::default(),
            retired: Vec::new(),
            windows: HashMap::default(),
            reads: Slab::new(),
            unposted: VecDeque::new(),
            late_reads: Vec::new(),
        };
        Ok((connection, address.emit()))
    }

    pub fn connect(&mut self, hardware: &mut Hardware, address: &[u8]) -> Result<()> {
        let Stage::Opened(ours) = &self.stage else { bail!(Internal, "it sent a second address") };
        let Address { proof, ends: theirs } = Address::parse(address)?;
        self.proofs.check(&proof)?;
        let near: Vec<_> = ours.iter().map(|(_, end)| end.path).collect();
        let far: Vec<_> = theirs.iter().map(|end| end.path).collect();
        let pairs = match hardware.rank < self.peer {
            true => pair(&near, &far),
            false => pair(&far, &near).into_iter().map(|(j, i)| (i, j)).collect(),
        };
        if pairs.is_empty() {
            let list = |paths: Vec<Path>| paths.iter().map(Path::to_string).collect::<Vec<_>>();
            let [near, far] = [near, far].map(|paths| list(paths).join(", "));
            let rank = hardware.rank;
            let peer = self.peer;
            bail!(
                Unavailable,
                "rank {rank} ({near}) and rank {peer} ({far}) are on no common network; choose \
                 other ports or GIDs with the TENSORLANE_RDMA_ settings"
            );
        }
        for (i, &(device, _)) in ours.iter().enumerate() {
            if pairs.iter().all(|pair| pair.0 != i) {
                // It was never connected, so it can do no harm even if it stays.
                let _ = hardware.devices[device].destroy(self.peer);
            }
        }
        let rail = |(i, j): (usize, usize)| {
            let (device, End { limits: near, .. }) = ours[i];
            let mut far = theirs[j];
            far.limits = Limits {
                mtu: near.mtu.min(far.limits.mtu),
                max_message: near.max_message.min(far.limits.max_message),
                reads: near.reads.min(far.limits.reads),
                receives: far.limits.receives,
            };
            Rail::new(device, far)
        };
        self.rails = pairs.into_iter().map(rail).collect();
        self.stage = Stage::Trying;
        for index in 0..self.rails.len() {
            let Rail { device, far: End { path, numbers, limits, .. }, .. } = self.rails[index];
            let terms = Terms { path, numbers, mtu: limits.mtu, reads: limits.reads };
            if let Err(error) = hardware.devices[device].connect(self.peer, &terms) {
                self.handle_failure(hardware, index, error)?;
            }
        }
        Ok(())
    }

    /// Tries every rail, with a packet of full length since a switch may drop only those. Before the
    /// peer has connected its end, a packet would be dropped and cost a timeout.
    pub fn greet(&mut self, hardware: &mut Hardware) -> Result<()> {
        for index in 0..self.rails.len() {
            let rail = &self.rails[index];
            if rail.health == Health::Untried
                && rail.can_read()
                && let Err(error) = self.probe(hardware, index, rail.far.limits.mtu)
            {
                self.handle_failure(hardware, index, error)?;
            }
        }
        Ok(())
    }

    /// Takes in a completion from `device`, and says whether `body` holds a message for the caller.
    /// After an error the connection must be ended.
    #[inline]
    pub fn handle(
        &mut self,
        hardware: &mut Hardware,
        device: usize,
        completion: Completion,
        body: &[u8],
    ) -> Result<bool> {
        let Some(index) = self.rails.iter().position(|rail| rail.device == device) else {
            return Ok(false);
        };
        match completion {
            Completion::Message { immediate, len } => {
                let wanted = !matches!(self.stage, Stage::Ending { error: None, .. });
                return Ok(wanted && self.receive(immediate, &body[..len])?);
            }
            Completion::Done(id) => {
                while let Some(work) = self.rails[index].retire(id) {
                    match work {
                        Work::Send { .. } => {}
                        Work::Piece { read, len } => self.landed(hardware, read, len),
                        Work::Probe if self.rails[index].health == Health::Untried => {
                            self.rails[index].health = Health::Working;
                            self.choose_primary(hardware)?;
                        }
                        Work::Probe => {}
                    }
                }
            }
            Completion::Failed(error) => self.handle_failure(hardware, index, error)?,
            Completion::Destroyed => self.rails[index].health = Health::Gone,
            Completion::Busy => {}
        }
        Ok(false)
    }

    /// Posts whatever has been waiting for room.
    #[inline]
    pub fn advance(&mut self, hardware: &mut Hardware) -> Result<()> {
        let Stage::Ready { primary } = self.stage else { return Ok(()) };
        self.send_dues(hardware)?;
        self.post_reads(hardware)?;
        if hardware.closing && self.rails[primary].ends_quietly() && self.rails[primary].can_read()
        {
            self.probe(hardware, primary, 8)?;
        }
        Ok(())
    }

    /// A rail that never worked is left out. One that did takes the connection with it.
    #[cold]
    fn handle_failure(
        &mut self,
        hardware: &mut Hardware,
        index: usize,
        error: Error,
    ) -> Result<()> {
        let rail = &self.rails[index];
        let port = &hardware.devices[rail.device].port().name;
        let error = error.context(format_args!("from {port} to {}", rail.far.path));
        match rail.health {
            Health::Draining | Health::Gone => return Ok(()),
            Health::Working => return Err(error),
            Health::Untried => self.destroy(hardware, index),
        }
        self.failures.push(error.to_string());
        self.choose_primary(hardware)
    }

    fn choose_primary(&mut self, hardware: &mut Hardware) -> Result<()> {
        let Stage::Trying = &self.stage else { return Ok(()) };
        let primary = self.rails.iter().position(Rail::is_alive);
        let primary = primary.ok_or_else(|| error!(Unavailable, "{}", self.failures.join("; ")))?;
        let rail = &self.rails[primary];
        if rail.health == Health::Working {
            let device = &mut hardware.devices[rail.device];
            device.carry_messages(self.peer)?;
            self.our_window = window(device.port().limits.receives);
            self.their_window = window(rail.far.limits.receives);
            self.credits = self.their_window;
            self.stage = Stage::Ready { primary };
            hardware.events.push_back(Event::Connected { peer: self.peer });
        }
        Ok(())
    }

    fn destroy(&mut self, hardware: &mut Hardware, index: usize) {
        let rail = &mut self.rails[index];
        if rail.is_alive() {
            rail.health = Health::Draining;
            self.undead |= hardware.devices[rail.device].destroy(self.peer).is_err();
        }
    }

    /// Destroys every queue pair. `error` is what to report once their messages are delivered.
    #[cold]
    pub fn end(&mut self, hardware: &mut Hardware, error: Option<Error>) {
        let was_ready = match &mut self.stage {
            Stage::Ending { error: first, .. } => return drop(first.take_if(|_| error.is_none())),
            Stage::Opened(ends) => {
                ends.iter()
                    .for_each(|&(device, _)| _ = hardware.devices[device].destroy(self.peer));
                false
            }
            Stage::Trying => false,
            Stage::Ready { .. } => true,
        };
        (0..self.rails.len()).for_each(|index| self.destroy(hardware, index));
        self.stage = Stage::Ending { error, was_ready };
    }

    /// If nothing more can come of the connection, gives its last events and says so.
    #[inline]
    pub fn conclude(&mut self, hardware: &mut Hardware) -> bool {
        let Stage::Ending { error, was_ready } = &mut self.stage else { return false };
        if self.rails.iter().any(|rail| rail.health != Health::Gone) {
            return false;
        }
        let peer = self.peer;
        let error = error.take();
        let fenced = *was_ready && !self.undead;
        hardware.events.extend(error.clone().map(|error| Event::Failed { peer, error }));
        self.fail_reads(hardware, &error.unwrap_or_else(ended));
        hardware.events.extend(fenced.then_some(Event::Revoked { peer }));
        true
    }

    pub fn is_flushed(&self) -> bool {
        !matches!(self.stage, Stage::Ready { primary } if self.rails[primary].has_sends())
    }

    /// The rails, for people.
    pub fn describe(&self, hardware: &Hardware) -> Vec<String> {
        let describe = |rail: &Rail| {
            let port = &hardware.devices[rail.device].port().name;
            let doubt = if rail.health == Health::Untried { " (being tried)" } else { "" };
            format!("{port} to {}, MTU {}{doubt}", rail.far.path, rail.far.limits.mtu)
        };
        let failures = self.failures.iter().map(|why| format!("left out: {why}"));
        self.rails.iter().filter(|rail| rail.is_alive()).map(describe).chain(failures).collect()
    }

    pub fn troubles(&self) -> Option<Vec<String>> {
        self.rails.iter().all(|rail| rail.health != Health::Untried).then(|| self.failures.clone())
    }
}
