//! Moving one piece of a schedule.
#![allow(unsafe_code)]

use tensorlane_base::{Rank, Result, bail};
use tensorlane_tensor::{Buffer, BufferMut, Heap, OrHeap};
use tensorlane_transport::Span;

use super::loan::{self, Loan};
use super::read;
use super::select::{Memory, Protocol, Tenure, select_piece};
use super::transfers::Transfers;
use crate::held::Held;
use crate::parcel::{Destination, Header, Location, Offer, RemoteOffer};
use crate::piece::{Claim, Contents, Label, PieceBody, Unread};
use crate::request::{Owner, RequestId, ScheduleId, Source, Stage, Want};
use crate::wire::{INLINE_LIMIT, Notice, Outgoing};

/// The bytes of a piece to send.
pub struct Outbound<'a> {
    /// The bytes.
    pub bytes: &'a [u8],
    /// The kind of memory that they are in.
    pub memory: Memory,
    /// For how long they stay as they are.
    pub tenure: Tenure,
    /// Gives the same bytes as a buffer, if they are to be read where they are.
    pub share: &'a dyn Fn() -> Buffer,
    /// Whether the receiver may be made to keep a copy until it needs one.
    pub may_push: bool,
    /// Whether to say when an offer of them has been released.
    pub is_tracked: bool,
}

/// What came of sending a piece.
pub enum Sent {
    /// It has gone, and nothing more will be said of it.
    Done,
    /// The same, but the receiver may be keeping a copy.
    Pushed,
    /// The schedule is told when this request ends. The bytes are on offer until then, or on loan.
    Tracked(RequestId, Option<Loan>),
    /// Nothing has been sent, because the receiver cannot read the bytes where they are.
    NeedsCopy,
}

pub fn send(
    transfers: &mut Transfers,
    schedule: Option<ScheduleId>,
    to: Rank,
    label: &Label,
    piece: &Outbound<'_>,
) -> Result<Sent> {
    let request = schedule.filter(|_| piece.is_tracked).map(|_| transfers.requests.next_id());
    let (connection, context) = transfers.reserve(to)?;
    let len = piece.bytes.len();
    if len <= INLINE_LIMIT {
        context.totals.bytes_sent += len as u64;
        connection.post(context, Outgoing::Piece(label, PieceBody::Inline(piece.bytes)));
        return Ok(Sent::Done);
    }
    let capabilities = connection.capabilities().copied();
    if piece.may_push
        && capabilities.is_some_and(|it| len <= it.eager_limit)
        && connection.push(context, Outgoing::Piece(label, PieceBody::Pushed), piece.bytes)
    {
        context.totals.bytes_sent += len as u64;
        return Ok(Sent::Pushed);
    }
    let (held, span, loan) =
        match select_piece(piece.memory, piece.tenure, len, capabilities.as_ref()) {
            Protocol::Read => {
                let buffer = (piece.share)();
                let Some(place) = buffer.place() else { bail!(Internal, "a piece has no place") };
                let exposed = connection.expose(context, place.region);
                exposed.inspect_err(|_| connection.credits().refund(1))?;
                if capabilities.is_none_or(|it| it.maps_peer_memory) {
                    buffer.note_shared();
                }
                (Held::Host(buffer), Span { region: place.region, offset: place.offset, len }, None)
            }
            Protocol::Lent if request.is_some() => {
                let (loan, span) = loan::begin(connection, context, (piece.share)());
                (Held::Loan(loan.id), span, Some(loan))
            }
            _ => {
                connection.credits().refund(1);
                return Ok(Sent::NeedsCopy);
            }
        };
    let offer = Offer { id: connection.hold_piece(held, request), span, location: Location::Host };
    let body = PieceBody::Offered { offer, is_waiting: request.is_some() };
    context.totals.bytes_sent += len as u64;
    connection.post(context, Outgoing::Piece(label, body));
    Ok(match request.and(schedule) {
        Some(schedule) => {
            let owner = Owner::Schedule(schedule);
            Sent::Tracked(transfers.requests.insert(to, owner, Stage::Offered), loan)
        }
        None => Sent::Done,
    })
}

/// Takes what the message being handled has of a piece. `None` if its sender has been dropped.
#[inline(always)]
pub fn take(transfers: &mut Transfers, from: Rank, body: PieceBody<'_>) -> Option<Contents> {
    let Transfers { peers, context, arena, .. } = transfers;
    let connection = peers.of_rank_mut(from).filter(|it| !it.is_down())?;
    let provider = &mut context.providers[connection.provider()];
    let copy = match body {
        PieceBody::Inline(bytes) => BufferMut::copy_of(&Heap, bytes),
        PieceBody::Pushed => BufferMut::copy_of(&OrHeap(arena), provider.eager_payload()),
        PieceBody::Offered { offer, is_waiting } => {
            let remote = RemoteOffer { owner: connection.id(), offer };
            // SAFETY: the offer is released only when the claim comes back, after the view has gone.
            return Some(match unsafe { provider.view(from, offer.span) } {
                None => Contents::Unread(Unread { remote }),
                Some(Ok(view)) => {
                    Contents::Viewed(view, Claim { release: remote.into(), is_waiting })
                }
                Some(Err(error)) => {
                    connection.notify(context, Notice::Declined(offer.id));
                    Contents::Lost(error)
                }
            });
        }
    };
    Some(copy.map_or_else(Contents::Lost, |copy| Contents::Here(copy.freeze())))
}

/// Lets go of a piece that no schedule will take.
#[cold]
pub fn decline(transfers: &mut Transfers, contents: Contents) {
    let release = match contents {
        Contents::Viewed(view, claim) => {
            drop(view);
            claim.release
        }
        Contents::Unread(unread) => unread.remote.into(),
        Contents::Here(_) | Contents::Lost(_) => return,
    };
    if let Some(connection) = transfers.peers.get(release.owner) {
        connection.notify(&mut transfers.context, Notice::Declined(release.id));
    }
}

/// Starts to read a piece, into `into` if a read can land there and otherwise into the arena.
pub fn start_read(
    transfers: &mut Transfers,
    schedule: ScheduleId,
    unread: Unread,
    into: Option<BufferMut>,
) -> Result<RequestId> {
    let remote = unread.remote;
    let header = Header::of_bytes(remote.offer.span.len)?;
    let destination = |buffer| Destination { header: header.clone(), buffer, is_borrowed: true };
    let stage = Stage::Posted(into.map(destination).map_or(Want::Copy, Want::Into));
    let id = transfers.requests.insert(remote.owner.rank, Owner::Schedule(schedule), stage);
    let started = read::start(transfers, id, &header, Source::Offer(remote));
    started.map(|()| id).inspect_err(|_| {
        transfers.requests.remove(id);
        decline(transfers, Contents::Unread(unread));
    })
}
