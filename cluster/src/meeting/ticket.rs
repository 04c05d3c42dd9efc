//! The ticket with which a process attaches to a running job: where rank 0 listens, and a secret.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use sha2::{Digest, Sha256};
use tensorlane_base::settings::{MAX_RANKS, Secret};
use tensorlane_base::{Error, Result, bail, ensure, error};

use super::invitation::{Host, Invitation, MAX_LEN};
use super::routes::Routes;
use super::supplied::loopback_id;
use crate::frame::Door;
use crate::keyring::{TicketId, ticket_secret};

const PREFIX: &str = "tensorlane-ticket";
const LOOPBACK_ONLY: &str = "loopback-only";
const ANY_HOST: &str = "any-host";

/// What lets a process attach to a running job. Its text is one line with no spaces or quotes, and holds
/// a secret: whoever reads it can attach.
#[derive(Clone)]
pub struct Ticket {
    door: Door,
    secret: Secret,
}

fn checksum(text: &str) -> String {
    format!("{:.8x}", Sha256::digest(text))
}

/// The same for two processes that reach each other on loopback.
pub fn network_id() -> u64 {
    loopback_id().and_then(|it| it.first_chunk().copied()).map_or(0, u64::from_le_bytes)
}

impl Ticket {
    pub(crate) fn new(door: Door, job: &Secret) -> Self {
        Self { secret: ticket_secret(job, door.ticket), door }
    }

    /// Whether only processes on the job's own host can use it, because the job listens only on loopback.
    pub fn is_loopback_only(&self) -> bool {
        self.door.addresses.iter().all(IpAddr::is_loopback)
    }

    /// Whether it was made on this host.
    pub(crate) fn is_local(&self) -> bool {
        self.door.network == network_id()
    }

    pub(crate) fn id(&self) -> TicketId {
        self.door.ticket
    }

    pub(crate) fn size(&self) -> usize {
        self.door.size
    }

    pub(crate) fn secret(&self) -> Secret {
        self.secret.clone()
    }

    /// The routes from this host to rank 0, and its port.
    pub(crate) fn routes(&self) -> Result<(Routes, u16)> {
        let Door { host: name, addresses, port, .. } = &self.door;
        ensure!(
            self.is_local() || !self.is_loopback_only(),
            FailedPrecondition,
            "the job listens only on loopback, on {name}, and this process is on another host or in \
             another network namespace; ask the job for a ticket with an address or an interface"
        );
        let host = Host::examine()?;
        let listener = SocketAddr::new(addresses[0], *port);
        let candidates = match self.is_local() {
            true => addresses.clone(),
            false => Invitation::of(listener, addresses.clone(), name).candidates(&host, None),
        };
        match Routes::find(&candidates, *port)? {
            Some(routes) => Ok((routes, *port)),
            None => bail!(Unavailable, "{}", host.cannot_reach("this process", addresses)),
        }
    }

    fn parse_fields(text: &str) -> Option<Self> {
        let mut fields = text.split(',').skip(2);
        let host = fields.next()?.into();
        let port = fields.next()?.parse().ok()?;
        let size = fields.next()?.parse().ok().filter(|it| (1..=MAX_RANKS).contains(it))?;
        let network = u64::from_str_radix(fields.next()?, 16).ok()?;
        let ticket = u64::from_str_radix(fields.next()?, 16).ok()?;
        let secret = fields.next()?.into();
        let addresses: Vec<_> = fields.map(|it| it.parse().ok()).collect::<Option<_>>()?;
        let has_address = !addresses.is_empty();
        let door = Door { ticket, size, host, network, addresses, port };
        has_address.then_some(Self { door, secret })
    }
}

/// The whole ticket, with its secret.
impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Door { ticket, size, host, network, addresses, port } = &self.door;
        let reach = if self.is_loopback_only() { LOOPBACK_ONLY } else { ANY_HOST };
        let secret = String::from_utf8_lossy(self.secret.expose());
        let addresses = Vec::from_iter(addresses.iter().map(IpAddr::to_string)).join(",");
        let text = format!(
            "{PREFIX},{reach},{host},{port},{size},{network:x},{ticket:x},{secret},{addresses}"
        );
        write!(f, "{text},{}", checksum(&text))
    }
}

/// It leaves out the secret.
impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Door { addresses, port, .. } = &self.door;
        f.debug_struct("Ticket").field("addresses", addresses).field("port", port).finish()
    }
}

/// White space around it, and a byte-order mark, are passed over. No error repeats the text.
impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        ensure!(!text.is_empty(), InvalidArgument, "the ticket is empty");
        ensure!(
            text.len() as u64 <= MAX_LEN && (text.starts_with(PREFIX) || PREFIX.starts_with(text)),
            InvalidArgument,
            "that is not a ticket, which is one line that starts with '{PREFIX}'"
        );
        let whole = text.rsplit_once(',').filter(|(body, sum)| checksum(body) == *sum);
        whole.and_then(|(body, _)| Self::parse_fields(body)).ok_or_else(|| {
            error!(InvalidArgument, "the ticket is cut off or altered; pass on its whole line")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket(address: &str) -> Ticket {
        let addresses = vec![address.parse().unwrap()];
        let door = Door { ticket: 5, size: 2, host: "head".into(), network: 1, addresses, port: 7 };
        Ticket::new(door, &"the job's secret".into())
    }

    #[test]
    fn a_ticket_is_read_however_it_was_saved_and_never_in_part() {
        let text = ticket("2001:db8::1").to_string();
        assert!(text.contains(ANY_HOST) && !text.contains("the job's secret"));
        for saved in [text.clone(), format!("\u{feff}{text}\r\n"), format!("  {text}\n\n")] {
            assert_eq!(saved.parse::<Ticket>().unwrap().to_string(), text);
        }
        let damaged = (1..text.len()).map(|len| text[..len].to_owned());
        for damaged in damaged.chain([text.replace(",7,", ",8,"), format!("{text}\n{text}")]) {
            let error = damaged.parse::<Ticket>().unwrap_err().to_string();
            assert!(error.contains("cut off or altered"), "{damaged}: {error}");
        }
    }

    #[test]
    fn a_ticket_for_another_hosts_loopback_is_refused_with_no_call() {
        let ticket = ticket("127.0.0.1");
        assert!(ticket.to_string().contains(LOOPBACK_ONLY));
        let error = ticket.routes().err().unwrap().to_string();
        assert!(error.starts_with("the job listens only on loopback, on head"), "{error}");
    }
}
