//! A machine whose peer has proved the secret, and then says anything at all.

use std::sync::{Arc, LazyLock};
use std::task::Waker;

use tensorlane_base::Transport;
use tensorlane_memory_registry::Arena;
use tensorlane_tensor::{Allocator, DType, Shape, raw};
use tensorlane_verbs::sim::{Network, Traits};
use tensorlane_verbs::{MAX_MESSAGE, Proofs, Region};

use super::connect::Protocol;
use super::request::{Owner, Want};
use super::{Config, Machine, Publication, Signal};
use crate::key::{Channel, Key, StepId};
use crate::parcel::{Destination, Parcel};
use crate::wire::Wanted;

const PROOFS: Proofs = Proofs { ours: [0; 32], theirs: [0; 32] };

/// What the peer exposes. It is made once, so that its id stays the same.
static REGION: LazyLock<Arc<Region>> = LazyLock::new(|| Region::new(1 << 16).unwrap().into());
static ARENA: LazyLock<Arena> =
    LazyLock::new(|| Arena::new(Some(4 << 20), None, Waker::noop().clone()));

/// `bytes` are records of a kind, a length and a body: messages and signals from the peer, and calls
/// of this rank's own. Says whether the connection outlived them.
pub fn check(mut bytes: &[u8]) -> bool {
    let views = bytes.len().is_multiple_of(2);
    let (network, traits) =
        (Network::new(0), Traits { transport: Transport::Shm, reachable: true, views });
    let (proofs, description) = (Box::new(|_| PROOFS), Vec::new());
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

    while let [kind, len, rest @ ..] = bytes
        && let Some((body, rest)) = rest.split_at_checked((*len).into())
    {
        let channel = if kind & 8 == 0 { Channel::User } else { Channel::Step(StepId(1)) };
        let key = Key { peer: 1, channel, name: "a" };
        match kind & 7 {
            0 | 1 => _ = peer.send(0, body),
            2 => postcard::from_bytes(body).into_iter().for_each(|it| machine.handle_signal(1, it)),
            3 if kind & 16 == 0 => _ = machine.receive(key, Want::Copy, Owner::Caller),
            3 => {
                let Parcel { header, .. } = tensor.clone().into();
                if let Ok(buffer) = ARENA.allocate(2000) {
                    machine.receive(key, Want::Into(Destination { header, buffer }), Owner::Caller);
                }
            }
            4 => _ = machine.receive(key, Want::View, Owner::Caller),
            5 => _ = machine.send(key, &tensor, true),
            6 => {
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
    let is_connected = machine.peers[1].check().is_ok();
    machine.begin_close();
    let _ = machine.finish_close(None);
    is_connected
}
