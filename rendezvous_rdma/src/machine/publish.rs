//! Published tensors and sets. A lookup is answered with an offer that the reader keeps as a lease,
//! and reads as often as it likes with no further word to the owner.
//!
//! A set is offered as one tensor, its manifest, which says where the others are and keeps them.

use std::sync::Arc;

use smallvec::SmallVec;
use tensorlane_base::{Error, Rank, Result, bail, ensure, error, list_names};
use tensorlane_memory_registry::Home;
use tensorlane_tensor::{Allocator, Buffer, Tensor};
use tensorlane_transport::{Segment, Span};

use super::Machine;
use super::request::{Owner, RequestId, Source, Stage, Want};
use crate::key::{Channel, Key};
use crate::parcel::{Body, Destination, Header, Item, OfferId, Parcel};
use crate::wire::{Notice, Outgoing, Version, Wanted};

/// The most lookups that may wait for a version at one rank.
const MAX_WATCHERS: usize = 1 << 18;

/// What a name stands for.
#[derive(Clone)]
pub struct Publication {
    /// The tensor, or the set's manifest.
    pub parcel: Parcel,
    pub set: Option<Arc<Set>>,
}

pub struct Set {
    pub version: u64,
    /// In the arena, and in the manifest's order.
    pub tensors: Vec<Tensor>,
    /// Those that they are in.
    pub regions: Vec<u64>,
}

impl Publication {
    fn version(&self) -> Option<u64> {
        self.set.as_ref().map(|set| set.version)
    }
}

impl Machine {
    /// Publishes what is in the arena under `name`, or with `None` withdraws the name. Gives what
    /// had it, on which leases go on.
    pub fn publish(&mut self, name: &str, new: Option<Publication>) -> Result<Option<Publication>> {
        self.check(Key { peer: self.config.rank, channel: Channel::User, name })?;
        let Some(new) = new else { return Ok(self.published.remove(name)) };
        let (version, now) =
            (new.version(), self.published.get(name).and_then(Publication::version));
        if let Some((version, now)) = version.zip(now) {
            ensure!(
                version > now,
                InvalidArgument,
                "version {version} is not later than {now}, which is published"
            );
        }
        let old = self.published.insert(name.into(), new);
        let is_due = |(wanted, least): &(_, u64)| *wanted == name && Some(*least) <= version;
        for (peer, lookup) in
            Vec::from_iter(self.watchers.iter().filter(|it| is_due(it.1)).map(|it| *it.0))
        {
            self.watchers.remove(&(peer, lookup));
            self.handle_lookup(
                Key { peer, channel: Channel::Publish(lookup), name },
                Wanted::Set(Version::Current),
            );
        }
        Ok(old)
    }

    /// What this rank has published as `name`, or `None` if that is to be waited for.
    pub fn published(&self, name: &str, wanted: Wanted) -> Result<Option<Publication>> {
        self.check_rank(self.config.rank)?;
        let found = self.published.get(name);
        match (wanted, found.map(Publication::version)) {
            (Wanted::Set(Version::AtLeast(_)), None) => return Ok(None),
            (_, None) => return Err(self.not_published()),
            (Wanted::Tensor, Some(Some(_))) => {
                bail!(InvalidArgument, "that is a set, not one tensor")
            }
            (Wanted::Set(_), Some(None)) => bail!(InvalidArgument, "that is one tensor, not a set"),
            (Wanted::Set(Version::AtLeast(least)), Some(Some(now))) if now < least => {
                return Ok(None);
            }
            (Wanted::Set(Version::Exactly(version)), Some(Some(now))) => {
                ensure!(
                    version == now,
                    NotFound,
                    "version {version} is not published; version {now} is"
                );
            }
            _ => {}
        }
        Ok(found.cloned())
    }

    fn not_published(&self) -> Error {
        let names = list_names(self.published.keys().map(|name| name.as_str()));
        error!(NotFound, "nothing has that name; rank {} publishes {names}", self.config.rank)
    }

