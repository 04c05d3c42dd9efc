//! GPUDirect. The double's memory is the kind that a NIC can pin, or else the kind that it cannot.

use tensorlane::GpuPath;

use super::transfers::{check_every_way, check_stream_order};
use super::*;

fn job(double: &str) -> Option<Job> {
    (has_rdma() && has_double())
        .then(|| with_gpus(2).over(Transport::Verbs).with("CUDA_DOUBLE", double))
}

#[test]
fn nics_read_memory_that_they_can_register() {
    let Some(job) = job("peer-memory") else { return };
    job.run(|world| {
        check_every_way(&world, &[1, MIB + 1], GpuPath::GpuDirect, "it works")?;
        check_stream_order(world)
    });
}

#[test]
fn nics_read_parts_of_a_published_set() {
    let Some(job) = job("peer-memory") else { return };
    job.run(super::published::read_every_way);
}

#[test]
fn memory_that_either_end_cannot_register_is_staged() {
    let Some(job) = job("") else { return };
    let why = "not gpudirect, because on rank 0";
    let mut job = job.define(|| check_every_way(&World::join()?, &[MIB + 1], GpuPath::Staged, why));
    job.spawn(0);
    job.set("CUDA_DOUBLE", "peer-memory");
    job.spawn(1);
    job.finish();
}
