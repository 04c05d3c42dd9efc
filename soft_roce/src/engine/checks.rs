//! What a responder requires of a request's lengths, keys and alignment (9.7.4.1).

use std::fmt::Display;

use super::memory::{Access, Granted, Sge};
use super::shared::{Config, Shared};
use super::work::{Status, Violation};
use crate::packet::{Atomic, Part, RemoteRange};

#[cold]
pub fn invalid(what: impl Display) -> Violation {
    Violation::new(Status::RemoteInvalidRequest, format_args!("the peer sent {what}"))
}

pub fn out_of_order() -> Violation {
    invalid("the packets of a message in a wrong order")
}

#[inline]
pub fn check_payload(qp: &Config, part: Part, payload: &[u8]) -> Result<(), Violation> {
    let mtu = qp.attributes.mtu;
    let len = payload.len();
    if len == mtu || part.last && len < mtu {
        return Ok(());
    }
    Err(invalid(format_args!("a packet of {len} bytes where this end's path MTU is {mtu}")))
}

#[inline]
pub fn check_length(qp: &Config, len: usize) -> Result<(), Violation> {
    let longest = qp.attributes.max_message;
    if len <= longest {
        return Ok(());
    }
    Err(invalid(format_args!("a request for {len} bytes, where the limit is {longest}")))
}

/// The bytes that the peer names, if both the queue pair and the region allow it that access.
#[inline]
pub fn grant<'a>(
    qp: &Config,
    shared: &'a Shared,
    range: RemoteRange,
    needed: Access,
) -> Result<Granted<'a>, Violation> {
    if !qp.attributes.access.contains(needed) {
        return Err(invalid(format_args!(
            "a request that needs {needed}, which is not in this queue pair's qp_access_flags"
        )));
    }
    let range = Sge { address: range.address, len: range.len, key: range.rkey };
    shared.memory.find(qp.init.domain, range, needed).map_err(|denial| {
        Violation::new(Status::RemoteAccess, format_args!("in the peer's request, {denial}"))
    })
}

pub fn apply(
    qp: &Config,
    shared: &Shared,
    range: RemoteRange,
    operation: Atomic,
) -> Result<u64, Violation> {
    let address = range.address;
    let misaligned =
        || invalid(format_args!("an atomic for {address:#x}, which is not aligned to 8"));
    if !address.is_multiple_of(8) {
        return Err(misaligned());
    }
    grant(qp, shared, range, Access::REMOTE_ATOMIC)?.apply(operation).ok_or_else(misaligned)
}
