//! Takes packets from the machine to the network, through the injected faults and the capture.

use std::io;
use std::time::Duration;

use tensorlane_base::ErrorKind;
use tensorlane_base::settings::RDMA_MTU;

use crate::batch::{Batch, MAX_SEGMENTS};
use crate::capture::Capture;
use crate::engine::Machine;
use crate::faults::Injector;
use crate::icrc::Flow;

/// The most batches that one call sends.
const BURST: usize = 4;
/// How soon a socket that is full is tried again.
const RETRY: Duration = Duration::from_micros(100);

pub struct Transmitter {
    /// Between calls it is empty, unless the socket is full.
    batch: Batch,
    injector: Option<Injector>,
    capture: Option<Capture>,
    /// Why the kernel would not send the last batch, which then counts as lost.
    send_error: Option<(Flow, io::Error)>,
}

impl Transmitter {
    pub fn new(can_segment: bool, injector: Option<Injector>, capture: Option<Capture>) -> Self {
        // A packet's CRC depends on its place in its batch, and faults are injected into single
        // packets, so the two cannot be combined.
        let capacity = if can_segment && injector.is_none() { MAX_SEGMENTS } else { 1 };
        Self { batch: Batch::new(capacity), injector, capture, send_error: None }
    }

    /// Passes up to `BURST` batches to `send`, each as its flow, its bytes and the length of a
    /// packet. Says whether more could be sent at once.
    #[inline]
    pub fn transmit(
        &mut self,
        machine: &mut Machine,
        mut send: impl FnMut(Flow, &[u8], usize) -> io::Result<()>,
    ) -> bool {
        let now = machine.shared.now;
        let has_more = (0..BURST).all(|_| {
            (!self.batch.is_empty() || machine.poll_transmit(&mut self.batch))
                && self.flush(machine, &mut send)
        });
        while let Some((flow, bytes)) = self.injector.as_mut().and_then(|it| it.pop(now)) {
            match send(flow, &bytes, bytes.len()) {
                Ok(()) => {
                    self.send_error.take_if(|it| it.0 == flow);
                    self.record(machine, flow, &bytes, bytes.len());
                }
                Err(cause) => self.handle_send_error(machine, flow, cause),
            }
        }
        has_more
    }

    /// Sends the batch. Says false, and keeps it, if the socket is full.
    #[inline]
    fn flush(
        &mut self,
        machine: &mut Machine,
        send: &mut impl FnMut(Flow, &[u8], usize) -> io::Result<()>,
    ) -> bool {
        let flow = self.batch.flow;
        let bytes = self.batch.bytes();
        let segment = self.batch.segment();
        match &mut self.injector {
            Some(injector) => injector.push(machine.shared.now, flow, bytes),
            None => match send(flow, bytes, segment) {
                Ok(()) => {
                    self.send_error.take_if(|it| it.0 == flow);
                    record(&mut self.capture, machine, flow, bytes, segment);
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return false,
                // This interface has no segmentation offload, or none for segments of this length.
                // Datagrams are never retransmitted, so these go one by one.
                Err(cause) if self.batch.count() > 1 && is_refused_batch(&cause) => {
                    bytes.chunks(segment).for_each(|packet| drop(send(flow, packet, segment)));
                    self.batch.capacity = 1;
                }
                Err(cause) => self.handle_send_error(machine, flow, cause),
            },
        }
        self.batch.clear();
        true
    }

    #[cold]
    fn handle_send_error(&mut self, machine: &mut Machine, flow: Flow, cause: io::Error) {
        if cause.raw_os_error() == Some(libc::EMSGSIZE) {
            let rule = format!("a packet is too long for the path; lower {RDMA_MTU}");
            machine.fail_at(Some(flow.to), &rule);
        } else {
            self.send_error = Some((flow, cause));
        }
    }

    /// Adds back-to-back packets of `segment` bytes to the capture, if there is one.
    #[inline]
    pub fn record(&mut self, machine: &mut Machine, flow: Flow, bytes: &[u8], segment: usize) {
        record(&mut self.capture, machine, flow, bytes, segment);
    }

    /// When packets that it holds back are next due.
    #[inline]
    pub fn deadline(&self, now: Duration) -> Option<Duration> {
        let retry = (!self.batch.is_empty()).then_some(now + RETRY);
        retry.into_iter().chain(self.injector.as_ref().and_then(Injector::deadline)).min()
    }

    /// The kind of error for which the capture has failed the queue pairs, if it has.
    pub fn capture_failure(&self) -> Option<ErrorKind> {
        self.capture.as_ref()?.failure
    }

    /// What to add to the reason for a failure, if the kernel has been refusing packets.
    pub fn last_error(&self) -> String {
        let describe =
            |(flow, cause): &(Flow, _)| format!("; sending to {} gave: {cause}", flow.to);
        self.send_error.as_ref().map(describe).unwrap_or_default()
    }
}

fn is_refused_batch(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EIO | libc::EINVAL))
}

#[inline]
fn record(
    capture: &mut Option<Capture>,
    machine: &mut Machine,
    flow: Flow,
    bytes: &[u8],
    segment: usize,
) {
    if let Some(Err(error)) = capture.as_mut().map(|it| it.record(flow, bytes, segment)) {
        machine.fail_at(None, &error.to_string());
    }
}
