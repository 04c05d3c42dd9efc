//! What a rank holds to its share of the host.

use crate::{Result, bail};

/// Which parts of its share a rank is held to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Binding {
    /// Threads run on its processors.
    pub cores: bool,
    /// Arenas take their pages from its NUMA node.
    pub memory: bool,
    /// `verbs` uses its NICs.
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
