//! The benchmark of one-sided reads. After the timed ones, a fresh pattern is published and read.

use tensorlane::{Part, Result, Tensor, TensorMut, Version};
use tensorlane_base::Rank;

use super::case::{Case, Pace, Timing};
use super::heap;
use super::side::{NAME, filled};
use super::transfers::LAST;
use crate::bench::kinds::Mode;
use crate::bench::plan::Limits;
use crate::job::Device;
use crate::payload::Payload::{self, Stamp};

/// Only readers have a timing.
pub fn run(case: Case<'_>) -> Result<Option<Timing>> {
    let once = Limits { samples: Some(1), warmup: Some(0), budget: None };
    let timing = publish_and_read(case, Stamp(0x0807_0605_0403_0201), true)?;
    publish_and_read(Case { limits: once, ..case }, LAST, false).map(|_| timing)
}

fn publish_and_read(case: Case<'_>, payload: Payload, is_timed: bool) -> Result<Option<Timing>> {
    let Case { world, plan, team, .. } = case;
    let owner = team.targets(world.rank(), plan.bidirectional).pop();
    let reader = team.sources(world.rank(), plan.bidirectional).pop();
    if let Some(reader) = reader {
        let tensor = filled(world, case.bytes, payload)?;
        match (plan.device, plan.window) {
            (Device::Gpu, _) => {
                let gpu = world.gpu()?;
                gpu.publish_set(NAME, 1, [(NAME, gpu.upload(&tensor)?)])?;
            }
            (_, Some(_)) => world.publish_set(NAME, 1, [(NAME, tensor)])?,
            (_, None) => world.publish(NAME, tensor)?,
        }
        world.send(reader, "published", Tensor::scalar(true))?;
    }
    let read = |owner| {
        world.recv(owner, "published")?;
        let pace = match plan.window {
            _ if !is_timed => Pace::exactly(1),
            Some(window) => Pace::exactly(window),
            None if plan.device == Device::Gpu => Pace::exactly(1),
            None => case.together(1),
        };
        let timing = match (plan.device, plan.window) {
            (Device::Gpu, _) => read_to_gpu(case, pace, owner, payload)?,
            (_, Some(_)) => read_at_once(case, pace, owner, payload)?,
            (_, None) => read_in_turn(case, pace, owner, payload)?,
        };
        world.send(owner, "read", Tensor::scalar(true)).map(|()| timing)
    };
    let timing = owner.map(read).transpose()?;
    if let Some(reader) = reader {
        world.recv(reader, "read")?;
        world.withdraw(NAME)?;
    }
    Ok(timing)
}

/// A read has no form for a slice, so `foreign` registers its vector once.
fn destination(case: Case<'_>) -> Result<TensorMut<u8>> {
    match case.plan.mode {
        Mode::Foreign => {
            case.world.register([case.bytes], heap::zeros::<u8>(case.plan, case.bytes)?)
        }
        _ => case.world.zeros([case.bytes]),
    }
}

fn read_in_turn(case: Case<'_>, pace: Pace, owner: Rank, payload: Payload) -> Result<Timing> {
    let mut tensor = destination(case)?;
    let published = case.world.open(owner, NAME)?;
    let touch = case.plan.touch;
    let timing = case.time(pace, |_, reads| {
        (0..reads).try_for_each(|_| {
            published.read_into(&mut tensor)?;
            if touch { payload.check(tensor.as_slice()) } else { Ok(()) }
        })
    })?;
    payload.check(tensor.as_slice()).map(|()| timing)
}

/// The reads of one call on a set overlap.
fn read_at_once(case: Case<'_>, pace: Pace, owner: Rank, payload: Payload) -> Result<Timing> {
    let mut tensors =
        (0..pace.operations).map(|_| destination(case)).collect::<Result<Vec<_>>>()?;
    let set = case.world.open_set(owner, NAME, Version::Exactly(1))?;
    let check = |all: &[TensorMut<u8>]| all.iter().try_for_each(|it| payload.check(it.as_slice()));
    let timing = case.time(pace, |_, _| {
        set.read_into(tensors.iter_mut().map(|into| (NAME, Part::all(), into)))?;
        if case.plan.touch { check(&tensors) } else { Ok(()) }
    })?;
    check(&tensors).map(|()| timing)
}

fn read_to_gpu(case: Case<'_>, pace: Pace, owner: Rank, payload: Payload) -> Result<Timing> {
    let gpu = case.world.gpu()?;
    let set = case.world.open_set(owner, NAME, Version::Exactly(1))?;
    let mut tensors = Vec::new();
    let timing = case.time(pace, |_, reads| {
        tensors.clear();
        gpu.read(&set, (0..reads).map(|_| (NAME, Part::all()))).map(|read| tensors = read)
    })?;
    tensors.iter().try_for_each(|it| payload.check(gpu.download(it)?.as_slice()?))?;
    Ok(timing)
}
