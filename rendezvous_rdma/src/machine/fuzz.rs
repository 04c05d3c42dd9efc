//! A machine whose peer has proved the secret, and then says anything at all.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::Duration;

use tensorlane_base::{ErrorKind, error};
use tensorlane_memory_registry::Arena;
use tensorlane_tensor::{Allocator, DType, Shape, raw};
use tensorlane_transport::sim::{Network, Traits};
use tensorlane_transport::{Capabilities, Family, MAX_MESSAGE, Proofs, Region, Span};

use super::state::Machine;
use crate::connection::{Config, Handshake, Round, Signal};
use crate::held::Publication;
use crate::job::Job;
use crate::key::{Channel, Key, StepId};
use crate::parcel::{Chunk, Destination, Header, Location, Offer, Parcel};
use crate::piece::{CallKey, Label, PieceBody};
use crate::request::{Owner, Want};
use crate::wire::{self, Names, Notice, Outgoing, Version, Wanted};

const PROOFS: Proofs = Proofs { ours: [0; 32], theirs: [0; 32] };

/// The kinds of record.
const MESSAGE: u8 = 0;
const SIGNAL: u8 = 2;
const RECEIVE: u8 = 3;
const VIEW: u8 = 4;
const SEND: u8 = 5;
const PUBLISH: u8 = 6;
const LOOK_UP: u8 = 7;
/// Flags on a kind: the call is on a step's channel; the receive has a destination.
const IN_STEP: u8 = 8;
const INTO: u8 = 16;

/// What the peer exposes. It is made once, so that its id stays the same.
static REGION: LazyLock<Arc<Region>> = LazyLock::new(|| Region::new(1 << 16).unwrap().into());
static ARENA: LazyLock<Arena> =
    LazyLock::new(|| Arena::new(Some(4 << 20), None, Waker::noop().clone()));

/// `bytes` are records of a kind, a length and a body: messages and signals from the peer, and calls
/// of this rank's own. Says whether there were any, and the peer kept to the protocol in all.
pub fn check(mut bytes: &[u8]) -> bool {
    let views = bytes.len().is_multiple_of(2);
    let network = Network::new(0);
    let traits = Traits {
        capabilities: Capabilities { maps_peer_memory: views, ..Capabilities::SHM },
        reachable: true,
    };
    let config = Config {
        rank: 0,
        size: 2,
        offer_limit: 1024,
        send_window: usize::MAX,
        slow_from: usize::MAX,
        by_name: true,
        restarts: Default::default(),
        patience: Duration::MAX,
        fruitless_wires: 8,
        proofs: Box::new(|_| PROOFS),
    };
    let mut machine =
        Machine::new(config, ARENA.clone(), vec![network.provider(0, traits)], Vec::new());
    let mut peer = network.provider(1, traits);

    let address = peer.open(0, PROOFS).unwrap();
    machine.handle_signal(
        1,
        Signal::Handshake(Round::default(), Handshake::Address(Family::Shm, address)),
    );
    let signal = machine.transfers.context.signals.pop_front();
    let Some((_, Signal::Handshake(_, Handshake::Address(_, address)))) = signal else {
        unreachable!()
    };
    peer.connect(0, &address).and(peer.register(&REGION)).unwrap();
    machine
        .handle_signal(1, Signal::Handshake(Round::default(), Handshake::Connected(Family::Shm)));
    while machine.route(1).unwrap().is_none() {
        machine.poll();
    }
    while !peer.expose(0, REGION.id()).unwrap() {}
    let tensor = raw::from_parts(
        DType::U8,
        Shape::new(&[2000]).unwrap(),
        ARENA.allocate(2000).unwrap().freeze(),
    );
    let tensor = tensor.unwrap();

    let mut is_well_formed = bytes.len() > 1;
    while let [kind, len, rest @ ..] = bytes
        && let Some((body, rest)) = rest.split_at_checked((*len).into())
    {
        let channel = if kind & IN_STEP == 0 { Channel::User } else { Channel::Step(StepId(1)) };
        let key = Key { peer: 1, channel, name: "a" };
        match kind & 7 {
            MESSAGE | 1 => _ = peer.send(0, body),
            SIGNAL => match postcard::from_bytes(body) {
                Ok(signal) => machine.handle_signal(1, signal),
                Err(_) => is_well_formed = false,
            },
            RECEIVE if kind & INTO == 0 => {
                _ = machine.receiver().post(key, Want::Copy, Owner::Caller)
            }
            RECEIVE => {
                let Parcel { header, .. } = tensor.clone().into();
                if let Ok(buffer) = ARENA.allocate(2000) {
                    machine.receiver().post(
                        key,
                        Want::Into(Destination::owned(header, buffer)),
                        Owner::Caller,
                    );
                }
            }
            VIEW => _ = machine.receiver().post(key, Want::View, Owner::Caller),
            SEND => _ = machine.send_tensor(key, &tensor, true),
            PUBLISH => {
                let (publisher, mut receiver) = machine.publisher();
                let publication = Publication { parcel: tensor.clone().into(), set: None };
                _ = publisher.publish(&mut receiver, "a", Some(publication));
            }
            _ => {
                let (publisher, mut receiver) = machine.publisher();
                publisher.look_up(&mut receiver, 1, "a", Wanted::Tensor);
            }
        }
        while let Some(job) = machine.transfers.context.jobs.pop_front() {
            if let Job::ReadGpu(read) = job {
                machine.handle_staged_read(read, Err(error!(Unavailable, "there is no GPU")));
            }
        }
        for _ in 0..20 {
            machine.poll();
            peer.poll(&mut [0; MAX_MESSAGE]);
        }
        bytes = rest;
    }
    let is_blamed =
        machine.transfers.peers.cause(1).is_some_and(|it| it.kind() == ErrorKind::Internal);
    machine.begin_close();
    let _ = machine.finish_close(None);
    is_well_formed && !is_blamed
}

