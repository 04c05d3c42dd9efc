//! The ways to lose a peer, and the error for each.

use tensorlane_base::settings::{PEER_TIMEOUT, show_bytes};
use tensorlane_base::{Error, Rank, Report, error};

use super::context::Context;

/// The most bytes that are kept for one peer, to be sent again.
pub const MAX_UNACKNOWLEDGED: usize = 64 << 20;

#[derive(Debug)]
pub enum Loss {
    /// The peer timeout has passed. This holds why the last connection failed, if one did.
    Silence(Option<Error>),
    /// Its process has ended, as this error showed.
    Death(Error),
    /// It said goodbye.
    Goodbye(Option<Report>),
    /// This rank has no descriptor for a first connection to it.
    Shortage(Error),
    /// It has another secret or another protocol.
    Fault(Error),
    /// It sent a frame that makes no sense.
    Protocol,
    /// Too much awaits its acknowledgement.
    Overflow,
    /// This rank is leaving, and can do no more to have its goodbye heard.
    Parted,
}

impl Loss {
    /// `unreached` is the advice for a rank that we dialled and never heard from.
    pub fn explain(self, rank: Rank, unreached: Option<String>, context: &Context) -> Error {
        match (self, unreached) {
            (Self::Silence(failure), unreached) => {
                let timeout = context.timing.peer_timeout;
                let failure = failure.map(|it| format!(", and connecting to it failed: {it}"));
                let failure = failure.unwrap_or_default();
                let hint = unreached.unwrap_or("is it stopped or cut off?".into());
                error!(
                    Unavailable,
                    "rank {rank} was silent for {timeout:?} ({PEER_TIMEOUT}){failure}; {hint}"
                )
            }
            (Self::Death(cause), None) => {
                error!(Unavailable, "rank {rank} died or exited: {cause}")
            }
            (Self::Death(cause), Some(hint)) => {
                error!(Unavailable, "rank {rank} died or exited, or is cut off: {cause}; {hint}")
            }
            (Self::Goodbye(None), _) => error!(Unavailable, "rank {rank} has left the job"),
            (Self::Goodbye(Some(report)), _) => {
                error!(Unavailable, "rank {rank} gave up: {}", Error::from(report))
            }
            (Self::Shortage(cause), _) => {
                let what = format!("{} cannot connect to rank {rank}", context.who());
                cause.context(what).caused_by(context.rank)
            }
            (Self::Fault(cause), _) => cause.context(format_args!("cannot talk to rank {rank}")),
            (Self::Protocol, _) => error!(Internal, "rank {rank} broke the protocol"),
            (Self::Overflow, _) => error!(
                ResourceExhausted,
                "rank {rank} has not acknowledged {} of messages from rank {}, which keeps no \
                 more; is it stopped or cut off?",
                show_bytes(MAX_UNACKNOWLEDGED),
                context.rank
            ),
            (Self::Parted, _) => error!(Unavailable, "rank {} has left the job", context.rank),
        }
    }
}
