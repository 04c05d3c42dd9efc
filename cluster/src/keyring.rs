//! The keys with which links and providers' connections are authenticated.
//!
//! The job's own ranks prove the job's secret to each other. A ticket's secret is derived from that, so
//! every rank of the job can check a ticket's holder, who learns nothing of the job's secret. Attached
//! processes prove a third key to each other, which rank 0 gives them.

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use tensorlane_base::settings::Secret;

/// A random number that names a ticket. It is no secret.
pub type TicketId = u64;

/// Which key a pair of processes uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Credential {
    /// Both are the job's own ranks.
    Job,
    /// One of them has attached with this ticket.
    Ticket(TicketId),
    /// Both have attached.
    Attached,
}

impl Credential {
    /// That of two processes, given the ticket of each that has attached.
    pub fn of_pair(tickets: [Option<TicketId>; 2]) -> Self {
        match tickets {
            [None, None] => Self::Job,
            [Some(ticket), None] | [None, Some(ticket)] => Self::Ticket(ticket),
            [Some(_), Some(_)] => Self::Attached,
        }
    }
}

/// An HMAC of `purpose` and `facts`, keyed by `secret`.
pub fn prove(secret: &Secret, purpose: &str, facts: &[&[u8]]) -> [u8; 32] {
    let mut mac = Hmac::<Sha256>::new_from_slice(secret.expose()).expect("any key will do");
    mac.update(purpose.as_bytes());
    facts.iter().for_each(|fact| mac.update(fact));
    mac.finalize().into_bytes().into()
}

/// What one process shows another on a provider's connection. It depends on both incarnations, so no
/// earlier or later process can use it.
pub fn provider_proof(secret: &Secret, from: u64, to: u64) -> [u8; 32] {
    prove(secret, "provider", &[&from.to_le_bytes(), &to.to_le_bytes()])
}

fn derive(secret: &Secret, purpose: &str, fact: u64) -> u128 {
    let proof = prove(secret, purpose, &[&fact.to_le_bytes()]);
    u128::from_le_bytes(*proof.first_chunk().expect("a proof has 32 bytes"))
}

fn secret_of(key: u128) -> Secret {
    format!("{key:032x}").as_str().into()
}

/// The secret of one of the job's tickets.
pub fn ticket_secret(job: &Secret, ticket: TicketId) -> Secret {
    secret_of(derive(job, "ticket", ticket))
}

/// The keys that one process has.
#[derive(Clone)]
pub struct Keyring {
    /// The job's, or in an attached process its ticket's.
    secret: Secret,
    ticket: Option<TicketId>,
    among_attached: Option<Secret>,
}

impl Keyring {
    pub fn new(secret: Secret, ticket: Option<TicketId>) -> Self {
        Self { secret, ticket, among_attached: None }
    }

    /// The ticket with which this process attaches, if it does.
    pub fn ticket(&self) -> Option<TicketId> {
        self.ticket
    }

    pub fn key(&self, credential: Credential) -> Option<Secret> {
        match (credential, self.ticket) {
            (Credential::Job, None) => Some(self.secret.clone()),
            (Credential::Ticket(ticket), None) => Some(ticket_secret(&self.secret, ticket)),
            (Credential::Ticket(ticket), Some(ours)) if ticket == ours => Some(self.secret.clone()),
            (Credential::Attached, _) => self.among_attached.clone(),
            _ => None,
        }
    }

    /// On rank 0, whose incarnation is `root`: the attached processes' key, masked so that only the holder
    /// of `ticket` can read it off the link. The holder's incarnation makes each mask new.
    pub fn seal(&self, root: u64, ticket: TicketId, holder: u64) -> u128 {
        let mask = derive(&ticket_secret(&self.secret, ticket), "mask", holder);
        derive(&self.secret, "attached", root) ^ mask
    }

    /// Takes what [`seal`](Self::seal) gave for this process.
    pub fn unseal(&mut self, sealed: u128, incarnation: u64) {
        self.among_attached = Some(secret_of(sealed ^ derive(&self.secret, "mask", incarnation)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holders_share_a_key_with_each_other_and_have_neither_the_jobs_nor_another_tickets() {
        let job = Keyring::new("the job's".into(), None);
        let [first, second] = [1, 2].map(|ticket| {
            let mut holder = Keyring::new(ticket_secret(&job.secret, ticket), Some(ticket));
            holder.unseal(job.seal(7, ticket, 100 + ticket), 100 + ticket);
            holder
        });
        let key = |of: &Keyring, credential| of.key(credential).map(|it| it.expose().to_vec());
        assert_eq!(key(&first, Credential::Ticket(1)), key(&job, Credential::Ticket(1)));
        assert_ne!(key(&first, Credential::Ticket(1)), key(&job, Credential::Job));
        assert_eq!(key(&first, Credential::Job).or(key(&first, Credential::Ticket(2))), None);
        assert_eq!(
            key(&first, Credential::Attached).unwrap(),
            key(&second, Credential::Attached).unwrap()
        );
    }
}