/// One message of each kind, as the first on its connection. They are about the tensor of [`check`].
pub fn offer_seeds() -> Vec<Vec<u8>> {
    let key = |channel| Key { peer: 0, channel, name: "a" };
    let user = key(Channel::User);
    let in_step = key(Channel::Step(StepId(1)));
    let lookup = key(Channel::Publish(1));
    let small = Shape::new(&[2, 2]).unwrap();
    let header = Header { dtype: DType::U8, shape: Shape::new(&[2000]).unwrap() };
    let span = Span { region: REGION.id(), offset: 64, len: 2000 };
    let offer = |id, location| Offer { id, span, location };
    let failure = error!(InvalidArgument, "a node failed").caused_by(1);
    let label =
        Label { call: CallKey { step: StepId(1), number: 7 }, strand: 0, signature: [2; 16] };
    let messages = [
        Outgoing::Inline(&user, DType::F32, &small, &[0; 16]),
        Outgoing::Remote(&user, header.dtype, &header.shape, offer(0, Location::Host)),
        Outgoing::Remote(&in_step, header.dtype, &header.shape, offer(1, Location::Host)),
        Outgoing::Remote(&lookup, header.dtype, &header.shape, offer(2, Location::Host)),
        Outgoing::Remote(&user, header.dtype, &header.shape, offer(3, Location::Gpu)),
        Outgoing::Fragment(&user, &header, Span { len: 1000, ..span }),
        Outgoing::Chunk(
            &user,
            &header,
            Chunk { stream: 5, start: 0, offer: offer(4, Location::Host) },
        ),
        Outgoing::Repeat(&user, &header, 5, offer(5, Location::Host)),
        Outgoing::Piece(&label, PieceBody::Inline(&[1; 8])),
        Outgoing::Piece(&label, PieceBody::Pushed),
        Outgoing::Piece(
            &label,
            PieceBody::Offered { offer: offer(6, Location::Host), is_waiting: true },
        ),
        Outgoing::Error(&lookup, &failure),
        Outgoing::Lookup(&lookup, Wanted::Tensor),
        Outgoing::Lookup(&lookup, Wanted::Set(Version::AtLeast(3))),
        Outgoing::Lookup(&lookup, Wanted::Nothing),
        Outgoing::Request(&key(Channel::Staging(1)), 0, &(0..100)),
        Outgoing::Unmap(&key(Channel::Staging(1)), 3),
        Outgoing::Abort(StepId(1), &failure),
        Outgoing::Closing,
        Outgoing::Fields(0, 4, b"[{}]"),
        Outgoing::Inline(&user, DType::Record, &small, &[0; 4]),
    ];
    let notices = [Notice::Released(0), Notice::Declined(0), Notice::Viewed(0)];
    let encode = |notices: &[Notice], message| {
        wire::encode(&mut [0; MAX_MESSAGE], &mut Names::default(), notices, message).to_vec()
    };
    let notices = notices.map(|notice| encode(&[notice], Outgoing::Notices));
    messages.into_iter().map(|message| encode(&[], message)).chain(notices).collect()
}

/// Every variant of a signal, of the enum in that, and of an enum after that one's first field. The
/// first two variants, which hold enums, are found by trying each choice of tags.
fn signals() -> Vec<Vec<u8>> {
    let mut by_name = BTreeMap::new();
    for tags in 0..2 * 16 * 16 {
        let [kind, outer, inner] = [tags / 256, tags / 16 % 16, tags % 16].map(|it| it as u8);
        // A 1 is a valid number, length, flag and tag.
        let round: &[u8] = if kind == 0 { &[0, 0] } else { &[] };
        let bytes = [&[kind], round, &[outer, 1, inner], &[1; 64]].concat();
        if let Ok(signal) = postcard::from_bytes::<Signal>(&bytes) {
            let shown = format!("{signal:?}");
            let words = shown.split(|it: char| !it.is_alphabetic());
            let words = String::from_iter(words.filter(|it| it.starts_with(char::is_uppercase)));
            by_name
                .entry((kind, outer, words))
                .or_insert_with(|| postcard::to_stdvec(&signal).unwrap());
        }
    }
    let dropped = Signal::Dropped((&error!(Unavailable, "a link failed")).into());
    by_name.into_values().chain(postcard::to_stdvec(&dropped)).collect()
}

/// Each message and each signal, before and after calls of this rank's that it may bear on.
pub fn seeds() -> Vec<Vec<u8>> {
    let record = |kind: u8, body: &[u8]| [&[kind, body.len() as u8], body].concat();
    let calls = |kinds: &[u8]| Vec::from_iter(kinds.iter().flat_map(|&kind| record(kind, &[])));
    let messages = offer_seeds().into_iter().map(|it| record(MESSAGE, &it));
    let mut seeds = Vec::new();
    for message in messages {
        for receive in [RECEIVE, RECEIVE | INTO, VIEW, RECEIVE | IN_STEP] {
            seeds.push([calls(&[SEND, PUBLISH, LOOK_UP, receive]), message.clone()].concat());
            // The odd byte at the end turns views off.
            seeds.push([calls(&[SEND]), message.clone(), calls(&[receive]), vec![0]].concat());
        }
    }
    seeds.extend(signals().iter().map(|it| [calls(&[SEND, RECEIVE]), record(SIGNAL, it)].concat()));
    seeds
}
