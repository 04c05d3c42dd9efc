//! Each end of a link proves that it knows the job's secret, without sending it.
//!
//! The listener sends a nonce. The caller answers with its own nonce, its protocol version and a
//! proof. Only then does the listener give its version and proof, so a stranger gets nothing to
//! guess the secret from. A wrong proof gets a refusal, so that the caller can tell it from the
//! listener's death. This exchange must stay the same in every version.
//!
//! A caller that proves another key than the job's first says which.

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tensorlane_base::settings::SECRET;
use tensorlane_base::{Result, bail, ensure};

use crate::frame::PROTOCOL_VERSION;
use crate::keyring::{Credential, Keyring, prove};

pub type Nonce = [u8; 16];

/// The most bytes in an encoded step.
pub const MAX_STEP: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    Challenge(Nonce),
    Claim { nonce: Nonce, version: u32, proof: [u8; 32] },
    Answer { version: u32, proof: [u8; 32] },
    Refusal,
    Credential(Credential),
}

pub struct Handshake {
    pub credential: Credential,
    stage: Stage,
}

enum Stage {
    Listening { ours: Nonce },
    Calling { ours: Nonce },
    Claimed { ours: Nonce, theirs: Nonce },
    Done,
}

impl Handshake {
    pub fn listening(ours: Nonce) -> Self {
        Self { credential: Credential::Job, stage: Stage::Listening { ours } }
    }

    pub fn calling(ours: Nonce, credential: Credential) -> Self {
        Self { credential, stage: Stage::Calling { ours } }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }

    /// Takes the other end's step, and passes ours to `reply`.
    pub fn advance(
        &mut self,
        keys: &Keyring,
        step: Step,
        mut reply: impl FnMut(Step),
    ) -> Result<()> {
        if let (Stage::Listening { .. }, Step::Credential(credential)) = (&self.stage, &step) {
            self.credential = *credential;
            return Ok(());
        }
        let Some(secret) = &keys.key(self.credential) else {
            // A process that is still attaching will have that key soon, so its caller is to try again.
            if self.credential != Credential::Attached {
                reply(Step::Refusal);
            }
            bail!(PermissionDenied, "it has a key that this process lacks")
        };
        let proof_of = |side: &str, version: u32, listener: &Nonce, caller: &Nonce| {
            prove(secret, side, &[&version.to_le_bytes(), listener, caller])
        };
        let check = |proof: [u8; 32], expected: [u8; 32]| {
            ensure!(
                bool::from(proof.ct_eq(&expected)),
                PermissionDenied,
                "it has another {SECRET}"
            );
            Ok(())
        };
        let ours = PROTOCOL_VERSION;
        let version = match (&self.stage, step) {
            (&Stage::Calling { ours: nonce }, Step::Challenge(theirs)) => {
                let proof = proof_of("caller", ours, &theirs, &nonce);
                if self.credential != Credential::Job {
                    reply(Step::Credential(self.credential));
                }
                reply(Step::Claim { nonce, version: ours, proof });
                self.stage = Stage::Claimed { ours: nonce, theirs };
                return Ok(());
            }
            (Stage::Listening { ours: challenge }, Step::Claim { nonce, version, proof }) => {
                if let Err(error) = check(proof, proof_of("caller", version, challenge, &nonce)) {
                    reply(Step::Refusal);
                    return Err(error);
                }
                let proof = proof_of("listener", ours, challenge, &nonce);
                reply(Step::Answer { version: ours, proof });
                version
            }
            (Stage::Claimed { ours: nonce, theirs }, Step::Answer { version, proof }) => {
                check(proof, proof_of("listener", version, theirs, nonce))?;
                version
            }
            (Stage::Claimed { .. }, Step::Refusal) if self.credential != Credential::Job => {
                bail!(PermissionDenied, "it refused the ticket, which is of another job")
            }
            (Stage::Claimed { .. }, Step::Refusal) => {
                bail!(PermissionDenied, "it refused this rank's {SECRET}")
            }
            _ => bail!(PermissionDenied, "it does not speak tensorlane's protocol"),
        };
        ensure!(
            version == ours,
            FailedPrecondition,
            "it speaks protocol version {version} and this rank {ours}; run one build everywhere"
        );
        self.stage = Stage::Done;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs one step, and gives the reply.
    fn step(side: &mut Handshake, secret: &str, step: Step) -> (Result<()>, Option<Step>) {
        let mut reply = None;
        (side.advance(&Keyring::new(secret.into(), None), step, |step| reply = Some(step)), reply)
    }

    fn claim(secret: &str, challenge: Nonce) -> (Handshake, Step) {
        let mut caller = Handshake::calling([2; 16], Credential::Job);
        let claim = step(&mut caller, secret, Step::Challenge(challenge)).1.unwrap();
        (caller, claim)
    }

    #[test]
    fn the_same_secret_admits_both_ends() {
        let (mut caller, claim) = claim("s", [1; 16]);
        let mut listener = Handshake::listening([1; 16]);
        let answer = step(&mut listener, "s", claim).1.unwrap();
        assert!(step(&mut caller, "s", answer).0.is_ok());
        assert!(caller.is_done() && listener.is_done());
    }

    #[test]
    fn a_wrong_secret_or_a_replay_gets_only_a_refusal() {
        for (_, claim) in [claim("guess", [1; 16]), claim("s", [9; 16])] {
            let (result, reply) = step(&mut Handshake::listening([1; 16]), "s", claim);
            assert!(result.is_err() && matches!(reply, Some(Step::Refusal)));
        }
    }

    #[test]
    fn a_listener_cannot_reflect_the_callers_proof() {
        let (mut caller, Step::Claim { version, proof, .. }) = claim("s", [2; 16]) else {
            panic!()
        };
        assert!(step(&mut caller, "s", Step::Answer { version, proof }).0.is_err());
    }

    #[test]
    fn another_version_is_named() {
        let (mut caller, _) = claim("s", [1; 16]);
        let proof = prove(&"s".into(), "listener", &[&99u32.to_le_bytes(), &[1; 16], &[2; 16]]);
        let error = step(&mut caller, "s", Step::Answer { version: 99, proof }).0.unwrap_err();
        assert!(error.to_string().contains("protocol version 99"));
    }
}
