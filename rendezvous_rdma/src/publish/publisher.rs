//! What a rank publishes, and the lookups of it.

use std::collections::{BTreeMap, VecDeque};

use compact_str::CompactString;
use foldhash::HashMap;
use tensorlane_base::{Error, Rank, Result, bail, ensure, error, list_first, list_names};

use crate::held::{Held, Publication};
use crate::job::{Job, MemoryJob, Purpose};
use crate::key::{Channel, Key};
use crate::matching::Receiver;
use crate::parcel::{Body, Item, PeerId};
use crate::protocol::Transfers;
use crate::protocol::read::{self, Offering};
use crate::protocol::select::{Memory, is_readable};
use crate::request::{Owner, RequestId, Want};
use crate::wire::{Outgoing, Version, Wanted};

/// The most lookups that may wait for a version at one rank.
const MAX_WATCHERS: usize = 1 << 18;

/// The names of the runtime's own sets start with this.
pub const PRIVATE_NAMES: char = '\0';

#[derive(Default)]
pub struct Publisher {
    /// By name, the latest and then any earlier versions that are kept.
    published: HashMap<CompactString, VecDeque<Publication>>,
    /// By rank and lookup, the set and the version that it waits for.
    watchers: BTreeMap<(Rank, u64), (CompactString, Wanted)>,
}

impl Publisher {
    /// Publishes what is in the arena under `name`, or with `None` withdraws the name. Gives what is no
    /// longer published, on which leases go on.
    pub fn publish(
        &mut self,
        receiver: &mut Receiver<'_>,
        name: &str,
        new: Option<Publication>,
    ) -> Result<VecDeque<Publication>> {
        let rank = receiver.transfers.rank();
        receiver.transfers.check_key(Key::user(rank, name))?;
        let old = match new {
            Some(new) => self.add(name, new)?,
            None => self.published.remove(name).unwrap_or_default(),
        };
        let is_due = |(set, wanted): &(CompactString, Wanted)| {
            *set == name && !matches!(self.find(rank, name, *wanted), Ok(None))
        };
        let due =
            self.watchers.iter().filter(|it| is_due(it.1)).map(|(watcher, it)| (*watcher, it.1));
        for ((peer, lookup), wanted) in Vec::from_iter(due) {
            self.watchers.remove(&(peer, lookup));
            let key = Key { peer, channel: Channel::Publish(lookup), name };
            self.handle_lookup(receiver, key, wanted);
        }
        Ok(old)
    }

    fn add(&mut self, name: &str, new: Publication) -> Result<VecDeque<Publication>> {
        let versions = self.published.entry(name.into()).or_default();
        let mut keep = 1;
        if let Some((set, now)) =
            new.set.as_ref().zip(versions.front().and_then(Publication::version))
        {
            let version = set.edition.version;
            ensure!(
                version > now,
                InvalidArgument,
                "version {version} is not later than {now}, which is published"
            );
            keep = set.edition.keep;
        }
        versions.push_front(new);
        Ok(versions.split_off(keep.min(versions.len())))
    }

    /// What `rank`, which is this one, has published as `name`, or `None` if that is to be waited for.
    pub fn find(&self, rank: Rank, name: &str, wanted: Wanted) -> Result<Option<Publication>> {
        let versions = self.published.get(name);
        let found = versions.and_then(VecDeque::front);
        match (wanted, found.map(Publication::version)) {
            (Wanted::Set(Version::AtLeast(_)), None) => Ok(None),
            (_, None) => Err(self.not_published(rank)),
            (Wanted::Tensor, Some(Some(_))) => {
                bail!(InvalidArgument, "that is a set, not one tensor")
            }
            (Wanted::Set(_) | Wanted::Progress(_), Some(None)) => {
                bail!(InvalidArgument, "that is one tensor, not a set")
            }
            (Wanted::Set(Version::AtLeast(least)) | Wanted::Progress(least), Some(Some(now))) => {
                Ok(found.filter(|_| now >= least).cloned())
            }
            (Wanted::Set(Version::Exactly(version)), _) => {
                let versions = versions.into_iter().flatten();
                match versions.clone().find(|it| it.version() == Some(version)) {
                    Some(found) => Ok(Some(found.clone())),
                    None => {
                        Err(not_kept(version, versions.filter_map(Publication::version).collect()))
                    }
                }
            }
            _ => Ok(found.cloned()),
        }
    }

    fn not_published(&self, rank: Rank) -> Error {
        let names = self.published.keys().filter(|name| !name.starts_with(PRIVATE_NAMES));
        let names = list_names(names.map(|name| name.as_str()));
        error!(NotFound, "nothing has that name; rank {rank} publishes {names}")
    }