    /// Asks a rank for a lease. Gives the key that the request waits under. This rank itself answers
    /// only that there is something to find.
    pub fn look_up<'a>(
        &mut self,
        peer: Rank,
        name: &'a str,
        wanted: Wanted,
    ) -> (Key<'a>, RequestId) {
        self.lookups += 1;
        let key = Key { peer, channel: Channel::Publish(self.lookups), name };
        let id = self.receive(key, Want::Lease, Owner::Caller);
        if !self.requests.is_done(id) {
            self.tell_owner(key, wanted);
        }
        (key, id)
    }

    pub fn tell_owner(&mut self, key: Key<'_>, wanted: Wanted) {
        match key.peer == self.config.rank {
            true => self.handle_lookup(key, wanted),
            false if self.check(key).is_ok() => self.post(key.peer, Outgoing::Lookup(&key, wanted)),
            false => {}
        }
    }

    pub(super) fn handle_lookup(&mut self, key: Key<'_>, wanted: Wanted) {
        // Our `Closing` is on its way, and answers for us.
        let (false, Channel::Publish(lookup)) = (self.closing, key.channel) else { return };
        let found = match (wanted, self.published(key.name, wanted)) {
            (Wanted::Nothing, _) => return drop(self.watchers.remove(&(key.peer, lookup))),
            (Wanted::Set(Version::AtLeast(least)), Ok(None))
                if self.watchers.len() < MAX_WATCHERS =>
            {
                return drop(self.watchers.insert((key.peer, lookup), (key.name.into(), least)));
            }
            (_, found) => found.transpose().unwrap_or_else(|| {
                Err(error!(
                    ResourceExhausted,
                    "{MAX_WATCHERS} calls are waiting for versions there"
                ))
            }),
        };
        let reserved = self.reserve(key.peer);
        self.peers[key.peer].unconsumed += usize::from(reserved.is_err());
        let found = reserved.and(found);
        if key.peer == self.config.rank {
            let item =
                |it: Publication| Item::Tensor(it.parcel.header, Body::Here(it.parcel.buffer));
            // Only what is kept for a later receive can be refused.
            let _ = self.handle_item(key, found.map_or_else(Item::Error, item));
        } else if let Err(error) = found.and_then(|it| self.lend(key, it)) {
            self.post(key.peer, Outgoing::Error(&key, &error));
        }
    }

    fn lend(&mut self, key: Key<'_>, Publication { parcel, set }: Publication) -> Result<()> {
        let Parcel { header, mut buffer } = parcel;
        if self.arena.home(buffer.place()) == Some(Home::Adopted)
            && !self.reads_private_memory(key.peer)
        {
            let mut copy = self.arena.allocate(buffer.len())?;
            copy.copy_from_slice(&buffer);
            buffer = copy.freeze();
        }
        for &region in set.iter().flat_map(|set| &set.regions) {
            if !self.peers[key.peer].exposed.contains(&region) {
                self.expose(key.peer, region)?;
            }
        }
        let id = self.offer(key, header.dtype, &header.shape, &buffer, None)?;
        self.peers[key.peer].offers[id as usize].set = set;
        Ok(())
    }

    /// Leased bytes in place, if they can be mapped here.
    #[allow(unsafe_code)]
    pub fn view_lease(&mut self, owner: Rank, span: Span) -> Result<Option<Buffer>> {
        self.check_lease(owner)?;
        // SAFETY: the caller reads the bytes only while it holds the lease.
        unsafe { self.lanes[self.peers[owner].lane].provider.view(owner, span) }.transpose()
    }

    /// Fails unless `owner` still keeps what it has leased to us.
    pub fn check_lease(&self, owner: Rank) -> Result<()> {
        self.check_rank(owner).and_then(|()| self.peers[owner].check())
    }

    /// Reads pieces of what a lease keeps, into registered memory. Whatever goes wrong is in the outcome.
    pub fn read_segments(
        &mut self,
        (owner, offer): (Rank, OfferId),
        segments: SmallVec<[Segment; 1]>,
        Destination { header, buffer }: Destination,
    ) -> RequestId {
        let register = |it: &mut Self| {
            buffer.place().map_or(Ok(()), |at| it.register(it.peers[owner].lane, at.region))
        };
        let ready = self.check_lease(owner).and_then(|()| register(self));
        let id = self.requests.insert(owner, Owner::Caller, Stage::Offered);
        if let Err(error) = ready {
            self.finish(id, Want::Into(Destination { header, buffer }).fail(error));
            return id;
        }
        self.requests.all[id].stage =
            Stage::Reading { header, source: Source::Lease(offer), callers: true };
        self.peers[owner].reading += 1;
        *self.peers[owner].leases.entry(offer).or_default() += 1;
        self.post_segments(id, owner, segments, buffer);
        id
    }

    /// Reads a leased tensor. Whatever goes wrong is in the outcome.
    #[inline]
    pub fn read_lease(
        &mut self,
        (owner, offer): (Rank, OfferId),
        header: &Header,
        span: Span,
        want: Want,
    ) -> RequestId {
        let stage = Stage::Posted(want);
        let id = self.requests.insert(owner, Owner::Caller, stage);
        let started = (self.check_lease(owner))
            .and_then(|()| self.read(id, owner, header, Source::Lease(offer), span));
        match started {
            Ok(()) => *self.peers[owner].leases.entry(offer).or_default() += 1,
            Err(error) => self.fail(id, error),
        }
        id
    }

    /// Ends a lease, or one read of it. The owner hears when all have ended.
    #[inline]
    pub fn end_lease(&mut self, owner: Rank, offer: OfferId) {
        let leases = &mut self.peers[owner].leases;
        match leases.get_mut(&offer) {
            Some(holders @ 2..) => *holders -= 1,
            _ => {
                leases.remove(&offer);
                self.notify(owner, Notice::Released(offer));
            }
        }
    }
}
