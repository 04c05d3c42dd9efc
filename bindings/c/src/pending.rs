//! Pending calls: waiting for one or several, and callbacks.

use std::ffi::c_void;
use std::ptr;

use tensorlane::binding::{Completion, Request, Results, WaitOptions, wait_on};
use tensorlane::{Envelope, Result, Tensor};
use tensorlane_base::{Context, ensure};

use crate::arguments::{duration, give, list, list_mut, required};
use crate::envelope::{enclose, tl_envelope};
use crate::handles::{Kind, Table};
use crate::outputs::Outputs;
use crate::status::{call, tl_status};

/// A send, a receive or a collective that goes on while the program does something else.
pub struct tl_pending;

/// Is told how a pending call ended. tl_error_message explains a failure, and `envelope` is as tl_wait gives it.
pub type tl_callback = Option<
    unsafe extern "C" fn(status: tl_status, envelope: *const tl_envelope, context: *mut c_void),
>;

pub enum Transfer {
    Send(Request<()>),
    /// A receive into an array.
    Fill(Request<Envelope>),
    /// A receive into a new tensor.
    Receive(Request<(usize, Tensor)>),
    Collective(Request<Results>, Box<Outputs>),
}

/// Evaluates `$action` on the request of any transfer.
macro_rules! on_request {
    ($transfer:expr, $request:ident => $action:expr) => {
        match $transfer {
            Transfer::Send($request) => $action,
            Transfer::Fill($request) => $action,
            Transfer::Receive($request) => $action,
            Transfer::Collective($request, _) => $action,
        }
    };
}

struct Pending {
    transfer: Transfer,
    wait_options: WaitOptions,
}

static PENDINGS: Table<tl_pending, Pending> = Table::new(Kind::Pending);

#[inline]
pub fn start(transfer: Transfer, options: &WaitOptions, place: &mut *mut tl_pending) -> Result<()> {
    let pending = Pending { transfer, wait_options: options.clone() };
    PENDINGS.insert(pending).map(|handle| *place = handle)
}

impl Pending {
    fn completion(&self) -> &Completion {
        on_request!(&self.transfer, request => request.completion())
    }

    fn makes_tensor(&self) -> bool {
        match &self.transfer {
            Transfer::Collective(_, outputs) => outputs.makes_tensor,
            transfer => matches!(transfer, Transfer::Receive(_)),
        }
    }

    /// Waits for the result. If the wait ends first, a receive is given up and a collective fails.
    #[inline]
    fn conclude(&mut self, envelope: Option<&mut tl_envelope>) -> Result<()> {
        let wait = self.wait_options.start();
        let made = match &mut self.transfer {
            Transfer::Send(request) => request.conclude(wait).map(|()| None)?,
            Transfer::Fill(request) => {
                return request.conclude(wait).map(|found| give(envelope, || (&found).into()));
            }
            Transfer::Receive(request) => {
                let (source, tensor) = request.conclude(wait)?;
                Some(enclose(Some(source), tensor)?)
            }
            Transfer::Collective(request, outputs) => {
                outputs.fill(request.conclude(wait)?)?.map(|it| enclose(None, it)).transpose()?
            }
        };
        give(envelope, || made.unwrap_or_else(tl_envelope::empty));
        Ok(())
    }
}

/// Frees the handle and sets it to NULL, unless `check` fails, and gives what it stood for.
#[inline]
fn take(
    argument: &str,
    place: &mut *mut tl_pending,
    check: impl FnOnce(&Pending) -> Result<()>,
) -> Result<Pending> {
    let mut slot = PENDINGS.claim(argument, *place)?;
    check(slot.as_ref().expect("it is live"))?;
    let pending = slot.take().expect("it is live");
    drop(slot);
    PENDINGS.recycle(*place);
    *place = ptr::null_mut();
    Ok(pending)
}

fn check_envelope(pending: &Pending, has_envelope: bool) -> Result<()> {
    ensure!(
        has_envelope || !pending.makes_tensor(),
        InvalidArgument,
        "the call makes a tensor, so its envelope cannot be NULL"
    );
    Ok(())
}

/// The completion and the wait options of each handle that is not NULL, with its index.
fn watched(pendings: &[*mut tl_pending]) -> Result<Vec<(usize, Completion, WaitOptions)>> {
    let watch = |(index, &handle): (usize, &*mut tl_pending)| {
        let pending = PENDINGS.get("it", handle).context(|| format!("pendings[{index}]"))?;
        Ok((index, pending.completion().clone(), pending.wait_options.clone()))
    };
    pendings.iter().enumerate().filter(|(_, handle)| !handle.is_null()).map(watch).collect()
}

fn wait_any(
    pendings: &[*mut tl_pending],
    seconds: Option<f64>,
    index: Option<&mut usize>,
) -> Result<()> {
    let index = required("index", index)?;
    let watched = watched(pendings)?;
    ensure!(!watched.is_empty(), InvalidArgument, "pendings has only NULL, so none can end");
    let waits =
        Vec::from_iter(watched.iter().map(|(_, completion, options)| (completion, options)));
    *index = watched[wait_on(&waits, seconds.map(duration).transpose()?, Completion::wait_any)?].0;
    Ok(())
}

