//! Starting the receiver's half of whichever protocol suits a match.

use tensorlane_base::{Rank, Result};
use tensorlane_transport::Capabilities;

use super::select::{Memory, Protocol, Target, is_windowed, select};
use super::transfers::Transfers;
use super::{eager, local, read, view};
use crate::parcel::{Body, Destination, Header, Item, Parcel, RemoteOffer};
use crate::request::{Outcome, Owner, Reading, RequestId, Source, Stage, Want};

/// Moves a posted receive on with a tensor from `from`, or fails and leaves it posted.
#[inline]
pub fn tensor(
    transfers: &mut Transfers,
    id: RequestId,
    from: Rank,
    header: &Header,
    body: &Body<'_>,
) -> Result<()> {
    let offer = match body {
        Body::Offered(offer) => *offer,
        Body::Inline(bytes) => {
            transfers.requests.want(id).fit(header)?;
            return eager::receive(transfers, id, header, bytes);
        }
        Body::Here(bytes) => {
            transfers.requests.want(id).fit(header)?;
            return local::receive(transfers, id, header, bytes, None);
        }
    };
    let Some(connection) = transfers.peers.of_rank_mut(from).filter(|it| !it.is_down()) else {
        transfers.fail(id, transfers.loss(from));
        return Ok(());
    };
    let remote = RemoteOffer { owner: connection.id(), offer };
    let want = transfers.requests.want(id);
    want.fit(header)?;
    if leaves_on_offer(want, &remote, connection.capabilities()) {
        connection.reads().hold(offer.id);
        transfers.finish(id, Outcome::Leased(header.clone(), remote));
        return Ok(());
    }
    let source = Memory::of_offer(&offer);
    if matches!(want, Want::View | Want::Anywhere(_) | Want::ForArray(_))
        && select(source, Target::AnyHostMemory, offer.span.len, connection.capabilities())
            == Protocol::View
    {
        return view::receive(transfers, id, header, remote);
    }
    read::start(transfers, id, header, Source::Offer(remote))
}

#[inline]
fn leaves_on_offer(want: &Want, remote: &RemoteOffer, capabilities: Option<&Capabilities>) -> bool {
    let offer = &remote.offer;
    match want {
        Want::Lease => true,
        Want::Anywhere(_) => offer.is_on_gpu(),
        Want::ForArray(_) => {
            offer.is_on_gpu() || is_windowed(Memory::Strided, offer.span.len, capabilities)
        }
        Want::Copy | Want::View | Want::Into(_) | Want::IntoStart(_) | Want::Probe => false,
    }
}

/// Moves a posted receive on with what the request `given_up` had matched, or fails and leaves both
/// as they were. If that is still reading, the receive waits for it, so no read starts over.
#[cold]
pub fn given_back(transfers: &mut Transfers, id: RequestId, given_up: RequestId) -> Result<()> {
    // What it has copied from fragments was of a later tensor.
    transfers.requests[id].prefix = None;
    let outcome = match &mut transfers.requests[given_up].stage {
        Stage::Reading(reading) => {
            let header = reading.header.clone();
            transfers.requests.want(id).check_fit(&header)?;
            transfers.requests[given_up].owner = Owner::Successor(id);
            transfers.requests[id].claim = Some(given_up);
            return Ok(());
        }
        Stage::Done(outcome) => outcome,
        _ => unreachable!("only a receive that has matched is given back"),
    };
    if let Outcome::Filled(Destination { header, buffer, .. }) = outcome {
        let buffer = std::mem::take(buffer).freeze();
        *outcome = Outcome::Received(Parcel { header: header.clone(), buffer });
    }
    let (parcel, view) = match outcome {
        Outcome::Received(parcel) => (parcel.clone(), None),
        Outcome::Viewed(parcel, release) => (parcel.clone(), Some(*release)),
        &mut Outcome::Leased(ref header, remote) => {
            let header = header.clone();
            unread(transfers, id, header, remote)?;
            transfers.requests.remove(given_up);
            return Ok(());
        }
        Outcome::Failed(error, _) => {
            let error = error.clone();
            transfers.requests.remove(given_up);
            transfers.fail(id, error);
            return Ok(());
        }
        Outcome::Filled(_) | Outcome::Released | Outcome::Probed(_) => {
            unreachable!("a receive does not end so")
        }
    };
    transfers.requests.want(id).fit(&parcel.header)?;
    local::receive(transfers, id, &parcel.header, &parcel.buffer, view)?;
    transfers.requests.remove(given_up);
    Ok(())
}

