//! Which GPU a rank takes. The double has two.

use super::*;

/// The ordinal and the address that a lone rank gets, if it makes a context current before or after joining.
fn check(job: Job, (before, after): (Option<usize>, Option<usize>), ordinal: usize) {
    let main = move || {
        let _user = before.map(|it| User::on(it, 0));
        let world = World::join()?;
        let _user = after.map(|it| User::on(it, 0));
        assert_eq!(world.gpu()?.ordinal(), ordinal);
        let address = format!("0000:0{}:00.0", ordinal + 1);
        assert!(after.is_some() || world.locality(0)?.gpu == Some(address));
        Ok(())
    };
    if has_double() {
        job.define(main).spawn_all().finish();
    }
}

#[test]
fn local_rank_picks_it_and_wraps_around() {
    check(with_gpus(1).with("LOCAL_RANK", 3), (None, None), 1);
}

#[test]
fn the_current_context_comes_before_local_rank() {
    check(with_gpus(1).with("LOCAL_RANK", 0), (Some(1), None), 1);
}

#[test]
fn a_context_that_is_made_current_after_joining_counts_too() {
    check(with_gpus(1).with("LOCAL_RANK", 0), (None, Some(1)), 1);
}

#[test]
fn the_setting_comes_first() {
    check(with_gpus(1).with("TENSORLANE_GPU", 1), (Some(0), None), 1);
}

#[test]
fn a_setting_past_the_last_gpu_is_an_error() {
    with_gpus(1).with("TENSORLANE_GPU", 99).run(|world| {
        fails(world.gpu(), ErrorKind::FailedPrecondition, "there is no GPU 99");
        Ok(())
    });
}
