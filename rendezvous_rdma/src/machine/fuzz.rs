//! A machine whose peer has proved the secret, and then says anything at all.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::task::Waker;

use tensorlane_base::{ErrorKind, error};
use tensorlane_memory_registry::Arena;
use tensorlane_tensor::{Allocator, DType, Shape, raw};
use tensorlane_transport::sim::{Network, Traits};
use tensorlane_transport::{Capabilities, MAX_MESSAGE, Proofs, Region, Span};

use super::connect::Protocol;
use super::request::{Owner, Want};
use super::{Config, Machine, Publication, Signal};
use crate::key::{Channel, Key, StepId};
use crate::parcel::{Destination, Header, Parcel};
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
    let proofs = Box::new(|_| PROOFS);
    let description = Vec::new();
    let config = Config { rank: 0, size: 2, offer_limit: 1024, by_name: true, proofs, description };
    let mut machine = Machine::new(config, ARENA.clone(), vec![network.provider(0, traits)]);
    let mut peer = network.provider(1, traits);

    machine.handle_signal(1, Signal::Address(Protocol::Shm, peer.open(0, PROOFS).unwrap()));
    let Some((_, Signal::Address(_, address))) = machine.poll_signal() else { unreachable!() };
    peer.connect(0, &address).and(peer.register(&REGION)).unwrap();
    machine.handle_signal(1, Signal::Connected(Protocol::Shm));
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
            RECEIVE if kind & INTO == 0 => _ = machine.receive(key, Want::Copy, Owner::Caller),
            RECEIVE => {
                let Parcel { header, .. } = tensor.clone().into();
                if let Ok(buffer) = ARENA.allocate(2000) {
                    machine.receive(key, Want::Into(Destination { header, buffer }), Owner::Caller);
                }
            }
            VIEW => _ = machine.receive(key, Want::View, Owner::Caller),
            SEND => _ = machine.send(key, &tensor, true),
            PUBLISH => {
                _ = machine
                    .publish("a", Some(Publication { parcel: tensor.clone().into(), set: None }))
            }
            _ => _ = machine.look_up(1, "a", Wanted::Tensor),
        }
        for _ in 0..20 {
            machine.poll();
            peer.poll(&mut [0; MAX_MESSAGE]);
        }
        bytes = rest;
    }
    let is_blamed = machine.peers[1].check().is_err_and(|it| it.kind() == ErrorKind::Internal);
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
    let failure = error!(InvalidArgument, "a node failed").caused_by(1);
    let messages = [
        Outgoing::Inline(&user, DType::F32, &small, &[0; 16]),
        Outgoing::Remote(&user, header.dtype, &header.shape, 0, span),
        Outgoing::Remote(&in_step, header.dtype, &header.shape, 1, span),
        Outgoing::Remote(&lookup, header.dtype, &header.shape, 2, span),
        Outgoing::Draft(&user, &header, Span { len: 1000, ..span }),
        Outgoing::Error(&lookup, &failure),
        Outgoing::Lookup(&lookup, Wanted::Tensor),
        Outgoing::Lookup(&lookup, Wanted::Set(Version::AtLeast(3))),
        Outgoing::Lookup(&lookup, Wanted::Nothing),
        Outgoing::Request(&key(Channel::Errand(1)), 0, &(0..100)),
        Outgoing::Abort(StepId(1), &failure),
        Outgoing::Closing,
    ];
    let notices = [Notice::Released(0), Notice::Declined(0), Notice::Viewed(0)];
    let encode = |notices: &[Notice], message| {
        wire::encode(&mut [0; MAX_MESSAGE], &mut Names::default(), notices, message).to_vec()
    };
    let notices = notices.map(|notice| encode(&[notice], Outgoing::Notices));
    messages.into_iter().map(|message| encode(&[], message)).chain(notices).collect()
}

/// Every variant of a signal, and of an enum after its first field, found by trying each pair of tags.
fn signals() -> Vec<Vec<u8>> {
    let mut by_name = BTreeMap::new();
    for (outer, inner) in (0..32).flat_map(|outer| (0..32).map(move |inner| (outer, inner))) {
        // A 1 is a valid number, length, flag and tag.
        let bytes = [&[outer, 1, inner], &[1; 64][..]].concat();
        if let Ok(signal) = postcard::from_bytes::<Signal>(&bytes) {
            let shown = format!("{signal:?}");
            let words = shown.split(|it: char| !it.is_alphabetic());
            let words = String::from_iter(words.filter(|it| it.starts_with(char::is_uppercase)));
            by_name.entry((outer, words)).or_insert_with(|| postcard::to_stdvec(&signal).unwrap());
        }
    }
    by_name.into_values().collect()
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
