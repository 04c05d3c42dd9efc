//! Sends.

use std::ffi::c_int;

use tensorlane::Result;
use tensorlane::binding::Sharing;

use crate::arguments::{Text, place_for, rank_in};
use crate::array::{elements, elements_in, tl_array};
use crate::pending::{Transfer, start, tl_pending};
use crate::status::{call, tl_status};
use crate::world::{WORLDS, tl_world};

/// Sends an array to rank `to` under a name of up to 1024 bytes. It does not wait for the receiver, and the array
/// may be written again when it returns. Arrays that one rank sends another under one name arrive in order.
#[unsafe(no_mangle)]
pub extern "C" fn tl_send(
    world: *mut tl_world,
    to: c_int,
    name: Text,
    array: Option<&tl_array>,
) -> tl_status {
    call("tl_send", || {
        let world = WORLDS.get("world", world)?;
        let to = rank_in(&world, "to", to)?;
        let name = name.get("name")?;
        world.send_array(to, name, elements_in(&mut None, "array", array)?, Sharing::Copy)
    })
}

fn start_send(
    world: *mut tl_world,
    (to, name): (c_int, Text),
    array: Option<&tl_array>,
    sharing: Sharing,
    pending: Option<&mut *mut tl_pending>,
) -> Result<()> {
    let pending = place_for("pending", pending)?;
    let world = WORLDS.get("world", world)?;
    let to = rank_in(&world, "to", to)?;
    let request =
        world.start_send_array(to, name.get("name")?, &elements("array", array)?, sharing)?;
    start(Transfer::Send(request), world.wait_options(), pending)
}

/// As tl_send, with a pending call that ends once the receiver has the array. One of up to 1 KiB ends at once.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_send(
    world: *mut tl_world,
    to: c_int,
    name: Text,
    array: Option<&tl_array>,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    call("tl_start_send", || start_send(world, (to, name), array, Sharing::Copy, pending))
}

/// As tl_start_send, but the receiver reads a contiguous array in registered memory where it is, with no copy at
/// this end. Do not write to the array until the pending call has succeeded. Any other array is copied.
#[unsafe(no_mangle)]
pub extern "C" fn tl_start_send_in_place(
    world: *mut tl_world,
    to: c_int,
    name: Text,
    array: Option<&tl_array>,
    pending: Option<&mut *mut tl_pending>,
) -> tl_status {
    call("tl_start_send_in_place", || {
        start_send(world, (to, name), array, Sharing::InPlace, pending)
    })
}
