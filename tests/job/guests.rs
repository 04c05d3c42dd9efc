//! Ranks in separate guests, for what only the kernel's driver can show.

use crate::harness::*;

/// F16.
#[test]
fn a_device_that_cannot_make_queues_is_skipped_with_the_reason() {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).alone().define(|| {
        shell(&format!(
            "cd /sys/fs/cgroup; echo +rdma >cgroup.subtree_control; mkdir job
             echo 'rxe0 hca_object=2' >job/rdma.max; echo {} >job/cgroup.procs",
            std::process::id()
        ));
        let world = World::join()?;
        let other = 1 - world.rank();
        let reason = world.route(other)?.reason;
        assert!(
            reason.contains("rxe1:1 to") && reason.contains("rxe0 is skipped: cannot make"),
            "{reason}"
        );
        world.send(other, "x", pattern(&world, 0, MIB))?;
        assert_pattern(&world.recv(other, "x")?, 0, MIB);
        world.close()
    });
    let mut network = Network::new();
    job.on(&[&network.guest(2), &network.guest(2)]).spawn_all().finish();
}
