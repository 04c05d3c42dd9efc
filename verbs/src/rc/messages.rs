//! SENDs: their framing, and the credits that keep a receive posted for each.
//!
//! A SEND's immediate data says what it holds and returns credits. One that holds nothing costs no
//! credit. It goes only when half a window is owed, so at most two can be unread, and the window
//! is two less than the receives that are posted.

use serde::{Deserialize, Serialize};
use tensorlane_base::{Result, ensure, error};

use super::Hardware;
use super::connection::{Connection, Stage};
use super::device::RemoteKey;
use super::rail::Work;

/// The most regions that a peer may have exposed at once.
const MAX_WINDOWS: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Message,
    Control,
    Credits,
}

#[derive(Serialize, Deserialize)]
pub enum Control {
    Expose(u64, Window),
    Retire(u64),
}

/// A region of the peer's, with a key for each rail.
#[derive(Serialize, Deserialize)]
pub struct Window {
    pub len: usize,
    pub keys: Vec<RemoteKey>,
}

/// The credits that go with this many posted receives.
pub fn window(receives: usize) -> usize {
    receives - 2
}

impl Connection {
    /// Says false, having sent nothing, if there is no room.
    #[inline]
    pub fn send(&mut self, hardware: &mut Hardware, kind: Kind, body: &[u8]) -> Result<bool> {
        let Stage::Ready { primary } = self.stage else { return Ok(false) };
        let rail = &mut self.rails[primary];
        let device = &mut hardware.devices[rail.device];
        let staged = body.len() > device.port().inline;
        let cost = usize::from(kind != Kind::Credits);
        if self.credits < cost || !rail.can_send(staged) {
            return Ok(false);
        }
        self.credits -= cost;
        let immediate = (kind as u32) << 8 | std::mem::take(&mut self.owed) as u32;
        let ticket = rail.enter(Work::Send { staged }, hardware.closing);
        hardware.counters.sends += 1;
        hardware.counters.credit_sends += u64::from(kind == Kind::Credits);
        device.send(self.peer, ticket, immediate, body).map(|()| true)
    }

    pub fn send_control(&mut self, hardware: &mut Hardware, control: &Control) -> Result<bool> {
        let body = postcard::to_stdvec(control).expect("a control frame serialises");
        self.send(hardware, Kind::Control, &body)
    }

    /// Sends what the protocol itself owes the peer, as far as there is room.
    #[inline]
    pub fn send_dues(&mut self, hardware: &mut Hardware) -> Result<()> {
        while let Some(&region) = self.retired.last() {
            if !self.send_control(hardware, &Control::Retire(region))? {
                break;
            }
            self.retired.pop();
        }
        if 2 * self.owed >= self.our_window {
            self.send(hardware, Kind::Credits, &[])?;
        }
        Ok(())
    }

    /// Takes in a SEND, and says whether its body is a message for the caller.
    #[inline]
    pub fn receive(&mut self, immediate: u32, body: &[u8]) -> Result<bool> {
        let kinds = [Kind::Message, Kind::Control, Kind::Credits];
        let kind = *kinds.get(immediate as usize >> 8).ok_or_else(malformed)?;
        self.credits += immediate as usize & 0xff;
        self.owed += usize::from(kind != Kind::Credits);
        let honest = self.credits <= self.their_window && self.owed <= self.our_window;
        ensure!(honest, Internal, "it has miscounted its credits");
        if kind == Kind::Control {
            self.obey(postcard::from_bytes(body).map_err(|_| malformed())?)?;
        }
        Ok(kind == Kind::Message)
    }

    fn obey(&mut self, control: Control) -> Result<()> {
        match control {
            Control::Retire(region) => drop(self.windows.remove(&region)),
            Control::Expose(region, window) => {
                let fits = |key: &RemoteKey| key.address.checked_add(window.len as u64).is_some();
                if window.keys.len() != self.rails.len() || !window.keys.iter().all(fits) {
                    return Err(malformed());
                }
                let room = self.windows.len() < MAX_WINDOWS;
                ensure!(room, ResourceExhausted, "it has exposed over {MAX_WINDOWS} regions");
                self.windows.insert(region, window);
            }
        }
        Ok(())
    }
}

fn malformed() -> tensorlane_base::Error {
    error!(Internal, "it sent a malformed frame")
}
