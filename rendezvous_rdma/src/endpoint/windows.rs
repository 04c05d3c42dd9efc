//! Receiving a large offer into an array in which no read can land. It is read through a few small buffers, and
//! each is copied out while the next are on the wire.

use tensorlane_base::{ErrorKind, Result, Wait};
use tensorlane_memory_registry::HostArrayMut;

use super::fetch::Target;
use super::handle::Endpoint;
use super::lease::{Hold, Lease, LeasedBytes};
use crate::key::Key;
use crate::parcel::{Header, RemoteOffer};
use crate::publish::part::Part;
use crate::request::{Outcome, Owner, Receipt, Want};

impl Endpoint {
    /// Reads and releases an offer that the receive under `key` holds. On an error the next receive gets it.
    pub(super) fn read_in_windows(
        &self,
        (key, receipt): (Key<'_>, Receipt),
        header: Header,
        remote: RemoteOffer,
        array: HostArrayMut<'_>,
        wait: Wait<'_>,
    ) -> Result<()> {
        let read = Hold::again(self, remote).and_then(|hold| {
            let bytes = LeasedBytes::Remote(hold.into(), remote.offer.span);
            let key = (&Key::user(receipt.source, key.name)).into();
            let lease = Lease { endpoint: self.clone(), key, header: header.clone(), bytes };
            self.fetch(&mut [(lease.select(&Part::default(), None)?, Target::Array(array))], wait)
        });
        let Ok(mut state) = self.lock() else { return read };
        let Err(error) = &read else {
            state.machine.transfers.end_lease(&remote);
            return read;
        };
        let mut receiver = state.machine.receiver();
        receiver.give_back(key, receipt, Outcome::Leased(header, remote));
        // A caller that polls with a short timeout would start over for ever, so it is read whole meanwhile.
        if error.kind() == ErrorKind::DeadlineExceeded {
            let key = Key { peer: receipt.source, ..key };
            let id = receiver.post(key, Want::Copy, Owner::Caller);
            receiver.abandon(key, id);
        }
        read
    }
}
