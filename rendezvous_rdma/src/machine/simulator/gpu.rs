//! GPU memory with no GPU, and the two copy threads' halves of the staged protocol.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use tensorlane_base::{Result, Wait};
use tensorlane_tensor::{Allocator, Place};

use super::flow::{Flow, NAMES, header, key, mark};
use super::world::{Node, Staging, World};
use crate::held::GpuMemory;
use crate::job::{Job, StagedRead, StagingRequest};
use crate::parcel::Location;
use crate::protocol::staged;
use crate::request::{Outcome, RequestId, Want};

struct SimulatedGpu {
    bytes: Vec<u8>,
    /// How often it will yet say that kernels are writing it.
    looks_left: AtomicU8,
    _alive: Arc<()>,
}

impl GpuMemory for SimulatedGpu {
    fn place(&self) -> Place {
        Place { region: u64::MAX, offset: 0 }
    }

    fn byte_len(&self) -> usize {
        self.bytes.len()
    }

    fn is_written(&self) -> bool {
        self.looks_left
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |it| it.checked_sub(1))
            .is_err()
    }

    fn wait_until_written(&self, _: Wait<'_>) -> Result<()> {
        unreachable!("the machine never waits")
    }

    fn read(&self, range: Range<usize>, into: &mut [u8]) -> Result<()> {
        into.copy_from_slice(&self.bytes[range]);
        Ok(())
    }

    fn export(&self) -> Result<Vec<u8>> {
        unreachable!("no reader asks for a direct path")
    }
}

impl World {
    pub fn send_from_gpu(
        &mut self,
        node: &mut Node,
        flow: Flow,
        count: u32,
    ) -> Result<Option<RequestId>> {
        let key = key(flow.1, flow);
        let len = NAMES[flow.3].1;
        let looks = self.rng.u8(..3);
        let location = if looks == 0 { Location::Gpu } else { Location::GpuUnfinished };
        let bytes = mark(flow, count).repeat(len / 8);
        let memory =
            SimulatedGpu { bytes, looks_left: looks.into(), _alive: self.gpu_tensors.clone() };
        node.machine.check_send(key)?;
        staged::offer(
            &mut node.machine.transfers,
            &key,
            &header(len),
            Arc::new(memory),
            location,
            self.rng.bool(),
        )
    }

    pub fn serve_gpu(node: &mut Node, request: StagingRequest) {
        if !request.memory.is_written() {
            return node.jobs.push(Job::ServeGpu(request));
        }
        let mut chunk = node.arena.allocate(request.range.len()).unwrap();
        request.memory.read(request.range, &mut chunk).unwrap();
        staged::answer(
            &mut node.machine.transfers,
            request.reader,
            request.token,
            Ok(chunk.freeze()),
        );
    }

    /// Asks for the tensor in two chunks, of which the first is small enough to be eager.
    pub fn start_staging(node: &mut Node, read: StagedRead) {
        let request = |range: Range<usize>| {
            let (key, id) =
                node.machine.receiver().request_chunk(&read.from, range.clone(), Want::View);
            (range, key, id)
        };
        let chunks = [0..4, 4..read.into.len()].map(request).into();
        node.stagings.push(Staging { read, chunks });
    }

    /// Takes one chunk that has come, if any has.
    pub fn advance_stagings(&mut self, node: &mut Node) -> bool {
        let transfers = &mut node.machine.transfers;
        let has_chunk = |it: &Staging| transfers.requests.is_done(it.chunks[0].2);
        let Some(index) = node.stagings.iter().position(has_chunk) else { return false };
        let staging = &mut node.stagings[index];
        let (range, _, id) = staging.chunks.pop_front().unwrap();
        let outcome = transfers.requests.take(id);
        let result = match &outcome {
            Outcome::Received(chunk) | Outcome::Viewed(chunk, _) => {
                staging.read.into[range].copy_from_slice(&chunk.buffer);
                Ok(())
            }
            Outcome::Failed(error, _) => Err(error.clone()),
            _ => unreachable!(),
        };
        transfers.dispose(outcome);
        if result.is_err() || staging.chunks.is_empty() {
            let Staging { read, chunks } = node.stagings.swap_remove(index);
            chunks
                .into_iter()
                .for_each(|(_, key, id)| drop(node.machine.receiver().abandon(key, id)));
            self.coverage.staged_reads += usize::from(result.is_ok());
            node.machine.handle_staged_read(read, result);
        }
        true
    }
}