fn unread(
    transfers: &mut Transfers,
    id: RequestId,
    header: Header,
    remote: RemoteOffer,
) -> Result<()> {
    transfers.requests.want(id).fit(&header)?;
    let Some(connection) = transfers.peers.get(remote.owner) else {
        transfers.fail(id, transfers.loss(remote.owner.rank));
        return Ok(());
    };
    if leaves_on_offer(transfers.requests.want(id), &remote, connection.capabilities()) {
        transfers.finish(id, Outcome::Leased(header, remote));
    } else {
        read::start(transfers, id, &header, Source::Unread(remote))?;
    }
    Ok(())
}

/// As [`tensor`], by way of a read of its own. The receive then still has all that it was posted with if the
/// sender is lost under that read.
pub fn by_proxy(
    transfers: &mut Transfers,
    id: RequestId,
    from: Rank,
    header: &Header,
    body: &Body<'_>,
) -> Result<()> {
    let want = transfers.requests.want(id);
    want.check_fit(header)?;
    let want = if let Want::Copy = want { Want::Copy } else { Want::View };
    let proxy = transfers.requests.insert(from, Owner::Table, Stage::Posted(want));
    transfers.requests[proxy].arrival = transfers.requests[id].arrival;
    tensor(transfers, proxy, from, header, body)
        .inspect_err(|_| _ = transfers.requests.remove(proxy))?;
    hand_over(transfers, proxy, id);
    Ok(())
}

/// Gives a receive that is in no table what the request `holder` has matched.
pub fn hand_over(transfers: &mut Transfers, holder: RequestId, id: RequestId) {
    transfers.requests[holder].owner = Owner::Table;
    transfers.requests[id].claim = None;
    if let Err(error) = given_back(transfers, id, holder) {
        transfers.requests[id].claim = Some(holder);
        transfers.fail(id, error);
    }
}

/// Whether a waiting item's bytes were still with a sender that has gone.
#[inline]
pub fn is_lost(transfers: &Transfers, from: Rank, item: &Item<'_>) -> bool {
    let is_with_sender = match item {
        Item::Tensor(_, body) => matches!(body, Body::Offered(_)),
        Item::Error(_) => false,
        Item::GivenBack(id) => {
            matches!(
                transfers.requests[*id].stage,
                Stage::Done(Outcome::Failed(..) | Outcome::Leased(..))
            )
        }
    };
    is_with_sender && transfers.peers.is_down(from)
}

/// Ends a probe with the header of an item, or with the error that a receive of it would get.
#[cold]
pub fn probe(transfers: &mut Transfers, id: RequestId, item: &Item<'_>) {
    let found = match item {
        Item::Tensor(header, _) => Ok(header),
        Item::Error(error) => Err(error),
        Item::GivenBack(given_up) => match &transfers.requests[*given_up].stage {
            Stage::Reading(Reading { header, .. })
            | Stage::Done(
                Outcome::Received(Parcel { header, .. })
                | Outcome::Viewed(Parcel { header, .. }, _)
                | Outcome::Filled(Destination { header, .. })
                | Outcome::Leased(header, _),
            ) => Ok(header),
            Stage::Done(Outcome::Failed(error, _)) => Err(error),
            _ => unreachable!("only a receive that has matched is given back"),
        },
    };
    let outcome = match found {
        Ok(header) => Outcome::Probed(header.clone()),
        Err(error) => Outcome::Failed(error.clone(), None),
    };
    transfers.finish(id, outcome);
}
