//! The lent protocol, for a provider that copies what a peer reads itself. The caller's memory is
//! offered where it is, and the caller waits for the release. One that will wait no longer gives the
//! provider a copy instead, and the reader notices nothing.

use tensorlane_base::Result;
use tensorlane_tensor::Buffer;
use tensorlane_transport::{Region, Span};

use super::transfers::Transfers;
use crate::connection::{Connection, Context};
use crate::held::Held;
use crate::key::Key;
use crate::parcel::{Header, Location, Offer, PeerId};
use crate::request::{Owner, RequestId, Stage};
use crate::wire::Outgoing;

/// Bytes that a provider has on loan.
#[derive(Clone, Copy)]
pub struct Loan {
    reader: PeerId,
    pub(crate) id: u64,
}

/// Lends `bytes`, and gives the span by which to offer them. The offer must hold the loan.
pub fn begin(connection: &Connection, context: &mut Context, bytes: Buffer) -> (Loan, Span) {
    let loan = Loan { reader: connection.id(), id: Region::new_id() };
    let span = Span { region: loan.id, offset: 0, len: bytes.len() };
    context.providers[connection.provider()].lend(loan.reader.rank, loan.id, bytes);
    (loan, span)
}

/// Offers a tensor on loan. The request ends when the provider has dropped its bytes.
pub fn offer(
    transfers: &mut Transfers,
    key: Key<'_>,
    header: &Header,
    bytes: Buffer,
) -> Result<(Loan, RequestId)> {
    transfers.check_key(key)?;
    let request = transfers.requests.next_id();
    let (connection, context) = transfers.reserve(key.peer)?;
    let (loan, span) = begin(connection, context, bytes);
    let id = connection.hold(&key, Held::Loan(loan.id), Some(request));
    context.totals.bytes_sent += span.len as u64;
    let offer = Offer { id, span, location: Location::Host };
    connection.post(context, Outgoing::Remote(&key, header.dtype, &header.shape, offer));
    Ok((loan, transfers.requests.insert(key.peer, Owner::Caller, Stage::Offered)))
}

/// How many bytes have gone, if the reader has asked for any.
pub fn served(transfers: &mut Transfers, loan: Loan) -> Option<usize> {
    let (connection, context) = transfers.connection(loan.reader).ok()?;
    context.providers[connection.provider()].served_of_loan(loan.reader.rank, loan.id)
}

/// Puts `copy` in place of the bytes of a loan whose offer has not been answered.
pub fn recall(transfers: &mut Transfers, loan: Loan, copy: Buffer) {
    if let Ok((connection, context)) = transfers.connection(loan.reader) {
        context.providers[connection.provider()].lend(loan.reader.rank, loan.id, copy);
    }
}
