//! One queue pair: its states, and what each lets through to its requester and its responder
//! (10.3).

use std::time::Duration;

use super::completion_queue::Frees;
use super::datagram;
use super::requester::{Requester, Turn};
use super::responder::Responder;
use super::send_queue::SendQueue;
use super::shared::{Config, Failure, Shared, Step, Stop};
use super::work::{
    Event, PostError, QpAttributes, QpEvent, QpInit, QpState, ReceiveRequest, SendRequest, Status,
};
use crate::batch::Batch;
use crate::icrc::Flow;
use crate::packet::{Body, Packet, Psn};

pub struct QueuePair {
    pub config: Config,
    state: QpState,
    sends: SendQueue,
    /// A reliable queue pair has a responder from RTR and a requester from RTS, until it fails.
    requester: Option<Requester>,
    responder: Option<Responder>,
    datagram_psn: Psn,
    /// The event that its state still owes: `Established` or `Drained`.
    owed: Option<QpEvent>,
    /// The ACK that its responder owed when it ended.
    pub final_ack: Option<(Flow, Packet<'static>)>,
}

impl QueuePair {
    pub fn new(qpn: u32, init: QpInit) -> Self {
        Self {
            config: Config { qpn, init, attributes: QpAttributes::default() },
            state: QpState::Reset,
            sends: SendQueue::default(),
            requester: None,
            responder: None,
            datagram_psn: Psn::new(0),
            owed: None,
            final_ack: None,
        }
    }

    pub fn state(&self) -> QpState {
        self.state
    }

    /// Its attributes, with the sequence numbers that it will send and expects next.
    pub fn attributes(&self) -> QpAttributes {
        let set = self.config.attributes;
        let sq_psn = self.requester.as_ref().map_or(set.sq_psn, |it| it.next_psn().number());
        let rq_psn = self.responder.as_ref().map_or(set.rq_psn, |it| it.expected().number());
        QpAttributes { sq_psn, rq_psn, ..set }
    }

    pub fn is_draining(&self) -> bool {
        self.owed == Some(QpEvent::Drained)
    }

    #[inline]
    pub fn is_receiving(&self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error)
    }

    #[inline]
    pub fn bytes_in_flight(&self) -> [usize; 2] {
        self.requester.as_ref().map_or([0; 2], Requester::bytes_in_flight)
    }

