//! Which two endpoints a wire runs between, as either end replaces its own.
//!
//! The end that is about to close its endpoint says `Moving`. The other stops posting, and says
//! `Drained` when nothing of its own is in flight. After `Moved` both go on from what was last
//! acknowledged. A peer that only shares the endpoint with a broken wire therefore loses no
//! operation, and has no cause to replace its own.

use tensorlane_base::{Rank, Result};

use super::endpoint::Target;
use super::frame::{Location, Signal, WireId};
use super::shared::Shared;

/// Where a wire posts to.
#[derive(Clone, Copy)]
pub struct Destination {
    pub target: Target,
    pub wire: WireId,
    /// Of the peer's endpoint.
    pub generation: u64,
}

#[derive(Default)]
pub struct Route {
    /// The other end, once we have its address.
    remote: Option<WireId>,
    /// `None` while the peer is moving.
    theirs: Option<Location>,
    /// The generation of our endpoint that the peer takes to be open.
    announced: Option<u64>,
    /// `None` while the wire is paused.
    destination: Option<Destination>,
    /// The generations for which `Drained` has yet to go, and to come.
    owes_drained: Option<u64>,
    awaits_drained: Option<u64>,
}

impl Route {
    /// For a wire whose address has this location.
    pub fn new(ours: Option<&Location>) -> Self {
        Self { announced: ours.map(|it| it.generation), ..Self::default() }
    }

    pub fn connect(&mut self, remote: WireId, theirs: Option<Location>) {
        self.remote = Some(remote);
        self.theirs = theirs;
    }

    #[inline]
    pub fn has_remote(&self) -> bool {
        self.remote.is_some()
    }

    #[inline]
    pub fn destination(&self) -> Option<Destination> {
        self.destination
    }

    pub fn pause(&mut self) {
        self.destination = None;
    }

    pub fn awaits_drained(&self) -> bool {
        self.awaits_drained.is_some()
    }

    /// Says whether the peer's endpoint is changing.
    pub fn handle_signal(&mut self, signal: Signal) -> bool {
        match signal {
            Signal::Drained(generation) => {
                self.awaits_drained.take_if(|it| *it == generation);
                return false;
            }
            Signal::Moving(generation) => {
                self.theirs = None;
                self.owes_drained = Some(generation);
            }
            Signal::Moved(location) => self.theirs = Some(location),
        }
        self.pause();
        true
    }

    /// Sends the signals that are due from a paused wire, and says whether one told of a new endpoint.
    pub fn inform(&mut self, shared: &mut Shared, peer: Rank, is_drained: bool) -> bool {
        let Some(remote) = self.remote else { return false };
        if let Some(generation) = self.owes_drained.take_if(|_| is_drained) {
            shared.signal(peer, remote, Signal::Drained(generation));
        }
        match shared.port.location() {
            Some(ours) if self.announced == Some(ours.generation) => false,
            Some(ours) => {
                self.announced = Some(ours.generation);
                self.awaits_drained = None;
                shared.signal(peer, remote, Signal::Moved(ours));
                true
            }
            None => {
                if let Some(generation) = self.announced.take() {
                    self.awaits_drained = Some(generation);
                    shared.signal(peer, remote, Signal::Moving(generation));
                }
                false
            }
        }
    }

    /// Ends the pause if both endpoints are open, and says whether they are.
    pub fn resume(&mut self, shared: &mut Shared) -> Result<bool> {
        let is_open = shared.port.is_open();
        let endpoint = shared.port.endpoint_mut().filter(|_| is_open);
        if let (Some(wire), Some(theirs), Some(endpoint)) = (self.remote, &self.theirs, endpoint) {
            let target = endpoint.target(&theirs.name)?;
            self.destination = Some(Destination { target, wire, generation: theirs.generation });
        }
        Ok(self.destination.is_some())
    }
}