/// Waits for a pending call, frees it and sets `*pending` to NULL. If the timeout or the cancellation of the handle
/// that started it ends the wait, a receive has consumed nothing and a collective fails its group. `envelope` may be
/// NULL, unless the call makes a tensor.
#[unsafe(no_mangle)]
pub extern "C" fn tl_wait(
    pending: Option<&mut *mut tl_pending>,
    envelope: Option<&mut tl_envelope>,
) -> tl_status {
    call("tl_wait", || {
        let check = |it: &Pending| check_envelope(it, envelope.is_some());
        take("*pending", required("pending", pending)?, check)?.conclude(envelope)
    })
}

/// Says whether tl_wait would return at once.
#[unsafe(no_mangle)]
pub extern "C" fn tl_is_ready(pending: *const tl_pending, ready: Option<&mut bool>) -> tl_status {
    call("tl_is_ready", || {
        let pending = PENDINGS.get("pending", pending)?;
        *required("ready", ready)? = on_request!(&pending.transfer, request => request.is_ready());
        Ok(())
    })
}

/// Sleeps until one of `count` pending calls has ended, well or not, and gives the index of the one that ended first.
/// Call tl_wait on that for its result. Handles that are NULL are skipped, and the calls may be of different
/// worlds. The shortest timeout of their handles ends the wait, and the calls then go on.
#[unsafe(no_mangle)]
pub extern "C" fn tl_wait_any(
    count: usize,
    pendings: *const *mut tl_pending,
    index: Option<&mut usize>,
) -> tl_status {
    // SAFETY: C's contract.
    call("tl_wait_any", || wait_any(unsafe { list("pendings", pendings, count) }?, None, index))
}

/// As tl_wait_any, but it fails with TL_DEADLINE_EXCEEDED after `seconds`. All the calls then go on.
#[unsafe(no_mangle)]
pub extern "C" fn tl_wait_any_timeout(
    count: usize,
    pendings: *const *mut tl_pending,
    seconds: f64,
    index: Option<&mut usize>,
) -> tl_status {
    call("tl_wait_any_timeout", || {
        // SAFETY: C's contract.
        wait_any(unsafe { list("pendings", pendings, count) }?, Some(seconds), index)
    })
}

/// Sleeps until all have ended, and then does tl_wait on each that is not NULL. `envelopes` has room for `count`,
/// or is NULL. It fails as soon as one call does, or as tl_wait_any would. Only a call that has been freed, and set
/// to NULL, has then ended, and the others go on.
#[unsafe(no_mangle)]
pub extern "C" fn tl_wait_all(
    count: usize,
    pendings: *mut *mut tl_pending,
    envelopes: *mut tl_envelope,
) -> tl_status {
    call("tl_wait_all", || {
        // SAFETY: C's contract.
        let pendings = unsafe { list_mut("pendings", pendings, count) }?;
        let room = if envelopes.is_null() { 0 } else { count };
        // SAFETY: C's contract.
        let envelopes = unsafe { list_mut("envelopes", envelopes, room) }?;
        envelopes.fill_with(tl_envelope::empty);
        let watched = watched(pendings)?;
        if watched.is_empty() {
            return Ok(());
        }
        for &(index, ..) in &watched {
            check_envelope(&*PENDINGS.get("pending", pendings[index])?, room > 0)?;
        }
        let waits = Vec::from_iter(watched.iter().map(|(_, ended, options)| (ended, options)));
        let failed = wait_on(&waits, None, Completion::wait_all)?;
        for &(index, ..) in failed.map(|it| &watched[it]).into_iter().chain(&watched) {
            let ended = take("it", &mut pendings[index], |_| Ok(()));
            let ended = ended.and_then(|mut it| it.conclude(envelopes.get_mut(index)));
            ended.context(|| format!("pendings[{index}]"))?;
        }
        Ok(())
    })
}

/// C's pointer for its callback.
struct CallbackContext(*mut c_void);

// SAFETY: the header says that the callback runs on another thread.
unsafe impl Send for CallbackContext {}

/// Has `callback` run when the call ends, with no call on the program's part, and frees the handle. It runs on the
/// world's thread for callbacks, where it may make calls. `context` may be NULL. No timeout applies: the call goes on
/// until it ends, its peer is lost or the world closes.
#[unsafe(no_mangle)]
pub extern "C" fn tl_on_completion(
    pending: Option<&mut *mut tl_pending>,
    callback: tl_callback,
    context: *mut c_void,
) -> tl_status {
    call("tl_on_completion", || {
        let callback = required("callback", callback)?;
        let context = CallbackContext(context);
        let mut pending = take("*pending", required("pending", pending)?, |_| Ok(()))?;
        pending.wait_options = WaitOptions::default();
        pending.completion().clone().on_end(move || {
            let context = context;
            let mut envelope = tl_envelope::empty();
            let status = call("tl_on_completion", || pending.conclude(Some(&mut envelope)));
            // The caller's arrays are its own again before it is told.
            drop(pending);
            // SAFETY: it is C's function for this, and the envelope outlasts the call.
            unsafe { callback(status, &envelope, context.0) };
        })
    })
}

/// Frees a pending call without its result. A receive is cancelled, and has consumed nothing. A send goes on. A
/// collective is waited for, since the other members depend on it.
#[unsafe(no_mangle)]
pub extern "C" fn tl_pending_free(mut pending: *mut tl_pending) -> tl_status {
    call("tl_pending_free", || {
        if pending.is_null() {
            return Ok(());
        }
        let Pending { transfer, wait_options } = take("pending", &mut pending, |_| Ok(()))?;
        let Transfer::Collective(mut request, _) = transfer else { return Ok(()) };
        request.conclude(wait_options.start()).map(drop)
    })
}
