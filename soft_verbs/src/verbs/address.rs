//! Address vectors and address handles.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv6Addr};

use rdma_mummy_sys as sys;
use tensorlane_soft_roce::engine::{GRH_LEN, grh_addresses};
use tensorlane_soft_roce::{Flow, HOPS, gid};

use super::device::check_gid_index;
use crate::objects::{AddressHandle, Context, Domain, Kind, Membership, Raw, object, publish};
use crate::refusal::{Outcome, Refusal, given, or_errno, or_minus_one, or_null, refusal, require};
use crate::runtime;
use crate::state::{Owner, State};

/// The address vector from the port with this number to `peer`.
pub fn address_vector(port_num: u8, peer: IpAddr, traffic_class: u8) -> sys::ibv_ah_attr {
    let dgid = sys::ibv_gid { raw: gid(peer).octets() };
    let grh = sys::ibv_global_route {
        dgid,
        flow_label: 0,
        sgid_index: 0,
        hop_limit: HOPS,
        traffic_class,
    };
    sys::ibv_ah_attr {
        grh,
        dlid: 0,
        sl: 0,
        src_path_bits: 0,
        static_rate: 0,
        is_global: 1,
        port_num,
    }
}

/// The path that an address vector names.
pub fn resolve(owner: &Owner, state: &State, attr: &sys::ibv_ah_attr) -> Outcome<Flow> {
    let port = owner.port(attr.port_num)?;
    require!(attr.is_global != 0, EINVAL, "RoCE has no LIDs: set is_global, and use GID index 0");
    check_gid_index(attr.grh.sgid_index.into())?;
    // SAFETY: both members of the union are the same sixteen bytes.
    let peer = Ipv6Addr::from(unsafe { attr.grh.dgid.raw }).to_canonical();
    let ours = state.adapter.ports()[port].interface.address;
    state.adapter.route(port, peer).map_err(|cause| {
        let rule = format!("the GID {peer} cannot be reached from {ours}: {cause}");
        Refusal { rule, ..cause.into() }
    })
}

fn create(domain: &Domain, attr: &sys::ibv_ah_attr) -> Outcome<*mut AddressHandle> {
    let member = Membership::new(&domain.member.owner, Kind::AddressHandle)?;
    let flow = resolve(&member.owner, &*member.lock()?, attr)?;
    let handle = sys::ibv_ah { context: domain.context, pd: domain.raw.get(), handle: 0 };
    // SAFETY: it is one of rdma-core's structs.
    let raw = unsafe { Raw::new(|raw| *raw = handle) };
    let users = domain.users.clone();
    Ok(publish(AddressHandle { raw, _member: member, flow, domain: domain.id, _domain: users }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(
    domain: Option<&Domain>,
    attr: Option<&sys::ibv_ah_attr>,
) -> *mut AddressHandle {
    or_null("ibv_create_ah", || create(given(domain)?, given(attr)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_ah(handle: *mut AddressHandle) -> c_int {
    // SAFETY: the program's handle, which it does not use again.
    or_errno("ibv_destroy_ah", || unsafe {
        object::<AddressHandle>(handle).map(|_| drop(Box::from_raw(handle)))
    })
}

/// The address vector that answers a received datagram.
fn answer(
    owner: &Owner,
    number: u8,
    completion: Option<&sys::ibv_wc>,
    grh: Option<&[u8; GRH_LEN]>,
) -> Outcome<sys::ibv_ah_attr> {
    let has_grh = given(completion)?.wc_flags & sys::ibv_wc_flags::IBV_WC_GRH.0 != 0;
    let addresses = grh.filter(|_| has_grh).and_then(grh_addresses);
    let (from, to) = addresses.ok_or_else(|| refusal!(EINVAL, "there is no route header"))?;
    let ours = runtime::lock()?.adapter.ports()[owner.port(number)?].interface.address;
    require!(to == ours, ENOENT, "the datagram came to {to}, and the port's GID is {ours}");
    Ok(address_vector(number, from, 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_init_ah_from_wc(
    context: *mut sys::ibv_context,
    number: u8,
    completion: Option<&sys::ibv_wc>,
    grh: Option<&[u8; GRH_LEN]>,
    attr: Option<&mut sys::ibv_ah_attr>,
) -> c_int {
    or_minus_one("ibv_init_ah_from_wc", || {
        // SAFETY: the program's context.
        *given(attr)? = answer(&unsafe { Context::of(context) }?.owner, number, completion, grh)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    domain: Option<&Domain>,
    completion: Option<&sys::ibv_wc>,
    grh: Option<&[u8; GRH_LEN]>,
    number: u8,
) -> *mut AddressHandle {
    or_null("ibv_create_ah_from_wc", || {
        let domain = given(domain)?;
        create(domain, &answer(&domain.member.owner, number, completion, grh)?)
    })
}
