//! The messages that travel over the cluster's link.

use serde::{Deserialize, Serialize};
use tensorlane_base::Report;
use tensorlane_cluster::coordination;
use tensorlane_transport::Family;

#[derive(Debug, Serialize, Deserialize)]
pub enum Signal {
    Handshake(Round, Handshake),
    Coordination(coordination::Message),
    /// The sender has ended the connection, for this reason.
    Dropped(Report),
}

/// Numbers a pair's negotiations. An end that hears of a later one than its own joins that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Round {
    /// Counts up when an end has no wire, which makes the other give up its own.
    pub repair: u32,
    /// Counts up when the lower rank tries for a better wire. Both keep the present one meanwhile.
    pub upgrade: u32,
}

/// The steps of choosing a provider.
#[derive(Debug, Serialize, Deserialize)]
pub enum Handshake {
    /// The sender has opened its end, at this address.
    Address(Family, Vec<u8>),
    /// The sender has joined its end to the receiver's.
    Listening(Family),
    /// From one end's provider to the other's, at any time in the life of a wire.
    Provider(Family, Vec<u8>),
    /// The connection works from the sender's end.
    Connected(Family),
    Refused(Family, Refusal),
    /// The sender has passed over RDMA, though its host has a device.
    HasDevice,
    /// The sender has no provider left, with the limit of its process that refused the last, if one did.
    Exhausted(Option<Report>),
}

/// Why a provider does not connect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub why: String,
    /// The cause is the network's, and may pass.
    pub may_pass: bool,
}
