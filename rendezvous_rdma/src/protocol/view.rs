//! The view protocol: a receiver on the sender's host uses the offered bytes in place.
#![allow(unsafe_code)]

use tensorlane_base::Result;
use tensorlane_tensor::{Buffer, SharedBytes};

use super::transfers::Transfers;
use crate::parcel::{Header, Parcel, RemoteOffer};
use crate::request::{Outcome, RequestId};
use crate::wire::Notice;

/// Ends a receive with a view, or fails and leaves it posted.
#[inline]
pub fn receive(
    transfers: &mut Transfers,
    id: RequestId,
    header: &Header,
    remote: RemoteOffer,
) -> Result<()> {
    let (connection, context) = transfers.connection(remote.owner)?;
    let provider = &mut context.providers[connection.provider()];
    // SAFETY: the offer is released only when the view drops.
    let view = unsafe { provider.view(remote.owner.rank, remote.offer.span) };
    let buffer = view.expect("a provider that maps memory gives views")?;
    connection.notify(context, Notice::Viewed(remote.offer.id));
    let parcel = Parcel { header: header.clone(), buffer };
    transfers.finish(id, Outcome::Viewed(parcel, remote.into()));
    Ok(())
}

/// Leased bytes in place, if they can be mapped here.
pub fn of_lease(transfers: &mut Transfers, lease: &RemoteOffer) -> Result<Option<Buffer>> {
    let (connection, context) = transfers.connection(lease.owner)?;
    // SAFETY: the caller reads the bytes only while it holds the lease.
    unsafe { context.providers[connection.provider()].view(lease.owner.rank, lease.offer.span) }
        .transpose()
}

/// The same, to be copied before the lock is given up. Any failure gives `None`, and a read says why.
#[inline]
pub fn peek<'a>(transfers: &'a mut Transfers, lease: &RemoteOffer) -> Option<SharedBytes<'a>> {
    let context = &mut transfers.context;
    let connection =
        transfers.peers.get(lease.owner).filter(|it| it.is_healthy() && !context.is_closing)?;
    context.providers[connection.provider()].peek(lease.owner.rank, lease.offer.span)
}
