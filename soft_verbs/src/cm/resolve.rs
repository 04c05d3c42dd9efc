//! An id's addresses: binding, listening, and resolving a peer to a port and a path.

use std::ffi::c_int;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use rdma_mummy_sys::rdma_cm_event_type::*;
use tensorlane_soft_roce::adapter::Adapter;
use tensorlane_soft_roce::{Flow, random_in};

use super::events::complete;
use super::id::Id;
use super::sockaddr;
use crate::connections::{IdState, Notice, Phase};
use crate::profile::explain;
use crate::refusal::{Outcome, Refusal, given, or_minus_one, refusal, require};

/// The ports that are given to those who ask for none.
const EPHEMERAL: Range<u32> = 32_768..61_000;
const MAX_BACKLOG: usize = 1024;

/// Applies `action` to an id's entry and the adapter, and shows the program the result.
fn change(id: &Id, action: impl FnOnce(&mut IdState, &mut Adapter) -> Outcome) -> Outcome {
    let mut guard = id.lock()?;
    let state = &mut *guard;
    action(given(state.connections.ids.get_mut(&id.key))?, &mut state.adapter)?;
    drop(guard);
    id.refresh()
}

/// The port that has `ip`. Every loopback address stands for the first that is up.
fn port_with(adapter: &Adapter, ip: IpAddr) -> Outcome<usize> {
    let own = adapter.port_with(ip);
    require!(adapter.is_local(ip), EADDRNOTAVAIL, "{ip} is not an address of this host");
    own.or_else(|| adapter.port_towards(ip).filter(|_| ip.is_loopback()))
        .ok_or_else(|| refusal!(ENODEV, "no port has the address {ip}; give it one with --address"))
}

