//! Giving the chunks of a stream to the receive that its tensor would go to.

use tensorlane_base::{Rank, Result};

use super::receiver::Receiver;
use crate::key::Key;
use crate::parcel::{Body, Chunk, Header, Item, Offer, PeerId, RemoteOffer, StreamId};
use crate::protocol::read;
use crate::protocol::stream;
use crate::request::{Outcome, Owner, RequestId, Source, Stage, Want};
use crate::streams::ChunkRead;
use crate::wire::Notice;

impl Receiver<'_> {
    /// Takes in a chunk, and answers it now or once it has been read.
    pub fn handle_chunk(&mut self, key: Key<'_>, header: Header, chunk: Chunk) {
        let connection = self.transfers.peers.of_rank(key.peer).filter(|it| !it.is_down());
        let Some(connection) = connection else { return };
        let owner = connection.id();
        let provider = connection.provider();
        let is_mapped = connection.capabilities().is_some_and(|it| it.maps_peer_memory);
        let receive = self.queues.next_receive(key);
        let is_taken = match receive
            .filter(|&id| stream::admit(self.transfers, id, &header, &chunk))
        {
            None => false,
            Some(id) if is_mapped => {
                let transfers = &mut *self.transfers;
                let bytes = transfers.context.providers[provider].peek(key.peer, chunk.offer.span);
                bytes.is_some_and(|bytes| stream::copy(&mut transfers.requests[id], &chunk, bytes))
            }
            Some(_) => match self.start_read(owner, chunk.offer) {
                Ok(request) => {
                    let read = ChunkRead { request, key: (&key).into(), header, owner, chunk };
                    return self.transfers.streams.reading.push(read);
                }
                Err(_) => false,
            },
        };
        let answer = if is_taken { Notice::Released } else { Notice::Declined };
        if let Some(connection) = self.transfers.peers.get(owner) {
            connection.notify(&mut self.transfers.context, answer(chunk.offer.id));
        }
        self.after_chunk(key, &header, (owner, chunk.stream), receive.filter(|_| is_taken));
    }

    /// Reads a chunk into the arena. It is held as a lease, so that its answer can wait for its copy.
    fn start_read(&mut self, owner: PeerId, offer: Offer) -> Result<RequestId> {
        let transfers = &mut *self.transfers;
        let header = Header::of_bytes(offer.span.len)?;
        let id = transfers.requests.insert(owner.rank, Owner::Caller, Stage::Posted(Want::Copy));
        let started =
            read::start(transfers, id, &header, Source::Lease(RemoteOffer { owner, offer }));
        started.inspect_err(|_| drop(transfers.requests.remove(id)))?;
        transfers.peers.get(owner).into_iter().for_each(|it| it.reads().hold(offer.id));
        Ok(id)
    }

    /// Copies and answers the chunks whose reads have ended.
    #[inline]
    pub fn handle_chunk_reads(&mut self) {
        loop {
            let transfers = &mut *self.transfers;
            let is_done = |it: &ChunkRead| transfers.requests.is_done(it.request);
            let Some(index) = transfers.streams.reading.iter().position(is_done) else { return };
            let read = transfers.streams.reading.remove(index);
            self.handle_chunk_read(&read);
        }
    }

    #[inline(never)]
    fn handle_chunk_read(&mut self, read: &ChunkRead) {
        let key = read.key.get();
        let receive = match self.transfers.requests.take(read.request) {
            Outcome::Received(parcel) => self.queues.next_receive(key).filter(|&id| {
                let bytes = (&*parcel.buffer).into();
                stream::copy(&mut self.transfers.requests[id], &read.chunk, bytes)
            }),
            _ => None,
        };
        let answer = if receive.is_some() { Notice::Released } else { Notice::Declined };
        if let Some(connection) = self.transfers.peers.get(read.owner) {
            connection.end_lease(&mut self.transfers.context, read.chunk.offer.id, answer);
        }
        self.after_chunk(key, &read.header, (read.owner, read.chunk.stream), receive);
    }

    /// Sends a chunk's answer, and ends the `receive` that has copied it if that has the whole tensor.
    fn after_chunk(
        &mut self,
        key: Key<'_>,
        header: &Header,
        (owner, stream): (PeerId, StreamId),
        receive: Option<RequestId>,
    ) {
        if let Some(connection) = self.transfers.peers.get(owner) {
            connection.send_notices(&mut self.transfers.context);
        }
        let Some(id) = receive else { return };
        let Some(outcome) = stream::take_if_whole(self.transfers, id, header) else { return };
        self.queues.table_of(key.channel).remove_receive(key, id);
        self.transfers.streams.delivered.insert(owner, stream);
        self.transfers.requests[id].arrival = self.queues.tick();
        self.count_consumed(key.peer);
        self.transfers.finish(id, outcome);
    }

    /// Takes in the offer of a tensor that its stream may have delivered.
    pub fn handle_repeat(
        &mut self,
        key: Key<'_>,
        header: Header,
        stream: StreamId,
        offer: Offer,
    ) -> Result<()> {
        match self.sender_of(key.peer, stream) {
            Some(owner) => self.transfers.release(RemoteOffer { owner, offer }.into()),
            None => {
                // Chunks that are still being read must not end a receive as well.
                let reads = self.transfers.streams.reading.iter_mut();
                reads.filter(|it| it.owner.rank == key.peer).for_each(|it| it.chunk.stream = 0);
                self.handle_item(key, Item::Tensor(header, Body::Offered(offer)))?;
            }
        }
        Ok(())
    }

    /// The peer at `rank`, if this stream of its has delivered its tensor.
    fn sender_of(&self, rank: Rank, stream: StreamId) -> Option<PeerId> {
        let peer = self.transfers.peers.of_rank(rank)?.id();
        (self.transfers.streams.delivered.get(&peer) == Some(&stream)).then_some(peer)
    }
}