    /// Asks a rank for a lease. Gives the key that the request waits under. This rank itself answers
    /// only that there is something to find.
    pub fn look_up<'a>(
        &mut self,
        receiver: &mut Receiver<'_>,
        peer: Rank,
        name: &'a str,
        wanted: Wanted,
    ) -> (Key<'a>, RequestId) {
        let key = Key { peer, channel: Channel::Publish(receiver.queues.tick()), name };
        let id = receiver.post(key, Want::Lease, Owner::Caller);
        if !receiver.transfers.requests.is_done(id) {
            self.send_lookup(receiver, key, wanted);
        }
        (key, id)
    }

    pub fn send_lookup(&mut self, receiver: &mut Receiver<'_>, key: Key<'_>, wanted: Wanted) {
        let transfers = &mut *receiver.transfers;
        if key.peer == transfers.rank() {
            self.handle_lookup(receiver, key, wanted);
        } else if let (Ok(()), Some(connection)) =
            (transfers.check_key(key), transfers.peers.of_rank_mut(key.peer))
        {
            connection.post(&mut transfers.context, Outgoing::Lookup(&key, wanted));
        }
    }

    pub fn handle_lookup(&mut self, receiver: &mut Receiver<'_>, key: Key<'_>, wanted: Wanted) {
        let transfers = &mut *receiver.transfers;
        let rank = transfers.rank();
        // If this rank is closing, the message that says so answers for it.
        let (false, Channel::Publish(lookup)) = (transfers.context.is_closing, key.channel) else {
            return;
        };
        let found = match (wanted, self.find(rank, key.name, wanted)) {
            (Wanted::Nothing, _) => return drop(self.watchers.remove(&(key.peer, lookup))),
            (_, Ok(None)) if self.watchers.len() < MAX_WATCHERS => {
                return drop(self.watchers.insert((key.peer, lookup), (key.name.into(), wanted)));
            }
            (_, found) => found.transpose().unwrap_or_else(|| {
                Err(error!(
                    ResourceExhausted,
                    "{MAX_WATCHERS} calls are waiting for versions there"
                ))
            }),
        };
        let Some(connection) = transfers.peers.of_rank_mut(key.peer) else { return };
        // An error is an item too, and so spends a credit even past the limit.
        let reserved =
            connection.reserve(&transfers.context).inspect_err(|_| connection.credits().spend());
        let reader = connection.id();
        let found = reserved.and(found);
        if key.peer == rank {
            let item =
                |it: Publication| Item::Tensor(it.parcel.header, Body::Here(it.parcel.buffer));
            // Only what is kept for a later receive can be refused.
            let _ = receiver.handle_item(key, found.map_or_else(Item::Error, item));
        } else {
            match found.and_then(|it| prepare(transfers, reader, key, it)) {
                Ok(None) => {}
                Ok(Some(publication)) => Self::lend(transfers, reader, key, Ok(publication)),
                Err(error) => Self::lend(transfers, reader, key, Err(error)),
            }
        }
    }

    /// Answers a lookup, with a publication that the reader can read where it is.
    pub fn lend(
        transfers: &mut Transfers,
        reader: PeerId,
        key: Key<'_>,
        found: Result<Publication>,
    ) {
        let (false, Ok((connection, context))) =
            (transfers.context.is_closing, transfers.connection(reader))
        else {
            return;
        };
        let lent = found.and_then(|publication| {
            publication.regions().try_for_each(|region| connection.expose(context, region))?;
            let Publication { parcel, set } = publication;
            let mut offering =
                Offering::new(parcel.header.dtype, &parcel.header.shape, &parcel.buffer);
            if let Some(set) = set {
                offering.held = Held::Set(parcel.buffer.clone(), set);
            }
            read::offer(connection, context, &key, offering, None)
        });
        if let Err(error) = lent {
            connection.post(context, Outgoing::Error(&key, &error));
        }
    }

    pub fn forget_watchers(&mut self, rank: Rank) {
        self.watchers.retain(|(peer, _), _| *peer != rank);
    }
}

fn not_kept(version: u64, kept: Vec<u64>) -> Error {
    let verb = if kept.len() == 1 { "is" } else { "are" };
    let noun = if kept.len() == 1 { "version" } else { "versions" };
    let kept = list_first(kept.iter().map(u64::to_string), 8);
    error!(NotFound, "version {version} is not published; {noun} {kept} {verb}")
}

/// Copies and pins what the reader needs. If that is slow, a job does it and this gives `None`.
fn prepare(
    transfers: &mut Transfers,
    reader: PeerId,
    key: Key<'_>,
    publication: Publication,
) -> Result<Option<Publication>> {
    let len = publication.parcel.buffer.len();
    let memory = Memory::of_home(transfers.arena.home(publication.parcel.buffer.place()));
    let (connection, context) = transfers.connection(reader)?;
    let is_private = publication.set.as_ref().is_some_and(|set| !set.is_in_chunks);
    if is_private && !is_readable(Memory::Registered, connection.capabilities()) {
        let arena = transfers.arena.clone();
        let purpose =
            Purpose::LendCopy { reader, key: (&key).into(), arena, found: Ok(publication) };
        transfers.context.jobs.push_back(Job::Memory(MemoryJob::of(purpose)));
        return Ok(None);
    }
    let needs_copy = !is_readable(memory, connection.capabilities());
    let pin = |region| context.providers.pin_job(connection.provider(), region);
    let pins = Vec::from_iter(publication.regions().filter_map(pin));
    if !needs_copy && pins.is_empty() {
        return Ok(Some(publication));
    }
    let is_slow = len > context.config.slow_from || !pins.is_empty();
    let (copy, commit) = needs_copy.then(|| transfers.allocate(len)).transpose()?.unzip();
    let purpose = Purpose::Lend { reader, key: (&key).into(), publication, copy };
    let job = MemoryJob { commit: commit.flatten(), pins, purpose };
    if is_slow {
        transfers.context.jobs.push_back(Job::Memory(job));
        return Ok(None);
    }
    let Purpose::Lend { publication, .. } = job.run().purpose else {
        unreachable!("a job keeps its purpose")
    };
    Ok(Some(publication))
}
