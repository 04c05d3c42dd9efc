//! The messages that travel over the cluster's link.

use serde::{Deserialize, Serialize};
use tensorlane_base::Report;
use tensorlane_cluster::coordination;
use tensorlane_transport::Family;

#[derive(Debug, Serialize, Deserialize)]
pub enum Signal {
    Handshake(Handshake),
    Coordination(coordination::Message),
    /// The sender has ended the connection, for this reason.
    Dropped(Report),
}

/// The steps of choosing a provider.
#[derive(Debug, Serialize, Deserialize)]
pub enum Handshake {
    /// The sender has opened its end, at this address.
    Address(Family, Vec<u8>),
    /// The sender has joined its end to the receiver's.
    Listening(Family),
    /// The connection works from the sender's end.
    Connected(Family),
    Refused(Family, String),
    /// The sender has passed over RDMA, though its host has a device.
    HasDevice,
    /// The sender has no provider left, with the limit of its process that refused the last, if one did.
    Exhausted(Option<Report>),
}
