//! `rdma_getaddrinfo`, over the C library's resolver.

use std::ffi::{c_char, c_int};
use std::mem::zeroed;
use std::net::SocketAddr;
use std::ptr;

use rdma_mummy_sys::{self as sys, ibv_qp_type::*, rdma_port_space::*};

use super::sockaddr;
use crate::objects::publish;
use crate::refusal::{given, or_minus_one, require};

pub const PASSIVE: c_int = 1;
const NUMERIC_HOST: c_int = 2;

/// One result, and the addresses to which it points.
#[repr(C)]
struct AddressInfo {
    raw: sys::rdma_addrinfo,
    source: libc::sockaddr_storage,
    destination: libc::sockaddr_storage,
}

/// The first address of a host and a service, or the resolver's code.
///
/// # Safety
///
/// Each name must be null or a string.
unsafe fn look_up(
    node: *const c_char,
    service: *const c_char,
    hints: &sys::rdma_addrinfo,
) -> Result<Option<SocketAddr>, c_int> {
    // SAFETY: the caller's promise. The resolver's list is freed once, after it has been read.
    unsafe {
        let mut asked: libc::addrinfo = zeroed();
        asked.ai_family = hints.ai_family;
        asked.ai_socktype = libc::SOCK_STREAM;
        for (ours, theirs) in [(PASSIVE, libc::AI_PASSIVE), (NUMERIC_HOST, libc::AI_NUMERICHOST)] {
            asked.ai_flags |= if hints.ai_flags & ours == 0 { 0 } else { theirs };
        }
        let mut list = ptr::null_mut();
        match libc::getaddrinfo(node, service, &asked, &mut list) {
            0 => {}
            code => return Err(code),
        }
        let address = sockaddr::read((*list).ai_addr);
        libc::freeaddrinfo(list);
        address.map_err(|_| libc::EAI_FAMILY)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_getaddrinfo(
    node: *const c_char,
    service: *const c_char,
    hints: Option<&sys::rdma_addrinfo>,
    result: Option<&mut *mut AddressInfo>,
) -> c_int {
    let is_named = !node.is_null() || !service.is_null();
    let mut code = 0;
    // SAFETY: the program's names and hints. All zeros is valid for each struct.
    let status = or_minus_one("rdma_getaddrinfo", || unsafe {
        let result = given(result)?;
        require!(is_named || hints.is_some(), EINVAL, "it needs a node, a service or hints");
        let hints = hints.copied().unwrap_or(zeroed());
        let hinted = |address, len| if len == 0 { Ok(None) } else { sockaddr::read(address) };
        let mut source = hinted(hints.ai_src_addr, hints.ai_src_len)?;
        let mut destination = hinted(hints.ai_dst_addr, hints.ai_dst_len)?;
        if is_named {
            let named = if hints.ai_flags & PASSIVE == 0 { &mut destination } else { &mut source };
            match look_up(node, service, &hints) {
                Ok(address) => *named = address,
                Err(failure) => {
                    code = failure;
                    return Ok(());
                }
            }
        }
        *result = publish(zeroed());
        let info = &mut **result;
        let is_datagram =
            hints.ai_qp_type == IBV_QPT_UD as c_int || hints.ai_port_space == RDMA_PS_UDP as c_int;
        let (kind, space) =
            if is_datagram { (IBV_QPT_UD, RDMA_PS_UDP) } else { (IBV_QPT_RC, RDMA_PS_TCP) };
        let or = |hint: c_int, usual: u32| if hint == 0 { usual as c_int } else { hint };
        info.raw.ai_flags = hints.ai_flags;
        info.raw.ai_qp_type = or(hints.ai_qp_type, kind);
        info.raw.ai_port_space = or(hints.ai_port_space, space);
        let family = |it: SocketAddr| if it.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        info.raw.ai_family = destination.or(source).map_or(hints.ai_family, family);
        if let Some(address) = source {
            info.raw.ai_src_len = sockaddr::write(address, &mut info.source);
            info.raw.ai_src_addr = (&raw mut info.source).cast();
        }
        if let Some(address) = destination {
            info.raw.ai_dst_len = sockaddr::write(address, &mut info.destination);
            info.raw.ai_dst_addr = (&raw mut info.destination).cast();
        }
        Ok(())
    });
    if status == 0 { code } else { status }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_freeaddrinfo(info: Option<Box<AddressInfo>>) {
    drop(info);
}
