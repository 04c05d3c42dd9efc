//! How the processes of a host share one GID, as they would a NIC's.
//!
//! Each takes a slot, which gives it a UDP port and ranges of queue pair numbers and of connection
//! ids. So a packet's own numbers say which process it is for.

use std::ops::Range;

/// Below the ports that Linux hands out, and those from which NICs send.
const FIRST_PORT: u16 = 20_480;
/// The last of 1024 would have the QPN that is reserved for multicast.
const COUNT: u16 = 1023;
const QPN_BITS: u32 = 13;
const CONNECTION_BITS: u32 = 22;
/// Every slot's QPNs have this bit, which those of the kernel's rxe lack.
const QPN_MARK: u32 = 1 << 23;

/// The most queue pairs in one process.
pub const MAX_QUEUE_PAIRS: usize = 1 << QPN_BITS;

/// A random number of `range`. A generator's state would be inherited by forked children, which
/// would then all pick the same.
pub fn random_in(range: Range<u32>) -> u32 {
    let random = getrandom::u32().unwrap_or_else(|_| std::process::id());
    range.start + random % (range.end - range.start)
}

/// One process's share of the host's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(u16);

impl Slot {
    /// All of them, from a random one, so that a new process does not get an old one's packets.
    pub fn all() -> impl Iterator<Item = Self> {
        let start = random_in(0..COUNT.into()) as u16;
        (0..COUNT).map(move |step| Self((start + step) % COUNT))
    }

    #[inline]
    fn numbered(number: u32) -> Option<Self> {
        (number < COUNT.into()).then_some(Self(number as u16))
    }

    #[inline]
    pub fn of_port(port: u16) -> Option<Self> {
        Self::numbered(port.checked_sub(FIRST_PORT)?.into())
    }

    #[inline]
    pub fn of_qpn(qpn: u32) -> Option<Self> {
        Self::numbered(qpn.checked_sub(QPN_MARK)? >> QPN_BITS)
    }

    pub fn of_connection(id: u32) -> Option<Self> {
        Self::numbered((id >> CONNECTION_BITS).checked_sub(1)?)
    }

    #[inline]
    pub fn port(self) -> u16 {
        FIRST_PORT + self.0
    }

    pub fn qpns(self) -> Range<u32> {
        let first = QPN_MARK | u32::from(self.0) << QPN_BITS;
        first..first + (1 << QPN_BITS)
    }

    pub fn connections(self) -> Range<u32> {
        let first = (u32::from(self.0) + 1) << CONNECTION_BITS;
        first..first + ((1 << CONNECTION_BITS) - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_a_slots_numbers_leads_back_to_it() {
        for slot in Slot::all() {
            assert_eq!(Slot::of_port(slot.port()), Some(slot));
            for qpn in [slot.qpns().start, slot.qpns().end - 1] {
                assert!(Slot::of_qpn(qpn) == Some(slot) && qpn < 0xff_ffff);
            }
            for id in [slot.connections().start, slot.connections().end - 1] {
                assert_eq!(Slot::of_connection(id), Some(slot));
            }
        }
        assert_eq!([Slot::of_qpn(17), Slot::of_port(4791), Slot::of_connection(0)], [None; 3]);
    }
}
