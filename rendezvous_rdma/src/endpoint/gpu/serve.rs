//! Answering peers' staging requests, on the GPU's copy thread.

use std::time::{Duration, Instant};

use tensorlane_base::settings::{GPU_PATH, GpuPolicy};
use tensorlane_base::{Error, Result, Wait};
use tensorlane_tensor::{Allocator, Buffer, BufferMut, Heap};

use super::paths::Access;
use crate::endpoint::handle::Endpoint;
use crate::held::GpuMemory;
use crate::job::StagingRequest;
use crate::parcel::PeerId;
use crate::protocol::select::{Memory, Protocol, Target, select};
use crate::protocol::staged;

/// A reader's next request usually comes within this time, and then need not wait for the thread to wake.
const LINGER: Duration = Duration::from_micros(500);

/// Answers every request that there is. Those whose tensors are written go first.
pub fn answer_requests(endpoint: &Endpoint) {
    let threads = &endpoint.0.threads;
    let wait = Wait::new(None, Some(&threads.stopping));
    let mut pending = Vec::new();
    // When a request last came or was answered.
    let mut latest = None;
    loop {
        let before = pending.len();
        pending.append(&mut threads.staging_requests.lock());
        if pending.len() > before {
            latest = Some(Instant::now());
        }
        for request in pending.extract_if(.., |it| it.memory.is_written()) {
            answer(endpoint, request, wait);
            latest = Some(Instant::now());
        }
        let Some(quiet) = latest.map(|it| it.elapsed()) else { return };
        if (pending.is_empty() && quiet >= LINGER) || threads.stopping.is_cancelled() {
            return;
        }
        tensorlane_gpu::pause(quiet);
    }
}

fn answer(endpoint: &Endpoint, request: StagingRequest, wait: Wait<'_>) {
    let StagingRequest { reader, token, memory, range } = request;
    let bytes = || -> Result<Buffer> {
        memory.wait_until_written(wait)?;
        if range.is_empty() {
            let access = postcard::to_stdvec(&grant(endpoint, reader, &*memory));
            return Ok(BufferMut::copy_of(&Heap, &access.expect("it serialises"))?.freeze());
        }
        let mut chunk = endpoint.gpu()?.pinned.allocate(range.len())?;
        memory.read(range, &mut chunk).map(|()| chunk.freeze())
    };
    let rank = endpoint.rank();
    let bytes = bytes().map_err(|it| it.context(format_args!("on rank {rank}")).caused_by(rank));
    // The reader's release may free the memory as soon as it has the answer.
    drop(memory);
    staged::answer(&mut endpoint.0.engine.lock().machine.transfers, reader, token, bytes);
}

/// Opens the direct path to `memory` that the reader's provider allows, if any.
fn grant(endpoint: &Endpoint, reader: PeerId, memory: &dyn GpuMemory) -> Access {
    let rank = endpoint.rank();
    let refused = |path, error: Error| {
        Access::Neither(format!("not {path}, because on rank {rank}, {:.500}", error.to_string()))
    };
    if endpoint.settings().gpu_path == GpuPolicy::Staged {
        return Access::Neither(format!("{GPU_PATH} says so on rank {rank}"));
    }
    let mut state = endpoint.0.engine.lock();
    let connection = state.machine.transfers.peers.get(reader);
    let provider = connection.as_ref().map_or(0, |it| it.provider());
    let capabilities = connection.and_then(|it| it.capabilities().copied());
    match select(Memory::Gpu, Target::Memory(Memory::Gpu), memory.byte_len(), capabilities.as_ref())
    {
        Protocol::CudaIpc => {
            drop(state);
            let region = memory.place().region;
            endpoint.0.gpu.if_open().inspect(|gpu| gpu.paths.note_importer(region, reader));
            memory.export().map_or_else(|error| refused("ipc", error), Access::Ipc)
        }
        Protocol::Read => {
            let region = memory.place().region;
            state.pin(provider, region);
            let exposed =
                state.machine.transfers.connection(reader).and_then(|(connection, context)| {
                    connection.check_reaches_gpu(context)?;
                    context.providers.register(provider, region)?;
                    connection.expose(context, region)
                });
            exposed.map_or_else(|error| refused("gpudirect", error), |()| Access::Exposed)
        }
        _ => Access::Neither("only shm and verbs can reach a GPU's memory".into()),
    }
}
