//! Handing the machine's jobs to the threads that run them.

use super::gpu;
use super::handle::Endpoint;
use crate::job::Job;
use crate::machine::Machine;
use crate::protocol::staged;

/// It is called under the lock, and returns at once unless no thread can be started.
pub fn dispatch(endpoint: Endpoint, job: Job, machine: &mut Machine) {
    let shared = endpoint.0.clone();
    let threads = &shared.threads;
    match job {
        Job::Callback(callback) => threads.callbacks.push(callback),
        Job::Wake(waker) => threads.wakers.push(|| waker.wake()),
        Job::Unpin(pins) => threads.disposal.push(|| drop(pins)),
        Job::Provider(task) => threads.connecting.push_or_run(task),
        Job::Memory(job) => match threads.memory.start() {
            Ok(()) => threads.memory.push(move || {
                let done = job.run();
                endpoint.0.engine.lock().machine.handle_memory_done(done);
            }),
            // Holding up other calls is better than never ending.
            Err(_) => machine.handle_memory_done(job.run()),
        },
        Job::ReadGpu(read) => match threads.gpu_reads.start() {
            Ok(()) => threads.gpu_reads.push(move || gpu::run_staged_read(endpoint, read)),
            Err(error) => machine.handle_staged_read(read, Err(error)),
        },
        Job::UnmapGpu(request) => threads.memory.push(move || gpu::unmap(&endpoint, request)),
        Job::ServeGpu(request) => match threads.gpu_answers.start() {
            Ok(()) => {
                threads.staging_requests.lock().push(request);
                threads.gpu_answers.push(move || gpu::answer_requests(&endpoint));
            }
            Err(error) => {
                staged::answer(&mut machine.transfers, request.reader, request.token, Err(error))
            }
        },
    }
}