    /// When it next needs attention. An ACK that is due by `now` is work, and needs no timer.
    #[inline]
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let retransmission = self.requester.as_ref().and_then(Requester::deadline);
        let ack = self.responder.as_ref().and_then(Responder::deadline);
        retransmission.into_iter().chain(ack.filter(|&at| at > now)).min()
    }

    #[inline]
    pub fn has_work(&self, now: Duration) -> bool {
        let has_requests = match &self.requester {
            Some(requester) => requester.has_work(&self.sends),
            None => self.sends.start() != self.sends.end(),
        };
        has_requests || self.responder.as_ref().is_some_and(|it| it.has_work(now))
    }

    /// Moves to `state`. The caller has checked that the specification allows that from here.
    pub fn modify(&mut self, shared: &mut Shared, state: QpState, attributes: &QpAttributes) {
        self.config.attributes = *attributes;
        let is_reliable = self.config.init.is_reliable;
        match (self.state, state) {
            (_, QpState::Reset) => return self.reset(shared),
            (QpState::Error, _) => return,
            (_, QpState::Error) => return self.flush(shared, None),
            (QpState::Init, QpState::ReadyToReceive) if is_reliable => {
                self.responder = Some(Responder::new(Psn::new(attributes.rq_psn)));
                self.owed = Some(QpEvent::Established);
            }
            (QpState::ReadyToReceive, QpState::ReadyToSend) => {
                self.datagram_psn = Psn::new(attributes.sq_psn);
                self.requester = is_reliable.then(|| Requester::new(self.datagram_psn));
                self.owed = None;
            }
            (QpState::ReadyToSend, QpState::SendDrained) => self.owed = Some(QpEvent::Drained),
            (QpState::SendDrained, QpState::ReadyToSend) => self.owed = None,
            _ => {}
        }
        self.state = state;
        self.report_drained(shared);
    }

    #[inline]
    fn report_drained(&mut self, shared: &mut Shared) {
        if self.is_draining() && self.requester.as_ref().is_none_or(Requester::is_drained) {
            self.owed = None;
            shared.events.push_back(Event::Qp(self.config.qpn, QpEvent::Drained));
        }
    }

    /// Drops its requester and its responder. Gives the receive that held part of a message.
    fn stop(&mut self) -> Option<(u64, Status)> {
        self.requester = None;
        self.owed = None;
        let responder = self.responder.take()?;
        let flow = self.config.attributes.flow;
        self.final_ack = responder.pending_ack(&self.config).map(|ack| (flow, ack));
        responder.unfinished_receive()
    }

    /// Drops its work, and its completions that have not been polled.
    fn reset(&mut self, shared: &mut Shared) {
        let Config { qpn, init, .. } = self.config;
        let mut taken = usize::from(self.stop().is_some());
        for cq in [init.send_cq, init.recv_cq] {
            let count = |frees| taken += usize::from(matches!(frees, Frees::Receive(_)));
            shared.completion_queues[cq].purge(qpn, count);
        }
        let receives = &mut shared.receive_queues[init.receive_queue];
        match receives.is_shared {
            true => (0..taken).for_each(|_| receives.free()),
            false => receives.clear(),
        }
        *self = Self { final_ack: self.final_ack.take(), ..Self::new(qpn, init) };
    }

    /// Enters the error state, and completes all its work.
    fn flush(&mut self, shared: &mut Shared, culprit: Option<(u64, Status)>) {
        self.state = QpState::Error;
        if let Some((id, status)) = self.stop() {
            shared.fail_receive(&self.config, id, status);
        }
        self.sends.flush(&self.config, shared, culprit);
        if shared.receive_queues[self.config.init.receive_queue].is_shared {
            shared.events.push_back(Event::Qp(self.config.qpn, QpEvent::LastReceive));
        } else {
            self.flush_receives(shared);
        }
    }

    fn flush_receives(&mut self, shared: &mut Shared) {
        while let Some(request) = shared.take_receive(&self.config) {
            shared.fail_receive(&self.config, request.id, Status::Flushed);
        }
    }

    #[cold]
    pub fn fail(&mut self, shared: &mut Shared, Failure { violation, culprit }: Failure) {
        if matches!(self.state, QpState::Reset | QpState::Error) {
            return;
        }
        let qpn = self.config.qpn;
        let status = violation.status;
        shared.events.push_back(Event::Failed(qpn, violation));
        // What no completion of ours reports is an asynchronous error (9.9.3.1).
        let event = match status {
            _ if culprit.is_some() => None,
            Status::RemoteAccess => Some(QpEvent::AccessError),
            Status::RemoteInvalidRequest => Some(QpEvent::RequestError),
            Status::Fatal => Some(QpEvent::Fatal),
            _ => None,
        };
        shared.events.extend(event.map(|event| Event::Qp(qpn, event)));
        let culprit = culprit.map(|number| (number, status));
        if culprit.is_some() && !self.config.init.is_reliable {
            self.state = QpState::SendError;
            self.sends.flush(&self.config, shared, culprit);
        } else {
            self.flush(shared, culprit);
        }
    }

    /// Whether `count` more work requests may be posted to the send queue.
    #[inline]
    pub fn check_room(&self, count: usize) -> Result<(), PostError> {
        let depth = self.config.init.send_depth;
        match self.state {
            QpState::Reset | QpState::Init | QpState::ReadyToReceive => {
                Err(PostError::State(self.state))
            }
            _ if count > depth - self.sends.held() => Err(PostError::Full(depth)),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn post_send(
        &mut self,
        shared: &mut Shared,
        request: SendRequest,
    ) -> Result<(), PostError> {
        self.check_room(1)?;
        self.sends.post(request);
        if matches!(self.state, QpState::SendError | QpState::Error) {
            self.sends.flush(&self.config, shared, None);
        }
        Ok(())
    }

    #[inline]
    pub fn post_receive(
        &mut self,
        shared: &mut Shared,
        request: ReceiveRequest,
    ) -> Result<(), PostError> {
        if self.state == QpState::Reset {
            return Err(PostError::State(self.state));
        }
        shared.receive_queues[self.config.init.receive_queue].post(request)?;
        if self.state == QpState::Error {
            self.flush_receives(shared);
        }
        Ok(())
    }

    #[inline]
    pub fn retire_sends(&mut self, count: u64) {
        self.sends.retire(count);
    }

    /// Handles a packet that came in a UDP datagram of `udp_len` bytes.
    #[inline]
    pub fn handle(
        &mut self,
        shared: &mut Shared,
        flow: Flow,
        udp_len: usize,
        packet: &Packet,
    ) -> Step {
        let qp = &self.config;
        let Some(responder) = &mut self.responder else {
            return datagram::receive(qp, shared, flow, udp_len, packet);
        };
        match (packet.body, &mut self.requester) {
            (Body::Datagram { .. }, _) => {
                shared.drop_packet(qp.qpn, "it is a reliable queue pair, and the sender's is not");
            }
            (
                Body::Response { .. } | Body::Acknowledge { .. } | Body::AtomicAcknowledge { .. },
                it,
            ) => {
                match it {
                    Some(requester) => requester.handle(qp, &mut self.sends, shared, packet)?,
                    None => shared.counters.refused += 1,
                }
                self.report_drained(shared);
            }
            _ => {
                responder.handle(qp, shared, packet);
                if let Some(event) = self.owed.take_if(|event| *event == QpEvent::Established) {
                    shared.events.push_back(Event::Qp(qp.qpn, event));
                }
            }
        }
        Ok(())
    }

    pub fn handle_timeout(&mut self, shared: &mut Shared) -> Step {
        let Some(requester) = &mut self.requester else { return Ok(()) };
        requester.handle_timeout(&self.config, &self.sends, shared)
    }

    pub fn flush_ack(&mut self) {
        self.responder.iter_mut().for_each(Responder::flush_ack);
    }

    /// Adds to an empty `batch` what may be sent now. Requests go before responses: the peer is
    /// idle without them.
    #[inline]
    pub fn transmit(
        &mut self,
        shared: &mut Shared,
        batch: &mut Batch,
        is_first: [bool; 2],
    ) -> Step<Stop> {
        let qp = &self.config;
        let may_begin = self.state == QpState::ReadyToSend;
        let Some(responder) = &mut self.responder else {
            return match may_begin {
                true => {
                    datagram::transmit(qp, &mut self.sends, &mut self.datagram_psn, shared, batch)
                }
                false => Ok(Stop::Done),
            };
        };
        batch.flow = qp.attributes.flow;
        let turn = Turn { is_first, may_begin };
        let stop = match &mut self.requester {
            Some(requester) => requester.transmit(qp, &self.sends, shared, batch, turn)?,
            None => Stop::Done,
        };
        if stop == Stop::BatchFull || responder.transmit(qp, shared, batch)? == Stop::BatchFull {
            return Ok(Stop::BatchFull);
        }
        Ok(stop)
    }
}
