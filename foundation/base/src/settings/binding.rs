//! CPU, memory and NIC affinity.

use crate::{Result, bail};

/// Which resources a rank is bound to, out of its share of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    /// Its threads run on its own processors.
    pub cores: bool,
    /// Its arenas take their pages from its NUMA node.
    pub memory: bool,
    /// `verbs` uses only its nearest NICs.
    pub nics: bool,
}

impl Binding {
    /// The default.
    pub const ALL: Self = Self { cores: true, memory: true, nics: true };

    pub(super) fn parse(text: &str) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        let mut binding = Self::default();
        match &*text {
            "on" => return Ok(Self::ALL),
            "off" => return Ok(binding),
            _ => {}
        }
        for part in text.split(',') {
            match part.trim() {
                "cores" => binding.cores = true,
                "memory" => binding.memory = true,
                "nics" => binding.nics = true,
                _ => bail!(InvalidArgument, "expected on, off, or some of cores,memory,nics"),
            }
        }
        Ok(binding)
    }
}