fn bind(entry: &mut IdState, adapter: &mut Adapter, mut address: SocketAddr) -> Outcome {
    require!(entry.phase == Phase::Idle, EINVAL, "the id is bound already");
    let ip = address.ip().to_canonical();
    let port = (!ip.is_unspecified()).then(|| port_with(adapter, ip)).transpose()?;
    let is_any = address.port() == 0;
    let mut outcome = Err(io::ErrorKind::AddrInUse.into());
    for _ in 0..if is_any { EPHEMERAL.len() } else { 1 } {
        if is_any {
            address.set_port(random_in(EPHEMERAL) as u16);
        }
        outcome = adapter.bind(address, !entry.is_one_family);
        if !outcome.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse) {
            break;
        }
    }
    // Ids that reuse an address may share it, until one listens.
    match outcome? {
        service if entry.reuses_address => adapter.unbind(service),
        service => entry.service = Some(service),
    }
    entry.source = address;
    entry.port = port;
    entry.phase = Phase::Bound;
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_bind_addr(id: Option<&Id>, address: *const libc::sockaddr) -> c_int {
    or_minus_one("rdma_bind_addr", || {
        // SAFETY: the program's address.
        let address = given(unsafe { sockaddr::read(address) }?)?;
        change(given(id)?, |entry, adapter| bind(entry, adapter, address))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: Option<&Id>, backlog: c_int) -> c_int {
    let backlog = usize::try_from(backlog).ok().filter(|it| (1..MAX_BACKLOG).contains(it));
    or_minus_one("rdma_listen", || {
        change(given(id)?, |entry, adapter| {
            if entry.phase == Phase::Idle {
                bind(entry, adapter, entry.source)?;
            }
            require!(entry.phase == Phase::Bound, EINVAL, "the id is in use");
            if entry.service.is_none() {
                entry.service = Some(adapter.bind(entry.source, !entry.is_one_family)?);
            }
            entry.phase = Phase::Listening(backlog.unwrap_or(MAX_BACKLOG));
            Ok(())
        })
    })
}

/// The port and the path from an id to `peer`.
fn route(entry: &IdState, adapter: &Adapter, peer: IpAddr) -> Outcome<(usize, Flow)> {
    let port = entry.port.or_else(|| adapter.port_towards(peer));
    let port = port.ok_or_else(|| refusal!(ENETUNREACH, "no port that is up reaches it"))?;
    let ours = adapter.ports()[port].interface.address;
    // The host's other processes have our GIDs, whatever name the program has for the host.
    let is_localhost = peer == Ipv4Addr::LOCALHOST
        || adapter.is_local(peer) && peer.is_ipv4() != ours.is_ipv4()
        || peer == Ipv6Addr::LOCALHOST;
    Ok((port, adapter.route(port, if is_localhost { ours } else { peer })?))
}

/// The event for a step that has ended so.
fn notice(outcome: Outcome, success: Type, failure: Type, peer: SocketAddr) -> Notice {
    outcome.map_or_else(
        |Refusal { errno, rule }| {
            explain(format_args!("{peer} cannot be resolved: {rule}"));
            Notice::new(failure, -errno)
        },
        |()| Notice::new(success, 0),
    )
}

/// Shows the program a step's result before its event, which another thread may be waiting for.
fn step(id: &Id, action: impl FnOnce(&mut IdState, &mut Adapter) -> Outcome<Notice>) -> Outcome {
    let mut outcome = None;
    change(id, |entry, adapter| action(entry, adapter).map(|it| outcome = Some(it)))?;
    let is_synchronous = id.is_synchronous.get();
    let key = id.key;
    id.with(|entry| Ok(entry.channel.clone()))?.push(key, given(outcome)?);
    // Once it has the event, that thread may destroy the id.
    if is_synchronous { complete(id) } else { Ok(()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_resolve_addr(
    id: Option<&Id>,
    source: *const libc::sockaddr,
    destination: *const libc::sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    or_minus_one("rdma_resolve_addr", || {
        // SAFETY: the program's addresses.
        let read = |address| unsafe { sockaddr::read(address) };
        let source = read(source)?;
        let mut peer = given(read(destination)?)?;
        if peer.ip().is_unspecified() {
            peer.set_ip(if peer.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        step(given(id)?, |entry, adapter| {
            if let Some(source) = source.filter(|_| entry.phase == Phase::Idle) {
                bind(entry, adapter, source)?;
            }
            require!(matches!(entry.phase, Phase::Idle | Phase::Bound), EINVAL, "the id is in use");
            let ip = peer.ip().to_canonical();
            let outcome = route(entry, adapter, ip).map(|(port, flow)| {
                if entry.source.ip().is_unspecified() {
                    entry.source.set_ip(if ip.is_loopback() { ip } else { flow.from.ip() });
                }
                // Nothing is ever sent to this port, so it need not be reserved.
                if entry.source.port() == 0 {
                    entry.source.set_port(random_in(EPHEMERAL) as u16);
                }
                entry.destination = Some(SocketAddr::new(ip, peer.port()));
                entry.port = Some(port);
                entry.flow = Some(flow);
                entry.phase = Phase::AddressResolved;
            });
            Ok(notice(outcome, RDMA_CM_EVENT_ADDR_RESOLVED, RDMA_CM_EVENT_ADDR_ERROR, peer))
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn rdma_resolve_route(id: Option<&Id>, _timeout_ms: c_int) -> c_int {
    or_minus_one("rdma_resolve_route", || {
        step(given(id)?, |entry, adapter| {
            require!(entry.phase == Phase::AddressResolved, EINVAL, "the address is not resolved");
            let port = &adapter.ports()[given(entry.port)?];
            let outcome = port.is_up.then(|| {
                entry.mtu = port.mtu;
                entry.phase = Phase::RouteResolved;
            });
            let outcome = outcome.ok_or_else(|| refusal!(ENETUNREACH, "the port is down"));
            let peer = given(entry.destination)?;
            Ok(notice(outcome, RDMA_CM_EVENT_ROUTE_RESOLVED, RDMA_CM_EVENT_ROUTE_ERROR, peer))
        })
    })
}
